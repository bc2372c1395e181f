//! Flat buffers seen as matrices, and the few products that the solvers need.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};
use ptero_exir::linalg::{self, Precision, Update};

pub(crate) use ptero_exir::linalg::product;

/// `values` as rows of `width`, which divides their number.
pub(crate) fn rows_of(values: &[f32], width: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((values.len() / width.max(1), width), values).expect("whole rows")
}

pub(crate) fn rows_of_mut(values: &mut [f32], width: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((values.len() / width.max(1), width), values).expect("whole rows")
}

/// `out += a · b`
pub(crate) fn add_product(out: ArrayViewMut2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    Precision::Full.gemm(out, a, b, 1.0, Update::Accumulate);
}

/// `out += a · b`, precisely enough for statistics.
pub(crate) fn add_estimate(out: ArrayViewMut2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    Precision::Estimate.gemm(out, a, b, 1.0, Update::Accumulate);
}

/// `a · b`, precisely enough for statistics.
pub(crate) fn estimate(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    Precision::Estimate.gemm(out.view_mut(), a, b, 1.0, Update::Overwrite);
    out
}

/// Replaces `b` with `(L Lᵀ)⁻¹ b`.
pub(crate) fn divide_by_gram(lower: ArrayView2<f32>, mut b: ArrayViewMut2<f32>) {
    linalg::solve_lower(lower, b.view_mut());
    // With both axes reversed, the transpose is lower triangular too.
    linalg::solve_lower(
        lower.t().slice(s![..;-1, ..;-1]),
        b.slice_mut(s![..;-1, ..]),
    );
}
