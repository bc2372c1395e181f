//! NEON in three strengths: widening multiplies, `sdot` and `smmla`.
//!
//! The last two have no stable intrinsics, so they are written as `asm!`.

use std::arch::aarch64::*;
use std::arch::asm;
use std::marker::PhantomData;

use bytemuck::cast;

use super::kernel::{Instructions, Panel, multiply_with};
use super::{Block, Floats, GroupScales, Line};

#[target_feature(enable = "neon")]
pub fn neon(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Neon<Widening>>(panel, rows, stride, totals) }
}

#[target_feature(enable = "neon,dotprod")]
pub fn dot(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Neon<Sdot>>(panel, rows, stride, totals) }
}

#[target_feature(enable = "neon,i8mm")]
pub fn i8mm(panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: this function has the instructions.
    unsafe { multiply_with::<Neon<Smmla>>(panel, rows, stride, totals) }
}

/// A register holds four depths of four columns, which is a quarter of a line.
const QUARTERS: usize = 4;

/// One way to multiply a block with a quarter of the columns.
trait Multiply {
    /// Adds to each row's sums. Each of `weights` meets the next four codes.
    ///
    /// # Safety
    /// The CPU has the instructions.
    unsafe fn add<const R: usize>(
        sums: &mut [int32x4_t; R],
        weights: &[int8x16_t; 8],
        rows: [&Block; R],
    );
}

struct Widening;

impl Multiply for Widening {
    #[inline(always)]
    unsafe fn add<const R: usize>(
        sums: &mut [int32x4_t; R],
        weights: &[int8x16_t; 8],
        rows: [&Block; R],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for (sums, row) in sums.iter_mut().zip(rows) {
                let mut low = vdupq_n_s32(0);
                let mut high = vdupq_n_s32(0);
                for (&weights, word) in weights.iter().zip(cast::<_, [i32; 8]>(row.codes)) {
                    let codes = vreinterpretq_s8_s32(vdupq_n_s32(word));
                    low = vpadalq_s16(low, vmull_s8(vget_low_s8(weights), vget_low_s8(codes)));
                    high = vpadalq_s16(high, vmull_high_s8(weights, codes));
                }
                *sums = vaddq_s32(*sums, vpaddq_s32(low, high));
            }
        }
    }
}

struct Sdot;

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: usize>(mut sums: int32x4_t, weights: int8x16_t, codes: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only the registers named.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {weights:v}.16b, {codes:v}.4b[{lane}]",
            sums = inout(vreg) sums,
            weights = in(vreg) weights,
            codes = in(vreg) codes,
            lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Multiply for Sdot {
    #[inline(always)]
    unsafe fn add<const R: usize>(
        sums: &mut [int32x4_t; R],
        weights: &[int8x16_t; 8],
        rows: [&Block; R],
    ) {
        for (half, weights) in weights.as_chunks::<4>().0.iter().enumerate() {
            for (sums, row) in sums.iter_mut().zip(rows) {
                let codes = cast::<_, [int8x16_t; 2]>(row.codes)[half];
                // SAFETY: the caller's promise.
                unsafe {
                    *sums = sdot::<0>(*sums, weights[0], codes);
                    *sums = sdot::<1>(*sums, weights[1], codes);
                    *sums = sdot::<2>(*sums, weights[2], codes);
                    *sums = sdot::<3>(*sums, weights[3], codes);
                }
            }
        }
    }
}

/// Eight depths of two rows meet those of two columns.
struct Smmla;

#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sums: int32x4_t, rows: int64x2_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only the registers named.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {rows:v}.16b, {columns:v}.16b",
            sums = inout(vreg) sums,
            rows = in(vreg) rows,
            columns = in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Multiply for Smmla {
    #[inline(always)]
    unsafe fn add<const R: usize>(
        sums: &mut [int32x4_t; R],
        weights: &[int8x16_t; 8],
        rows: [&Block; R],
    ) {
        let weights: [[int32x4_t; 2]; 4] = cast(*weights);
        // SAFETY: the caller's promise.
        unsafe {
            for pair in 0..R.div_ceil(2) {
                let top = 2 * pair;
                // A last row is paired with itself.
                let bottom = (top + 1).min(R - 1);
                let upper: [int64x2_t; 2] = cast(rows[top].codes);
                let lower: [int64x2_t; 2] = cast(rows[bottom].codes);
                let mut left = vzip1q_s64(cast(sums[top]), cast(sums[bottom]));
                let mut right = vzip2q_s64(cast(sums[top]), cast(sums[bottom]));
                for (step, [first, second]) in weights.into_iter().enumerate() {
                    let codes = match step % 2 {
                        0 => vzip1q_s64(upper[step / 2], lower[step / 2]),
                        _ => vzip2q_s64(upper[step / 2], lower[step / 2]),
                    };
                    left = cast(smmla(cast(left), codes, vzip1q_s32(first, second)));
                    right = cast(smmla(cast(right), codes, vzip2q_s32(first, second)));
                }
                sums[top] = cast(vzip1q_s64(left, right));
                sums[bottom] = cast(vzip2q_s64(left, right));
            }
        }
    }
}

struct Neon<M>(PhantomData<M>);

impl<M: Multiply> Neon<M> {
    /// One quarter of the columns, for blocks of 4 or 8 lines.
    ///
    /// # Safety
    /// The CPU has the instructions.
    #[inline(always)]
    unsafe fn quarter<const R: usize, const LINES: usize>(
        lines: &[Line; LINES],
        rows: [&Block; R],
        quarter: usize,
        all: &mut [[int32x4_t; QUARTERS]; R],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut weights = [vdupq_n_s8(0); 8];
            let mut sums = [vdupq_n_s32(0); R];
            for (index, &line) in lines.iter().enumerate() {
                let bytes = cast::<_, [uint8x16_t; QUARTERS]>(line)[quarter];
                if LINES == 4 {
                    weights[2 * index] = cast(vandq_u8(bytes, vdupq_n_u8(15)));
                    weights[2 * index + 1] = cast(vshrq_n_u8::<4>(bytes));
                } else {
                    weights[index] = cast(bytes);
                }
            }
            // Whole bytes are signed as they are, and need no offset.
            if LINES == 4 {
                for (sums, row) in sums.iter_mut().zip(rows) {
                    *sums = vdupq_n_s32(row.offset);
                }
            }
            M::add(&mut sums, &weights, rows);
            for (all, sums) in all.iter_mut().zip(sums) {
                all[quarter] = sums;
            }
        }
    }

    /// # Safety
    /// The CPU has the instructions.
    #[inline(always)]
    unsafe fn block<const R: usize, const LINES: usize>(
        lines: &[Line; LINES],
        rows: [&Block; R],
    ) -> [[int32x4_t; QUARTERS]; R] {
        let mut sums = bytemuck::Zeroable::zeroed();
        // SAFETY: the caller's promise. The calls are spelled out so that the sums stay in registers.
        unsafe {
            Self::quarter(lines, rows, 0, &mut sums);
            Self::quarter(lines, rows, 1, &mut sums);
            Self::quarter(lines, rows, 2, &mut sums);
            Self::quarter(lines, rows, 3, &mut sums);
        }
        sums
    }
}

impl<M: Multiply> Instructions for Neon<M> {
    type Ints = [int32x4_t; QUARTERS];
    type Floats = [float32x4_t; QUARTERS];

    #[inline(always)]
    unsafe fn nibbles<const R: usize>(lines: &[Line; 4], rows: [&Block; R]) -> [Self::Ints; R] {
        // SAFETY: the caller's promise.
        unsafe { Self::block(lines, rows) }
    }

    #[inline(always)]
    unsafe fn bytes<const R: usize>(lines: &[Line; 8], rows: [&Block; R]) -> [Self::Ints; R] {
        // SAFETY: the caller's promise.
        unsafe { Self::block(lines, rows) }
    }

    #[inline(always)]
    unsafe fn widen(scales: &GroupScales) -> Self::Floats {
        let [first, second]: [uint16x8_t; 2] = cast(*scales);
        // SAFETY: the caller's promise.
        unsafe {
            cast([
                vshll_n_u16::<16>(vget_low_u16(first)),
                vshll_high_n_u16::<16>(first),
                vshll_n_u16::<16>(vget_low_u16(second)),
                vshll_high_n_u16::<16>(second),
            ])
        }
    }

    #[inline(always)]
    unsafe fn add_scaled(
        mut totals: Self::Floats,
        sums: Self::Ints,
        scales: Self::Floats,
    ) -> Self::Floats {
        for quarter in 0..QUARTERS {
            // SAFETY: the caller's promise.
            totals[quarter] = unsafe {
                vfmaq_f32(
                    totals[quarter],
                    vcvtq_f32_s32(sums[quarter]),
                    scales[quarter],
                )
            };
        }
        totals
    }
}
