//! Reductions over any axes. Neither the input nor the output is empty.

use super::movement::transpose;

/// Applies `combine` to the elements behind each output element, in their order in `x`.
pub(super) fn reduce<T: Copy + Default + Send + Sync>(
    x: &[T],
    shape: &[usize],
    axes: &[usize],
    combine: impl Fn(&[T]) -> T,
) -> Vec<T> {
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    let permutation: Vec<usize> = kept.chain(axes.iter().copied()).collect();
    let width = axes.iter().map(|&axis| shape[axis]).product();
    let by_rows = |rows: &[T]| rows.chunks_exact(width).map(&combine).collect();
    if permutation.is_sorted() {
        return by_rows(x);
    }
    by_rows(&transpose(x, shape, &permutation))
}
