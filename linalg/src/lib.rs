//! Dense `f32` linear algebra on [`ndarray`] views of any strides.
//!
//! CPUs with AVX-512 or AVX2 get kernels that can also multiply in 16 bits; others get ndarray's.
//! Large products are spread over rayon's threads, and may be called from inside other parallel
//! work.

#[cfg(target_arch = "x86_64")]
mod kernel;
mod triangular;

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

pub use triangular::{NotPositiveDefinite, cholesky, solve_lower};

/// Multiplications below which a second thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 20;

/// What happens to the old contents of a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// They are replaced.
    Overwrite,
    /// The product is added to them.
    Accumulate,
}

/// How exactly a product is computed. Sums lose no more than they do in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The operands are used as they are.
    Full,
    /// The operands may be rounded to 16-bit integers with a step for each row and column, which
    /// speeds up large products on AVX2 and AVX-512 VNNI. For lengths from 1e-30 to 1e30, a result
    /// is off by less than 0.1% of the product of its row's and its column's. That is enough for
    /// statistics.
    Estimate,
}

/// Calls `work`, compiled for the widest vectors that the CPU has. Mark the closure
/// `#[inline(always)]`. Rust neither reorders nor fuses float operations, so every CPU gives the
/// same result.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// The product `a · b` in a new matrix, in full precision.
///
/// # Panics
/// If the inner sizes differ.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    Precision::Full.product(a, b)
}

/// Parts of the inner axis, which are added up in turn. Each is shared out anew, so that a thread
/// that falls idle or behind holds up only a part.
fn rounds(depth: usize, first: Update) -> impl Iterator<Item = (Range<usize>, Update)> {
    const ROUND: usize = 1024;
    (0..depth.max(1)).step_by(ROUND).map(move |start| {
        let update = if start == 0 {
            first
        } else {
            Update::Accumulate
        };
        (start..depth.min(start + ROUND), update)
    })
}

/// Each piece packs its operands itself, so a product stays whole while idle threads can find other work.
fn pieces() -> usize {
    match rayon_core::current_thread_has_pending_tasks() {
        Some(true) => 1,
        _ => rayon::current_num_threads(),
    }
}

impl Precision {
    /// The product `a · b` in a new matrix.
    ///
    /// # Panics
    /// If the inner sizes differ.
    pub fn product(self, a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
        let mut out = Array2::zeros((a.nrows(), b.ncols()));
        self.gemm(out.view_mut(), a, b, 1.0, Update::Overwrite);
        out
    }

    /// `out = alpha · a · b`, or `out += alpha · a · b`.
    ///
    /// # Panics
    /// If the shapes are not `[m, n]`, `[m, k]` and `[k, n]`.
    #[inline(never)]
    pub fn gemm(
        self,
        mut out: ArrayViewMut2<f32>,
        a: ArrayView2<f32>,
        b: ArrayView2<f32>,
        alpha: f32,
        update: Update,
    ) {
        assert_eq!(a.ncols(), b.nrows(), "the inner sizes differ");
        for (part, update) in rounds(a.ncols(), update) {
            let (a, b) = (a.slice(s![.., part.clone()]), b.slice(s![part, ..]));
            self.gemm_on(pieces(), out.view_mut(), a, b, alpha, update);
        }
    }

    /// Sets or adds to the **lower triangle** of `out` that of `alpha · xᵀ · x`, at half the cost of
    /// [`gemm`](Self::gemm). Entries just above the diagonal may be written too.
    ///
    /// # Panics
    /// If the shapes are not `[n, n]` and `[rows, n]`.
    #[inline(never)]
    pub fn gram_lower(
        self,
        mut out: ArrayViewMut2<f32>,
        x: ArrayView2<f32>,
        alpha: f32,
        update: Update,
    ) {
        assert_eq!(
            out.dim(),
            (x.ncols(), x.ncols()),
            "the result has the wrong shape"
        );
        for (part, update) in rounds(x.nrows(), update) {
            self.gram_on(
                pieces(),
                out.view_mut(),
                x.slice(s![part, ..]),
                alpha,
                update,
            );
        }
    }

    /// [`gemm`](Self::gemm) in at most `threads` pieces, for a caller that is parallel itself.
    pub fn gemm_on(
        self,
        threads: usize,
        mut out: ArrayViewMut2<f32>,
        a: ArrayView2<f32>,
        b: ArrayView2<f32>,
        alpha: f32,
        update: Update,
    ) {
        let (m, n) = out.dim();
        assert!(
            (m, n) == (a.nrows(), b.ncols()) && a.ncols() == b.nrows(),
            "{:?} times {:?} does not give {:?}",
            a.dim(),
            b.dim(),
            out.dim()
        );
        if out.is_empty() || a.ncols() == 0 {
            if update == Update::Overwrite {
                out.fill(0.0);
            }
        } else if threads < 2 || out.len().saturating_mul(a.ncols()) < PARALLEL_WORK {
            #[cfg(target_arch = "x86_64")]
            if kernel::Job::new(out.view_mut(), a.view(), b.view(), alpha, update)
                .is_some_and(|job| job.run(self))
            {
                return;
            }
            let kept = f32::from(update == Update::Accumulate);
            ndarray::linalg::general_mat_mul(alpha, &a, &b, kept, &mut out);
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
                || self.gemm_on(half, first.0, first.1, first.2, alpha, update),
                || self.gemm_on(threads - half, second.0, second.1, second.2, alpha, update),
            );
        }
    }

    fn gram_on(
        self,
        threads: usize,
        mut out: ArrayViewMut2<f32>,
        x: ArrayView2<f32>,
        alpha: f32,
        update: Update,
    ) {
        /// The size up to which the whole square is computed.
        const LEAF: usize = 96;
        let n = x.ncols();
        #[cfg(target_arch = "x86_64")]
        if threads < 2
            && kernel::Job::lower(out.view_mut(), x.view(), alpha, update)
                .is_some_and(|job| job.run(self))
        {
            return;
        }
        if n <= LEAF {
            return self.gemm_on(1, out, x.t(), x, alpha, update);
        }
        let (cut, half) = ((n / 2).next_multiple_of(LEAF / 2), threads / 2);
        let (left, right) = x.split_at(Axis(1), cut);
        let (top, corner, bottom) =
            out.multi_slice_mut((s![..cut, ..cut], s![cut.., ..cut], s![cut.., cut..]));
        rayon::join(
            || self.gemm_on(half, corner, right.t(), left, alpha, update),
            || {
                rayon::join(
                    || self.gram_on(half / 2, top, left, alpha, update),
                    || self.gram_on(half / 2, bottom, right, alpha, update),
                )
            },
        );
    }
}
