//! Dense `f32` linear algebra on [`ndarray`] views of any strides.
//!
//! The kernels are faer's, which picks AVX-512, AVX2 or NEON at run time. Large products are
//! spread over rayon's threads, and may be called from inside other parallel work.

// Views cross into faer as pointers and strides.
#![allow(unsafe_code)]

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, MatMut, MatRef, Par};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

/// Multiplications below which a second thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 18;

/// What happens to the old contents of a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// They are replaced.
    Overwrite,
    /// The product is added to them.
    Accumulate,
}

/// A matrix has no Cholesky factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the matrix is not positive definite: pivot {pivot} is not a positive number")]
#[non_exhaustive]
pub struct NotPositiveDefinite {
    /// The row at which the factorization stopped.
    pub pivot: usize,
}

/// `out = alpha · a · b`, or `out += alpha · a · b`.
///
/// # Panics
/// If the shapes are not `[m, n]`, `[m, k]` and `[k, n]`.
#[inline(never)]
pub fn gemm(
    out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    alpha: f32,
    update: Update,
) {
    assert!(
        out.dim() == (a.nrows(), b.ncols()) && a.ncols() == b.nrows(),
        "{:?} times {:?} does not give {:?}",
        a.dim(),
        b.dim(),
        out.dim()
    );
    gemm_on(rayon::current_num_threads(), out, a, b, alpha, update);
}

/// The product `a · b` in a new matrix.
///
/// # Panics
/// If the inner sizes differ.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    gemm(out.view_mut(), a, b, 1.0, Update::Overwrite);
    out
}

/// [`gemm`] in at most `threads` pieces. The cutting is ours because faer's threads spin while
/// they wait for each other, which is slow on a busy machine and inside other parallel work.
pub(crate) fn gemm_on(
    threads: usize,
    mut out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    alpha: f32,
    update: Update,
) {
    let (m, n) = out.dim();
    if out.is_empty() || a.ncols() == 0 {
        if update == Update::Overwrite {
            out.fill(0.0);
        }
    } else if threads < 2 || out.len().saturating_mul(a.ncols()) < PARALLEL_WORK {
        // The kernels vectorize down columns, so a row-major result is computed transposed.
        let (a, b) = (a.view(), b.view());
        let (out, a, b) = if out.strides()[1] == 1 {
            (out.reversed_axes(), b.reversed_axes(), a.reversed_axes())
        } else {
            (out, a, b)
        };
        faer::linalg::matmul::matmul(
            to_faer_mut(out),
            update.into_faer(),
            to_faer(a),
            to_faer(b),
            alpha,
            Par::Seq,
        );
    } else {
        let half = threads / 2;
        let (first, second) = if m > n {
            let cut = m * half / threads;
            let (out, a) = (out.split_at(Axis(0), cut), a.split_at(Axis(0), cut));
            ((out.0, a.0, b), (out.1, a.1, b))
        } else {
            let cut = n * half / threads;
            let (out, b) = (out.split_at(Axis(1), cut), b.split_at(Axis(1), cut));
            ((out.0, a, b.0), (out.1, a, b.1))
        };
        rayon::join(
            || gemm_on(half, first.0, first.1, first.2, alpha, update),
            || gemm_on(threads - half, second.0, second.1, second.2, alpha, update),
        );
    }
}

/// Sets or adds to the **lower triangle** of `out` that of `alpha · xᵀ · x`, at half the cost of
/// [`gemm`]. The rest of `out` is left alone: call [`mirror_lower`] after the last update.
///
/// # Panics
/// If the shapes are not `[n, n]` and `[rows, n]`.
#[inline(never)]
pub fn gram_lower(out: ArrayViewMut2<f32>, x: ArrayView2<f32>, alpha: f32, update: Update) {
    assert_eq!(
        out.dim(),
        (x.ncols(), x.ncols()),
        "the result has the wrong shape"
    );
    gram_on(rayon::current_num_threads(), out, x, alpha, update);
}

fn gram_on(
    threads: usize,
    mut out: ArrayViewMut2<f32>,
    x: ArrayView2<f32>,
    alpha: f32,
    update: Update,
) {
    let n = x.ncols();
    if threads < 2 || n < 2 || out.len().saturating_mul(x.nrows()) < PARALLEL_WORK {
        return triangular::matmul(
            to_faer_mut(out.reversed_axes()),
            BlockStructure::TriangularUpper,
            update.into_faer(),
            to_faer(x.t()),
            BlockStructure::Rectangular,
            to_faer(x),
            BlockStructure::Rectangular,
            alpha,
            Par::Seq,
        );
    }
    let (cut, half) = (n / 2, threads / 2);
    let (left, right) = x.split_at(Axis(1), cut);
    let (top, corner, bottom) =
        out.multi_slice_mut((s![..cut, ..cut], s![cut.., ..cut], s![cut.., cut..]));
    rayon::join(
        || gemm_on(half, corner, right.t(), left, alpha, update),
        || {
            rayon::join(
                || gram_on(half / 2, top, left, alpha, update),
                || gram_on(half / 2, bottom, right, alpha, update),
            )
        },
    );
}

/// Makes a matrix symmetric by copying its lower triangle over its upper one.
///
/// # Panics
/// If it is not square.
#[inline(never)]
pub fn mirror_lower(mut matrix: ArrayViewMut2<f32>) {
    const TILE: usize = 16;
    assert!(matrix.is_square(), "the matrix is not square");
    let n = matrix.nrows();
    for first_row in (0..n).step_by(TILE) {
        for column in first_row + 1..n {
            for row in first_row..column.min(first_row + TILE) {
                matrix[[row, column]] = matrix[[column, row]];
            }
        }
    }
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

/// The size up to which faer factors or inverts a block on one thread.
const LEAF: usize = 128;

/// Halves the matrix, so that nearly all work is in the parallel products above.
fn factor(mut matrix: ArrayViewMut2<f32>, first_row: usize) -> Result<(), NotPositiveDefinite> {
    let n = matrix.nrows();
    if n <= LEAF {
        let mut scratch = MemBuffer::new(llt::cholesky_in_place_scratch::<f32>(
            n,
            Par::Seq,
            Default::default(),
        ));
        let stack = MemStack::new(&mut scratch);
        return match llt::cholesky_in_place(
            to_faer_mut(matrix),
            Default::default(),
            Par::Seq,
            stack,
            Default::default(),
        ) {
            Ok(_) => Ok(()),
            Err(llt::LltError::NonPositivePivot { index }) => Err(NotPositiveDefinite {
                pivot: first_row + index,
            }),
        };
    }
    let cut = n / 2;
    let (mut top, mut corner, mut bottom) =
        matrix.multi_slice_mut((s![..cut, ..cut], s![cut.., ..cut], s![cut.., cut..]));
    factor(top.view_mut(), first_row)?;
    solve_lower(top.view(), corner.view_mut().reversed_axes());
    gram_lower(bottom.view_mut(), corner.t(), -1.0, Update::Accumulate);
    factor(bottom, first_row + cut)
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
        return faer::linalg::triangular_solve::solve_lower_triangular_in_place(
            to_faer(lower),
            to_faer_mut(b),
            Par::Seq,
        );
    }
    let cut = n / 2;
    let (mut top, mut bottom) = b.split_at(Axis(0), cut);
    solve_lower(lower.slice(s![..cut, ..cut]), top.view_mut());
    gemm(
        bottom.view_mut(),
        lower.slice(s![cut.., ..cut]),
        top.view(),
        -1.0,
        Update::Accumulate,
    );
    solve_lower(lower.slice(s![cut.., cut..]), bottom);
}

/// Replaces a lower triangular matrix, whose diagonal has no zero, with its inverse. The upper
/// triangle is neither read nor written. For an upper triangular matrix, pass its transpose.
///
/// # Panics
/// If the matrix is not square.
#[inline(never)]
pub fn invert_lower(mut lower: ArrayViewMut2<f32>) {
    assert!(lower.is_square(), "the matrix is not square");
    let n = lower.nrows();
    if n <= LEAF {
        let mut inverse = Array2::eye(n);
        solve_lower(lower.view(), inverse.view_mut());
        for row in 0..n {
            lower
                .slice_mut(s![row, ..=row])
                .assign(&inverse.slice(s![row, ..=row]));
        }
        return;
    }
    // The corner of the inverse is -bottom⁻¹ · corner · top⁻¹. Reversing both axes of topᵀ makes
    // it lower triangular, so one solver serves both sides.
    let cut = n / 2;
    let (top, mut corner, bottom) =
        lower.multi_slice_mut((s![..cut, ..cut], s![cut.., ..cut], s![cut.., cut..]));
    solve_lower(bottom.view(), corner.view_mut());
    solve_lower(
        top.t().slice(s![..;-1, ..;-1]),
        corner.slice_mut(s![.., ..;-1]).reversed_axes(),
    );
    corner.map_inplace(|value| *value = -*value);
    rayon::join(|| invert_lower(top), || invert_lower(bottom));
}

impl Update {
    fn into_faer(self) -> Accum {
        match self {
            Self::Overwrite => Accum::Replace,
            Self::Accumulate => Accum::Add,
        }
    }
}

fn to_faer(view: ArrayView2<'_, f32>) -> MatRef<'_, f32> {
    let ((rows, columns), strides) = (view.dim(), view.strides());
    // SAFETY: the view guarantees that these elements are readable for its lifetime.
    unsafe { MatRef::from_raw_parts(view.as_ptr(), rows, columns, strides[0], strides[1]) }
}

fn to_faer_mut(mut view: ArrayViewMut2<'_, f32>) -> MatMut<'_, f32> {
    let ((rows, columns), strides) = (view.dim(), [view.strides()[0], view.strides()[1]]);
    // SAFETY: the view is consumed, and guarantees sole access to these distinct elements for its
    // lifetime.
    unsafe { MatMut::from_raw_parts_mut(view.as_mut_ptr(), rows, columns, strides[0], strides[1]) }
}
