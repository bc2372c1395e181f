//! The matrix product on AVX-512, in `f32` or in bfloat16, which no crate at hand offers.
//!
//! Both operands are packed into panels of 16 lanes. A 32-bit word of a panel holds one `f32`, or
//! two bfloat16 that follow each other along the inner axis, so one loop serves both forms.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::cell::RefCell;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::{Precision, Update};

const LANES: usize = 16;
/// The words along the inner axis, and the columns, of the block of `b` that stays in the L2 cache.
const DEPTH: usize = 256;
const WIDTH: usize = 480;
/// The rows and the panels of the tile of sums that stays in registers.
const TILE_ROWS: usize = 8;
const TILE_PANELS: usize = 3;

thread_local! {
    static PANELS: RefCell<Vec<__m512>> = const { RefCell::new(Vec::new()) };
}

/// Computes the product and returns true, unless the CPU or the layout of `out` does not suit. The
/// shapes agree and are not empty.
pub(super) fn gemm(
    precision: Precision,
    out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    alpha: f32,
    update: Update,
) -> bool {
    let (out, rows, columns) = match out.strides() {
        [_, 1] => (out, a.view(), b.t()),
        [1, _] => (out.reversed_axes(), b.t(), a.view()),
        _ => return false,
    };
    if !(is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")) {
        return false;
    }
    let job = Job {
        out,
        rows,
        columns,
        alpha,
        update,
    };
    let is_paired = precision == Precision::Fast && is_x86_feature_detected!("avx512bf16");
    // SAFETY: the features of each form were just detected.
    PANELS.with_borrow_mut(|panels| unsafe {
        if is_paired {
            in_bfloat16(job, panels)
        } else {
            in_f32(job, panels)
        }
    });
    true
}

/// `out[i, j]` gets the dot product of `rows[i]` and `columns[j]`. Its rows are contiguous.
struct Job<'a, 'b> {
    out: ArrayViewMut2<'a, f32>,
    rows: ArrayView2<'b, f32>,
    columns: ArrayView2<'b, f32>,
    alpha: f32,
    update: Update,
}

#[target_feature(enable = "avx512f,avx512bw")]
fn in_f32(job: Job, panels: &mut Vec<__m512>) {
    // SAFETY: this function has the form's features.
    unsafe { run::<1>(job, panels) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn in_bfloat16(job: Job, panels: &mut Vec<__m512>) {
    // SAFETY: this function has the form's features.
    unsafe { run::<2>(job, panels) }
}

/// `PER_WORD` is 1 for `f32` and 2 for bfloat16.
///
/// # Safety
/// Here and below, the CPU has AVX-512 F and BW, and BF16 if `PER_WORD` is 2.
#[inline(always)]
unsafe fn run<const PER_WORD: usize>(mut job: Job, panels: &mut Vec<__m512>) {
    // SAFETY: the caller vouches for the features, and each tile lies inside `out`.
    unsafe {
        panels.resize((1 + WIDTH / LANES) * DEPTH, _mm512_setzero_ps());
        let (left, right) = panels.split_at_mut(DEPTH);
        let slabs = job.rows.axis_chunks_iter(Axis(1), DEPTH * PER_WORD);
        for (slab, (rows, columns)) in slabs
            .zip(job.columns.axis_chunks_iter(Axis(1), DEPTH * PER_WORD))
            .enumerate()
        {
            let words = rows.ncols().div_ceil(PER_WORD);
            let adds = slab > 0 || job.update == Update::Accumulate;
            let blocks = job.out.axis_chunks_iter_mut(Axis(1), WIDTH);
            for (mut block, columns) in blocks.zip(columns.axis_chunks_iter(Axis(0), WIDTH)) {
                for (panel, columns) in right
                    .chunks_exact_mut(DEPTH)
                    .zip(columns.axis_chunks_iter(Axis(0), LANES))
                {
                    pack::<PER_WORD>(panel, columns);
                }
                let strips = block.axis_chunks_iter_mut(Axis(0), LANES);
                for (mut strip, rows) in strips.zip(rows.axis_chunks_iter(Axis(0), LANES)) {
                    pack::<PER_WORD>(left, rows);
                    let (height, width, stride) =
                        (strip.nrows(), strip.ncols(), strip.strides()[0]);
                    for column in (0..width).step_by(TILE_PANELS * LANES) {
                        for row in (0..height).step_by(TILE_ROWS) {
                            let tile = Tile {
                                left: left.as_ptr().cast::<f32>().add(row),
                                right: right[column / LANES * DEPTH..].as_ptr(),
                                words,
                                out: strip.as_mut_ptr().offset(row as isize * stride).add(column),
                                stride,
                                rows: height - row,
                                columns: width - column,
                            };
                            match tile.columns.div_ceil(LANES) {
                                1 => tile.compute::<PER_WORD, 1>(job.alpha, adds),
                                2 => tile.compute::<PER_WORD, 2>(job.alpha, adds),
                                _ => tile.compute::<PER_WORD, TILE_PANELS>(job.alpha, adds),
                            }
                        }
                    }
                }
            }
        }
    }
}

struct Tile {
    left: *const f32,
    right: *const __m512,
    words: usize,
    out: *mut f32,
    stride: isize,
    /// What the result has from `out` on, which may be more than the tile takes.
    rows: usize,
    columns: usize,
}

impl Tile {
    #[inline(always)]
    unsafe fn compute<const PER_WORD: usize, const PANELS: usize>(&self, alpha: f32, adds: bool) {
        // SAFETY: the panels hold `words` vectors each, and stores are masked to the result.
        unsafe {
            let mut sums = [[_mm512_setzero_ps(); PANELS]; TILE_ROWS];
            for word in 0..self.words {
                let mut right = [_mm512_setzero_ps(); PANELS];
                for (panel, vector) in right.iter_mut().enumerate() {
                    *vector = *self.right.add(panel * DEPTH + word);
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let left = _mm512_set1_ps(*self.left.add(word * LANES + row));
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = match PER_WORD {
                            1 => _mm512_fmadd_ps(left, right, *sum),
                            _ => _mm512_dpbf16_ps(*sum, as_pairs(left), as_pairs(right)),
                        };
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (panel, &sum) in sums.iter().enumerate() {
                    let mask = if row < self.rows {
                        first_lanes(self.columns - panel * LANES)
                    } else {
                        0
                    };
                    let out = self
                        .out
                        .wrapping_offset(row as isize * self.stride)
                        .wrapping_add(panel * LANES);
                    let old = if adds {
                        _mm512_maskz_loadu_ps(mask, out)
                    } else {
                        _mm512_setzero_ps()
                    };
                    _mm512_mask_storeu_ps(
                        out,
                        mask,
                        _mm512_fmadd_ps(sum, _mm512_set1_ps(alpha), old),
                    );
                }
            }
        }
    }
}

/// Packs up to 16 rows of `source`, one to a lane, with zeros in the other lanes.
#[inline(always)]
unsafe fn pack<const PER_WORD: usize>(panel: &mut [__m512], source: ArrayView2<f32>) {
    let ((lanes, depth), start) = (source.dim(), source.as_ptr());
    let (lane_stride, depth_stride) = (source.strides()[0], source.strides()[1]);
    let at = |lane: usize, step: usize| {
        start.wrapping_offset(lane as isize * lane_stride + step as isize * depth_stride)
    };
    // SAFETY: every load is masked to elements of `source`.
    unsafe {
        if depth_stride == 1 {
            for (square, first) in panel
                .as_chunks_mut::<LANES>()
                .0
                .iter_mut()
                .zip((0..depth).step_by(LANES * PER_WORD))
            {
                let mut vectors = [_mm512_setzero_ps(); LANES];
                for (lane, vector) in vectors.iter_mut().enumerate() {
                    let left = if lane < lanes { depth - first } else { 0 };
                    *vector = _mm512_maskz_loadu_ps(first_lanes(left), at(lane, first));
                    if PER_WORD == 2 {
                        let next = _mm512_maskz_loadu_ps(
                            first_lanes(left.saturating_sub(LANES)),
                            at(lane, first + LANES),
                        );
                        *vector = _mm512_castsi512_ps(rounded(*vector, next));
                    }
                }
                *square = transposed(vectors);
            }
            return;
        }
        let alternating: [u16; 2 * LANES] =
            std::array::from_fn(|index| (index / 2 + index % 2 * LANES) as u16);
        for (word, first) in panel.iter_mut().zip((0..depth).step_by(PER_WORD)) {
            let mut steps = [_mm512_setzero_ps(); PER_WORD];
            for (vector, step) in steps.iter_mut().zip(first..depth) {
                *vector = if lane_stride == 1 {
                    _mm512_maskz_loadu_ps(first_lanes(lanes), at(0, step))
                } else {
                    let values: [f32; LANES] =
                        std::array::from_fn(
                            |lane| if lane < lanes { *at(lane, step) } else { 0.0 },
                        );
                    _mm512_loadu_ps(values.as_ptr())
                };
            }
            *word = match steps[..] {
                [even, odd] => {
                    let order = _mm512_loadu_si512(alternating.as_ptr().cast());
                    _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, rounded(even, odd)))
                }
                _ => steps[0],
            };
        }
    }
}

/// Four perfect shuffles move element `j` of vector `i` to element `i` of vector `j`.
#[inline(always)]
unsafe fn transposed(mut vectors: [__m512; LANES]) -> [__m512; LANES] {
    // SAFETY: the caller vouches for the features.
    unsafe {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        for _ in 0..4 {
            let old = vectors;
            for index in 0..LANES / 2 {
                vectors[2 * index] =
                    _mm512_permutex2var_ps(old[index], low, old[index + LANES / 2]);
                vectors[2 * index + 1] =
                    _mm512_permutex2var_ps(old[index], high, old[index + LANES / 2]);
            }
        }
        vectors
    }
}

/// 32 bfloat16: those of `first`, then those of `second`.
#[inline(always)]
unsafe fn rounded(first: __m512, second: __m512) -> __m512i {
    // SAFETY: the caller vouches for BF16, and both types are 64 plain bytes.
    unsafe { std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first)) }
}

#[inline(always)]
fn as_pairs(words: __m512) -> __m512bh {
    // SAFETY: both types are 64 plain bytes.
    unsafe { std::mem::transmute::<__m512, __m512bh>(words) }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1_u32 << count.min(LANES)) - 1) as __mmask16
}
