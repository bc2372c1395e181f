//! Eight floats in registers, for the loops that the compiler does not vectorize by itself.

#![allow(unsafe_code)]

use bytemuck::{Pod, cast};

pub const LANES: usize = 8;
pub type Lanes = [f32; LANES];

/// The one order in which lanes are summed.
#[inline(always)]
pub fn add_lanes(lanes: Lanes) -> f32 {
    let [a, b, c, d, e, f, g, h] = lanes;
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

/// Every method needs a CPU that has the type's instructions.
pub trait Vector: Pod {
    /// `self * factor + addend`, rounded once.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// [`add_lanes`] of each.
    #[inline(always)]
    unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        [
            add_lanes(cast(a)),
            add_lanes(cast(b)),
            add_lanes(cast(c)),
            add_lanes(cast(d)),
        ]
    }
}

impl Vector for Lanes {
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        std::array::from_fn(|lane| f32::mul_add(self[lane], factor[lane], addend[lane]))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Vector, cast};

    /// With AVX2 and FMA.
    impl Vector for __m256 {
        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the caller's promise.
            unsafe { _mm256_fmadd_ps(self, factor, addend) }
        }

        #[inline(always)]
        unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
            // SAFETY: the caller's promise.
            unsafe {
                // Each vector's halves are added, then the halves of those, then the pairs.
                let ac = _mm256_add_ps(
                    _mm256_permute2f128_ps::<0x20>(a, c),
                    _mm256_permute2f128_ps::<0x31>(a, c),
                );
                let bd = _mm256_add_ps(
                    _mm256_permute2f128_ps::<0x20>(b, d),
                    _mm256_permute2f128_ps::<0x31>(b, d),
                );
                let pairs = _mm256_add_ps(
                    _mm256_shuffle_ps::<0x44>(ac, bd),
                    _mm256_shuffle_ps::<0xEE>(ac, bd),
                );
                cast(_mm_hadd_ps(
                    _mm256_castps256_ps128(pairs),
                    _mm256_extractf128_ps::<1>(pairs),
                ))
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::Vector;

    impl Vector for [float32x4_t; 2] {
        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the caller's promise.
            unsafe {
                [
                    vfmaq_f32(addend[0], self[0], factor[0]),
                    vfmaq_f32(addend[1], self[1], factor[1]),
                ]
            }
        }
    }
}
