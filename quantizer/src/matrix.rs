//! Flat buffers seen as matrices, and the few products that the solvers need.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};
use ptero_linalg::{self as linalg, Precision, Update};
use rayon::prelude::*;

pub(crate) use ptero_linalg::{product, vectorized};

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

/// `a · b`, precisely enough for statistics.
pub(crate) fn estimate(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    Precision::Estimate.product(a, b)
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

/// At least a tiny positive number. `values` are not empty.
pub(crate) fn median(values: &[f32]) -> f32 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted[sorted.len() / 2].max(1e-12)
}

/// The rows that are far longer than most, each with the factor that brings it within reach. In a
/// sum of squares, a few massive tokens would otherwise be all that counts.
pub(crate) fn overlong_rows(rows: ArrayView2<f32>) -> Vec<(usize, f32)> {
    const LONGEST: f32 = 8.0;
    let length = |index| rows.row(index).dot(&rows.row(index)).sqrt();
    let lengths: Vec<f32> = (0..rows.nrows()).into_par_iter().map(length).collect();
    let nonzero: Vec<f32> = lengths.iter().copied().filter(|&it| it > 0.0).collect();
    if nonzero.is_empty() {
        return Vec::new();
    }
    let limit = LONGEST * median(&nonzero);
    let factors = lengths.into_iter().map(|length| limit / length).enumerate();
    factors.filter(|&(_, factor)| factor < 1.0).collect()
}

pub(crate) fn scale_rows(rows: &mut Array2<f32>, factors: &[(usize, f32)]) {
    for &(index, factor) in factors {
        rows.row_mut(index).mapv_inplace(|it| it * factor);
    }
}

/// Multiplies each column of a row-major matrix by its factor.
pub(crate) fn scale_columns(values: &mut [f32], factors: &[f32]) {
    for row in values.chunks_exact_mut(factors.len()) {
        row.iter_mut()
            .zip(factors)
            .for_each(|(value, factor)| *value *= factor);
    }
}
