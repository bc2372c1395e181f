//! Flat buffers seen as matrices, and the few products that the solvers need.

use ndarray::{ArrayView2, ArrayViewMut2, s};
use ptero_exir::linalg::{self, Update};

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
    linalg::gemm(out, a, b, 1.0, Update::Accumulate);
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
