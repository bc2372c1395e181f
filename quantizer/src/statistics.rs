//! What the calibration batches say about one weight: the Hessian of its error, and where it
//! should move to make up for the errors before it.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Axis, Zip, s};
use ptero_exir::NodeId;
use rayon::prelude::*;

use crate::matrix::{estimate, overlong_rows, rows_of, scale_rows};
use crate::solver::{FactoredHessian, Hessian};
use crate::sweep::Values;

/// In what follows, `X̃` is a weight's input in the quantized stream, and `X` in the float one.
pub(crate) struct Statistics {
    /// Of `X̃ᵀX̃`.
    pub hessian: FactoredHessian,
    correction: Option<Correction>,
}

enum Correction {
    /// `(X - X̃)ᵀX̃`, which serves every weight that reads the value.
    Drift(Array2<f32>),
    /// `YᵀX̃`, for the output `Y` that would put a residual stream right.
    Output(Array2<f32>),
}

/// One value of every batch, row below row.
fn stacked(batches: &[Values], id: NodeId, columns: usize) -> Array2<f32> {
    let each = batches[0][&id].ty().element_count() as usize;
    let mut all = vec![0.0; batches.len() * each];
    let parts = all.par_chunks_mut(each.max(1)).zip(batches);
    parts.for_each(|(part, values)| part.copy_from_slice(&values[&id].to_real()));
    Array2::from_shape_vec((all.len() / columns, columns), all).expect("whole rows")
}

/// [`stacked`] for `id` in `batches`, less `other`.
fn excess(batches: &[Values], id: NodeId, mut other: Array2<f32>) -> Array2<f32> {
    let (rows, columns) = (other.nrows() / batches.len(), other.ncols());
    let parts: Vec<_> = other.axis_chunks_iter_mut(Axis(0), rows.max(1)).collect();
    (parts.into_par_iter().zip(batches)).for_each(|(part, values)| {
        Zip::from(part)
            .and(rows_of(&values[&id].to_real(), columns))
            .for_each(|other, &value| *other = value - *other);
    });
    other
}

impl Statistics {
    /// For the weights that read `input`. `float` may lack it, and then nothing is corrected.
    /// `further` is a Hessian from another use of the weights, in parts of their own.
    pub fn of_readers(
        [quantized, float]: [&[Values]; 2],
        input: NodeId,
        columns: usize,
        further: Option<ArrayView2<f32>>,
    ) -> Self {
        let mut seen = stacked(quantized, input, columns);
        let overlong = overlong_rows(seen.view());
        scale_rows(&mut seen, &overlong);
        let corrects = float.first().is_some_and(|it| it.contains_key(&input));
        let drift = || {
            let mut missing = excess(float, input, stacked(quantized, input, columns));
            scale_rows(&mut missing, &overlong);
            Correction::Drift(estimate(missing.t(), seen.view()))
        };
        let (hessian, correction) = rayon::join(
            || Hessian::of(seen.view()).with(further).factor(),
            || corrects.then(drift),
        );
        Self {
            hessian,
            correction,
        }
    }

    /// For a weight whose output is added to `residual`, which gives `sum`.
    ///
    /// Rows count by the inverse size of the stream, since the norms that read it see only relative
    /// error. Otherwise a few tokens with massive activations would decide everything.
    pub fn of_writer(
        [quantized, float]: [&[Values]; 2],
        [input, residual, sum]: [NodeId; 3],
        (channels, columns): (usize, usize),
    ) -> Self {
        const ROWS_AT_ONCE: usize = 64;
        let mut seen = stacked(quantized, input, columns);
        let stream = stacked(quantized, residual, channels);
        let mut wanted = excess(float, sum, stacked(quantized, residual, channels));
        let parts = (seen.axis_chunks_iter_mut(Axis(0), ROWS_AT_ONCE))
            .zip(wanted.axis_chunks_iter_mut(Axis(0), ROWS_AT_ONCE))
            .zip(stream.axis_chunks_iter(Axis(0), ROWS_AT_ONCE));
        (parts.collect::<Vec<_>>().into_par_iter()).for_each(|((mut x, mut y), stream)| {
            let rows = Zip::from(x.rows_mut()).and(y.rows_mut()).and(stream.rows());
            rows.for_each(|mut x, mut y, stream| {
                let weight = (stream.dot(&stream) + y.dot(&y)).sqrt().max(1e-6).recip();
                x *= weight;
                y *= weight;
            });
        });
        drop(stream);
        let overlong = overlong_rows(seen.view());
        scale_rows(&mut seen, &overlong);
        scale_rows(&mut wanted, &overlong);
        let (hessian, output) = rayon::join(
            || Hessian::of(seen.view()).factor(),
            || estimate(wanted.t(), seen.view()),
        );
        Self {
            hessian,
            correction: Some(Correction::Output(output)),
        }
    }

    /// The values that `rows` of `weight` should have, before rounding.
    pub fn target(&self, weight: ArrayView2<f32>, rows: Range<usize>) -> Array2<f32> {
        let original = weight.slice(s![rows.clone(), ..]);
        let solved = match &self.correction {
            None => None,
            Some(Correction::Drift(drift)) => {
                let shift = self.hessian.divide(estimate(original, drift.view()));
                shift.map(|shift| shift + original)
            }
            // The damping holds the weight where the inputs say little.
            Some(Correction::Output(output)) => {
                let held = &original * &self.hessian.damping;
                self.hessian.divide(held + output.slice(s![rows, ..]))
            }
        };
        // A correction also fits chance in these rows, which adds to the error of all others. That
        // grows with the square of the share that is taken, and later layers get their own turn.
        let share = (1.0 + 16.0 * self.hessian.scarcity).recip().max(0.25);
        let solved = solved.map(|mut solved| {
            solved.zip_mut_with(&original, |it, &old| *it = old + share * (*it - old));
            solved
        });
        solved.unwrap_or_else(|| original.to_owned())
    }
}
