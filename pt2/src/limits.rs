//! What an archive may claim. `docs/limits.md` lists the same.

pub const MAX_JSON_BYTES: u64 = 256 << 20;
pub const MAX_RANK: usize = 8;
/// The elements of one tensor.
pub const MAX_ELEMENTS: u64 = 1 << 28;
/// The elements of all the constants that are computed while importing.
pub const MAX_FOLDED_ELEMENTS: u64 = 1 << 30;
/// The nodes of the imported graph.
pub const MAX_NODES: usize = 200_000;

/// The number of elements in `shape`, if it is within the limits. An empty axis counts as one, so
/// that no product of some of the sizes can overflow.
pub fn checked_count(shape: &[usize]) -> Option<usize> {
    let extend = |extent: u64, &size: &usize| extent.saturating_mul(size.max(1) as u64);
    let fits = shape.len() <= MAX_RANK && shape.iter().fold(1, extend) <= MAX_ELEMENTS;
    fits.then(|| shape.iter().product())
}
