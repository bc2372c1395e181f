//! Cholesky factors and triangular systems. Both halve the matrix, so that nearly all work is in
//! products. `faer` factors a fifth faster, which would save an export under 1% and cost a cold
//! build two minutes.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

use super::{Precision, Update};

/// The size up to which a block is worked on element by element.
const LEAF: usize = 32;

/// A matrix has no Cholesky factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the matrix is not positive definite: pivot {pivot} is not a positive number")]
#[non_exhaustive]
pub struct NotPositiveDefinite {
    /// The row at which the factorization stopped.
    pub pivot: usize,
}

/// Replaces a symmetric matrix `A` with the lower triangular `L` for which `L · Lᵀ = A`.
///
/// Only the lower triangle is read, and the upper one is set to zero. After an error the
/// contents are of no use.
///
/// # Panics
/// If the matrix is not square.
#[inline(never)]
pub fn cholesky(mut matrix: ArrayViewMut2<f32>) -> Result<(), NotPositiveDefinite> {
    assert!(matrix.is_square(), "the matrix is not square");
    factor(matrix.view_mut(), 0)?;
    for (index, mut row) in matrix.rows_mut().into_iter().enumerate() {
        row.slice_mut(s![index + 1..]).fill(0.0);
    }
    Ok(())
}

fn factor(mut matrix: ArrayViewMut2<f32>, first_row: usize) -> Result<(), NotPositiveDefinite> {
    let n = matrix.nrows();
    if n > LEAF {
        let cut = (n / 2).next_multiple_of(LEAF / 2);
        let (mut top, mut corner, mut bottom) =
            matrix.multi_slice_mut((s![..cut, ..cut], s![cut.., ..cut], s![cut.., cut..]));
        factor(top.view_mut(), first_row)?;
        solve_lower(top.view(), corner.view_mut().reversed_axes());
        Precision::Full.gram_lower(bottom.view_mut(), corner.t(), -1.0, Update::Accumulate);
        return factor(bottom, first_row + cut);
    }
    for (i, j) in (0..n).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = matrix[[i, j]] - (0..j).map(|k| matrix[[i, k]] * matrix[[j, k]]).sum::<f32>();
        matrix[[i, j]] = if j < i {
            rest / matrix[[j, j]]
        } else if rest > 0.0 && rest.is_finite() {
            rest.sqrt()
        } else {
            return Err(NotPositiveDefinite {
                pivot: first_row + i,
            });
        };
    }
    Ok(())
}

/// Replaces `b` with `L⁻¹ · b`. Only the lower triangle of `lower` is read.
///
/// # Panics
/// If the shapes are not `[n, n]` and `[n, columns]`.
#[inline(never)]
pub fn solve_lower(lower: ArrayView2<f32>, b: ArrayViewMut2<f32>) {
    let n = b.nrows();
    assert_eq!(lower.dim(), (n, n), "the factor has the wrong shape");
    if n <= LEAF {
        let given = b.to_owned();
        return Precision::Full.gemm(
            b,
            inverse(lower).view(),
            given.view(),
            1.0,
            Update::Overwrite,
        );
    }
    let cut = (n / 2).next_multiple_of(LEAF / 2);
    let (mut top, mut bottom) = b.split_at(Axis(0), cut);
    solve_lower(lower.slice(s![..cut, ..cut]), top.view_mut());
    let corner = lower.slice(s![cut.., ..cut]);
    Precision::Full.gemm(
        bottom.view_mut(),
        corner,
        top.view(),
        -1.0,
        Update::Accumulate,
    );
    solve_lower(lower.slice(s![cut.., cut..]), bottom);
}

fn inverse(lower: ArrayView2<f32>) -> Array2<f32> {
    let mut rows = [[0.0; LEAF]; LEAF];
    for i in 0..lower.nrows() {
        let mut row = [0.0; LEAF];
        row[i] = 1.0;
        for (&factor, earlier) in lower.row(i).iter().zip(&rows[..i]) {
            row.iter_mut()
                .zip(earlier)
                .for_each(|(value, earlier)| *value -= factor * earlier);
        }
        rows[i] = row.map(|value| value / lower[[i, i]]);
    }
    Array2::from_shape_fn(lower.dim(), |(i, j)| rows[i][j])
}
