//! AVX2, AVX-VNNI and AVX-512 VNNI. All multiply unsigned weights with signed codes.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::kernel::{Instructions, Panel, multiply_with};
use super::{Block, Floats, GroupScales, Line};

#[target_feature(enable = "avx2,fma")]
pub fn avx2(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Avx<false>>(panel, rows, stride, totals) }
}

#[target_feature(enable = "avx2,fma,avxvnni")]
pub fn avx_vnni(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Avx<true>>(panel, rows, stride, totals) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
pub fn avx512_vnni(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Avx512>(panel, rows, stride, totals) }
}

/// The four codes from `4 * index` on.
#[inline(always)]
fn word(block: &Block, index: usize) -> i32 {
    cast(block.codes.as_chunks::<4>().0[index])
}

/// Keeps the compiler from regrouping a chain of additions, which makes it run out of registers.
#[inline]
#[target_feature(enable = "avx")]
fn pinned(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags));
    }
    sums
}

/// Two registers for a line.
struct Avx<const VNNI: bool>;

impl<const VNNI: bool> Instructions for Avx<VNNI> {
    type Ints = [__m256i; 2];
    type Floats = [__m256; 2];

    #[inline(always)]
    unsafe fn nibbles<const R: usize>(lines: &[Line; 4], rows: [&Block; R]) -> [Self::Ints; R] {
        // SAFETY: the caller's promise.
        unsafe {
            let mask = _mm256_set1_epi8(15);
            let mut sums = [[_mm256_setzero_si256(); 2]; R];
            for step in 0..8 {
                let mut weights: [__m256i; 2] = cast(lines[step / 2]);
                for weights in &mut weights {
                    let shifted = if step % 2 == 0 {
                        *weights
                    } else {
                        _mm256_srli_epi16::<4>(*weights)
                    };
                    *weights = _mm256_and_si256(shifted, mask);
                }
                for (sums, row) in sums.iter_mut().zip(rows) {
                    let codes = _mm256_set1_epi32(word(row, step));
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        // Without VNNI the sums have 16 bits, which just hold 16 products of 15 and 128.
                        *sums = match VNNI {
                            true => _mm256_dpbusd_avx_epi32(*sums, weights, codes),
                            false => pinned(_mm256_add_epi16(
                                *sums,
                                _mm256_maddubs_epi16(weights, codes),
                            )),
                        };
                    }
                }
            }
            for (sums, row) in sums.iter_mut().zip(rows) {
                for sums in sums {
                    let wide = if VNNI {
                        *sums
                    } else {
                        _mm256_madd_epi16(*sums, _mm256_set1_epi16(1))
                    };
                    *sums = _mm256_add_epi32(wide, _mm256_set1_epi32(row.offset));
                }
            }
            sums
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // `half` picks from the lines as well as from the sums.
    unsafe fn bytes<const R: usize>(lines: &[Line; 8], rows: [&Block; R]) -> [Self::Ints; R] {
        // SAFETY: the caller's promise.
        unsafe {
            let mask = _mm256_set1_epi8(15);
            let mut sums = [[_mm256_setzero_si256(); 2]; R];
            for half in 0..2 {
                // Without VNNI, whole bytes would saturate, so each nibble has sums of its own.
                let mut low = [_mm256_setzero_si256(); R];
                let mut high = [_mm256_setzero_si256(); R];
                for (step, &line) in lines.iter().enumerate() {
                    let weights = _mm256_xor_si256(
                        cast::<_, [__m256i; 2]>(line)[half],
                        _mm256_set1_epi8(i8::MIN),
                    );
                    let low_weights = _mm256_and_si256(weights, mask);
                    let high_weights = _mm256_and_si256(_mm256_srli_epi16::<4>(weights), mask);
                    for row in 0..R {
                        let codes = _mm256_set1_epi32(word(rows[row], step));
                        if VNNI {
                            low[row] = _mm256_dpbusd_avx_epi32(low[row], weights, codes);
                        } else {
                            low[row] = pinned(_mm256_add_epi16(
                                low[row],
                                _mm256_maddubs_epi16(low_weights, codes),
                            ));
                            high[row] = pinned(_mm256_add_epi16(
                                high[row],
                                _mm256_maddubs_epi16(high_weights, codes),
                            ));
                        }
                    }
                }
                for row in 0..R {
                    let wide = match VNNI {
                        true => low[row],
                        false => _mm256_add_epi32(
                            _mm256_madd_epi16(low[row], _mm256_set1_epi16(1)),
                            _mm256_madd_epi16(high[row], _mm256_set1_epi16(16)),
                        ),
                    };
                    sums[row][half] = _mm256_add_epi32(wide, _mm256_set1_epi32(rows[row].offset));
                }
            }
            sums
        }
    }

    #[inline(always)]
    unsafe fn widen(scales: &GroupScales) -> Self::Floats {
        let [first, second]: [__m128i; 2] = cast(*scales);
        // SAFETY: the caller's promise.
        unsafe {
            cast([
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(first)),
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(second)),
            ])
        }
    }

    #[inline(always)]
    unsafe fn add_scaled(
        totals: Self::Floats,
        sums: Self::Ints,
        scales: Self::Floats,
    ) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe {
            [
                _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[0]), scales[0], totals[0]),
                _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[1]), scales[1], totals[1]),
            ]
        }
    }
}

/// One register for a line.
struct Avx512;

impl Avx512 {
    /// Each of `weights` meets the next four codes.
    ///
    /// # Safety
    /// The CPU has the instructions.
    #[inline(always)]
    unsafe fn sums<const R: usize>(weights: [__m512i; 8], rows: [&Block; R]) -> [__m512i; R] {
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [_mm512_setzero_si512(); R];
            for (sums, row) in sums.iter_mut().zip(rows) {
                // Two chains, because each step waits for the last.
                let mut chains = [_mm512_set1_epi32(row.offset), _mm512_setzero_si512()];
                for (step, weights) in weights.into_iter().enumerate() {
                    let codes = _mm512_set1_epi32(word(row, step));
                    chains[step % 2] = _mm512_dpbusd_epi32(chains[step % 2], weights, codes);
                }
                *sums = _mm512_add_epi32(chains[0], chains[1]);
            }
            sums
        }
    }
}

impl Instructions for Avx512 {
    type Ints = __m512i;
    type Floats = __m512;

    #[inline(always)]
    unsafe fn nibbles<const R: usize>(lines: &[Line; 4], rows: [&Block; R]) -> [__m512i; R] {
        // SAFETY: the caller's promise.
        unsafe {
            let mask = _mm512_set1_epi8(15);
            let mut weights = [mask; 8];
            for (index, &line) in lines.iter().enumerate() {
                weights[2 * index] = _mm512_and_si512(cast(line), mask);
                weights[2 * index + 1] = _mm512_and_si512(_mm512_srli_epi16::<4>(cast(line)), mask);
            }
            Self::sums(weights, rows)
        }
    }

    #[inline(always)]
    unsafe fn bytes<const R: usize>(lines: &[Line; 8], rows: [&Block; R]) -> [__m512i; R] {
        // SAFETY: the caller's promise.
        unsafe {
            let mut weights: [__m512i; 8] = cast(*lines);
            for weights in &mut weights {
                *weights = _mm512_xor_si512(*weights, _mm512_set1_epi8(i8::MIN));
            }
            Self::sums(weights, rows)
        }
    }

    #[inline(always)]
    unsafe fn widen(scales: &GroupScales) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe {
            cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(
                *scales,
            ))))
        }
    }

    #[inline(always)]
    unsafe fn add_scaled(totals: __m512, sums: __m512i, scales: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), scales, totals) }
    }
}
