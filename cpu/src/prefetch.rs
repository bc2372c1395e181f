//! Hints that bring memory closer before it is needed. Any address will do.

#![allow(unsafe_code)]

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// How far ahead of a stream of weights the kernels prefetch.
pub const PREFETCH_DISTANCE: usize = 8192;

macro_rules! hint {
    ($address:expr, $x86:literal, $arm:literal) => {{
        let _address = $address;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults and changes nothing that a program can see.
        unsafe {
            std::arch::asm!($x86, in(reg) _address, options(nostack, readonly, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!($arm, in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }};
}

/// Asks for a line to be brought into the second-level cache.
#[inline(always)]
pub fn prefetch_line(address: *const u8) {
    hint!(address, "prefetcht1 [{}]", "prfm pldl2keep, [{}]");
}

/// The start of each line that `items` touch.
#[inline(always)]
fn lines<T>(items: &[T]) -> impl Iterator<Item = *const u8> {
    let start = items.as_ptr().cast::<u8>();
    let skew = start.addr() % LINE;
    let count = (skew + size_of_val(items)).div_ceil(LINE);
    (0..count).map(move |line| start.wrapping_sub(skew).wrapping_add(line * LINE))
}

/// Asks for `items` to be brought into the second-level cache.
#[inline]
pub fn prefetch<T>(items: &[T]) {
    lines(items).for_each(prefetch_line);
}

/// Asks for `items` to be taken from the other cores' caches, so that a write need not wait.
#[inline]
pub fn prefetch_to_write<T>(items: &[T]) {
    lines(items).for_each(|line| hint!(line, "prefetchw [{}]", "prfm pstl1keep, [{}]"));
}
