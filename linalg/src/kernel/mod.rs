//! The matrix product on x86-64, in `f32` or in 16-bit integers.
//!
//! It is our own for the 16-bit integer form, which calibration spends most of its time in and no
//! crate offers. The `f32` form shares its packing and blocking.

mod avx2;
mod avx512;
mod blocks;
mod panel;
#[cfg(test)]
mod tests;
mod tile;

use ndarray::{ArrayView2, ArrayViewMut2};

use super::{Precision, Update};

/// What a 32-bit word of a packed operand holds: one value, or two that follow each other along the
/// inner axis. Pairs multiply up to twice as fast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Float,
    /// Each row has a step of its own, so large and small rows are equally precise.
    Int16,
}

impl Form {
    fn per_word(self) -> usize {
        if self == Self::Float { 1 } else { 2 }
    }
}

/// `out[i, j]` gets the dot product of `rows[i]` and `columns[j]`. Its rows are contiguous, and no
/// side is empty.
pub(super) struct Job<'a, 'b> {
    out: ArrayViewMut2<'a, f32>,
    rows: ArrayView2<'b, f32>,
    columns: ArrayView2<'b, f32>,
    alpha: f32,
    update: Update,
    /// Whether what lies above the diagonal may be left out.
    is_lower: bool,
}

impl<'a, 'b> Job<'a, 'b> {
    /// The job for `a · b`, unless neither axis of `out` is contiguous.
    pub fn new(
        out: ArrayViewMut2<'a, f32>,
        a: ArrayView2<'b, f32>,
        b: ArrayView2<'b, f32>,
        alpha: f32,
        update: Update,
    ) -> Option<Self> {
        let (out, rows, columns) = match out.strides() {
            [_, 1] => (out, a, b.reversed_axes()),
            [1, _] => (out.reversed_axes(), b.reversed_axes(), a),
            _ => return None,
        };
        Some(Self {
            out,
            rows,
            columns,
            alpha,
            update,
            is_lower: false,
        })
    }

    /// The job for the lower triangle of `xᵀ · x`, if the rows of `out` are contiguous.
    pub fn lower(
        out: ArrayViewMut2<'a, f32>,
        x: ArrayView2<'b, f32>,
        alpha: f32,
        update: Update,
    ) -> Option<Self> {
        let is_lower = out.strides()[1] == 1 && !x.is_empty();
        let job = Self::new(out, x.reversed_axes(), x, alpha, update)?;
        is_lower.then_some(Self { is_lower, ..job })
    }

    /// Computes the product and returns true, unless the CPU lacks AVX2.
    pub fn run(mut self, precision: Precision) -> bool {
        let form = match precision {
            Precision::Full => Form::Float,
            Precision::Estimate => Form::Int16,
        };
        avx512::gemm(form, &mut self)
            || avx512::gemm(Form::Float, &mut self)
            || avx2::gemm(form, &mut self)
            || avx2::gemm(Form::Float, &mut self)
    }
}
