//! The second moment of a layer's inputs, and its Cholesky factor.

use ndarray::{Array1, Array2, ArrayView2, Axis};
use ptero_linalg::{Precision, Update, cholesky};
use rayon::prelude::*;

use crate::matrix::divide_by_gram;

/// Columns are reordered only in and among runs of this length, so that blocks stay together.
const RUN: usize = 16;

/// The lower triangle of `XᵀX`.
pub(crate) struct Hessian {
    sum: Array2<f32>,
    rows: usize,
}

/// How much an error in each direction of a weight's rows costs.
pub(crate) struct FactoredHessian {
    /// The input channel at each position. The most important comes last, to be rounded first.
    pub order: Vec<usize>,
    /// The lower Cholesky factor of the reordered Hessian. `None` stands for the identity.
    pub factor: Option<Array2<f32>>,
    /// What was added to the diagonal, by input channel.
    pub damping: Array1<f32>,
    /// From 0 for very many rows for each column, to 1 for none.
    pub scarcity: f32,
}

impl Hessian {
    pub fn of(inputs: ArrayView2<f32>) -> Self {
        let (rows, columns) = inputs.dim();
        let mut sum = Array2::zeros((columns, columns));
        Precision::Estimate.gram_lower(sum.view_mut(), inputs, 1.0, Update::Overwrite);
        Self { sum, rows }
    }

    pub fn trace(&self) -> f32 {
        self.sum.diag().sum()
    }

    /// Adds `further`, which is given in parts of this one's trace.
    pub fn with(mut self, further: Option<ArrayView2<f32>>) -> Self {
        if let Some(further) = further {
            self.sum.scaled_add(self.trace(), &further);
        }
        self
    }

    /// The factor to round against. Text of other kinds is the more different the stronger a
    /// channel is, so the damping follows the whole diagonal.
    pub fn factor(self) -> FactoredHessian {
        let prior = 2.0 * &self.sum.diag();
        self.damped(prior)
    }

    /// The factor whose losses come nearest to those on unseen rows. Rounding avoids the few
    /// strongest directions almost wholly, so damping by their size would count up to 5 times too much.
    pub fn factor_for_losses(self) -> FactoredHessian {
        let prior = without_strongest(&self.sum);
        self.damped(prior)
    }

    /// The fewer rows the sum has seen for its size, the more it is moved towards a diagonal `prior`.
    fn damped(self, prior: Array1<f32>) -> FactoredHessian {
        let (columns, diagonal) = (self.sum.nrows(), self.sum.diag().to_vec());
        let whole = diagonal.iter().sum::<f32>() / columns as f32;
        if !(whole.is_finite() && whole > 0.0) {
            return FactoredHessian::uniform(columns);
        }
        let order = order_by_importance(&diagonal);
        let mean = (prior.sum() / columns as f32).max(1e-4 * whole);
        let scarcity = columns as f32 / (self.rows + columns) as f32;
        let mut damping = 0.005 + 1.3 * scarcity;
        // Rounding in f32 can leave a nearly singular sum indefinite; more damping cures that.
        loop {
            let mut factor = reordered(&self.sum, &order);
            let added = prior.mapv(|entry| damping * f32::midpoint(entry, mean));
            (factor.diag_mut().iter_mut().zip(&order)).for_each(|(entry, &at)| *entry += added[at]);
            match cholesky(factor.view_mut()) {
                Ok(()) => {
                    return FactoredHessian {
                        order,
                        factor: Some(factor),
                        damping: added,
                        scarcity,
                    };
                }
                Err(_) if damping > 1e3 => return FactoredHessian::uniform(columns),
                Err(_) => damping *= 10.0,
            }
        }
    }
}

impl FactoredHessian {
    /// For inputs that nothing is known about.
    pub fn uniform(columns: usize) -> Self {
        Self {
            order: (0..columns).collect(),
            factor: None,
            damping: Array1::zeros(columns),
            scarcity: 1.0,
        }
    }

    /// The weight of a rounding error at `position`, once later roundings have taken up their part.
    pub fn pivot(&self, position: usize) -> f32 {
        self.factor
            .as_ref()
            .map_or(1.0, |factor| factor[[position, position]])
    }

    /// `rows` times the inverse of the damped Hessian, unless the inputs say nothing.
    pub fn divide(&self, mut rows: Array2<f32>) -> Option<Array2<f32>> {
        const ROWS_AT_ONCE: usize = 192;
        let factor = self.factor.as_ref()?;
        let bands: Vec<_> = rows.axis_chunks_iter_mut(Axis(0), ROWS_AT_ONCE).collect();
        bands.into_par_iter().for_each(|mut band| {
            let mut ordered = band.t().select(Axis(0), &self.order);
            divide_by_gram(factor.view(), ordered.view_mut());
            for (&column, values) in self.order.iter().zip(ordered.rows()) {
                band.column_mut(column).assign(&values);
            }
        });
        Some(rows)
    }
}

/// The diagonal of the symmetric matrix whose lower triangle is `sum`, less what its few
/// strongest channels explain. These are the first steps of a Cholesky factorization with pivoting.
fn without_strongest(sum: &Array2<f32>) -> Array1<f32> {
    const STRONGEST: usize = 16;
    let (mut left, mut taken) = (sum.diag().to_owned(), Vec::<Array1<f32>>::new());
    for _ in 0..STRONGEST.min(left.len() / 8) {
        let strongest = left.indexed_iter().max_by(|a, b| a.1.total_cmp(b.1));
        let Some((at, &pivot)) = strongest.filter(|&(at, &it)| it > 1e-4 * sum[[at, at]]) else {
            break;
        };
        let mut column = Array1::from_shape_fn(left.len(), |i| sum[[i.max(at), i.min(at)]]);
        taken.iter().for_each(|it| column.scaled_add(-it[at], it));
        column /= pivot.sqrt();
        left.zip_mut_with(&column, |left, part| *left = (*left - part * part).max(0.0));
        taken.push(column);
    }
    left
}

/// The lower triangle of the symmetric matrix whose own lower triangle is `sum`, in `order`.
fn reordered(sum: &Array2<f32>, order: &[usize]) -> Array2<f32> {
    let size = order.len();
    let (source, mut values) = (
        sum.as_slice().expect("a dense matrix"),
        vec![0.0; size * size],
    );
    // Neighbours in the order lie in one run, so a band of rows reads whole cache lines.
    let bands = values.par_chunks_mut(RUN * size).zip(order.par_chunks(RUN));
    bands.enumerate().for_each(|(band, (values, rows))| {
        for (position, &column) in order.iter().enumerate().take((band + 1) * RUN) {
            for (offset, &row) in rows.iter().enumerate() {
                values[offset * size + position] = source[row.max(column) * size + row.min(column)];
            }
        }
    });
    Array2::from_shape_vec((size, size), values).expect("a square")
}

/// Sorts channels by rising importance, as far as is possible while every aligned group of a
/// lattice and block of LPBQ stays together, so that one factor serves every format.
fn order_by_importance(importance: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..importance.len()).collect();
    let sizes = [1, 2, 4, 8, RUN, 2 * RUN, 8 * RUN]
        .into_iter()
        .filter(|size| importance.len().is_multiple_of(*size));
    let sizes: Vec<usize> = sizes.chain([importance.len()]).collect();
    for pair in sizes.windows(2) {
        for outer in order.chunks_mut(pair[1]) {
            let weigh = |run: &[usize]| {
                (
                    run.iter().map(|&channel| importance[channel]).sum::<f32>(),
                    run.to_vec(),
                )
            };
            let mut runs: Vec<(f32, Vec<usize>)> = outer.chunks(pair[0]).map(weigh).collect();
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            outer.copy_from_slice(
                &runs
                    .into_iter()
                    .flat_map(|(_, run)| run)
                    .collect::<Vec<_>>(),
            );
        }
    }
    order
}
