//! The Hessian of the loss around one weight, as a product of an input and an output side.

use ndarray::{Array1, Array2, ArrayView2, Axis, concatenate, s};
use ptero_exir::{Tensor, WeightFormat};
use rayon::prelude::*;

use super::budget::Candidate;
use crate::matrix::{overlong_rows, rows_of, scale_rows};
use crate::observer::extremes;
use crate::solver::{Guide, Hessian, solve};

/// The rows of a weight that are rounded to price a format.
const SAMPLED_ROWS: usize = 64;

/// What one batch shows of a weight.
pub(super) struct Reading {
    /// Each row times the length of its gradient.
    inputs: Array2<f32>,
    /// The sum of squared gradients of each output channel.
    outputs: Array1<f32>,
    extremes: (f32, f32),
    /// Only for a weight that gets a [`Guide`].
    gradients: Option<Array2<f32>>,
}

impl Reading {
    pub fn new(inputs: &[f32], gradient: ArrayView2<f32>, is_guided: bool) -> Self {
        let mut weighted = rows_of(inputs, inputs.len() / gradient.nrows().max(1)).to_owned();
        let overlong = overlong_rows(weighted.view());
        scale_rows(&mut weighted, &overlong);
        let mut outputs = Array1::zeros(gradient.ncols());
        for (mut x, g) in weighted.rows_mut().into_iter().zip(gradient.rows()) {
            x *= g.dot(&g).sqrt();
            outputs.zip_mut_with(&g, |sum, g| *sum += g * g);
        }
        Self {
            inputs: weighted,
            outputs,
            extremes: extremes(inputs, (0.0, 0.0)),
            gradients: is_guided.then(|| gradient.to_owned()),
        }
    }
}

/// What all batches show of a weight.
pub(super) struct Probe {
    pub inputs: Hessian,
    pub guide: Option<Guide>,
    /// The share of the error that the guide leaves.
    left_by_guide: f32,
    outputs: Array1<f32>,
    input_range: f32,
    sample: Array2<f32>,
}

impl Probe {
    /// `readings` are not empty.
    pub fn new(readings: &[Reading], weight: &Tensor) -> Self {
        let stack = |parts: Vec<_>| concatenate(Axis(0), &parts).ok();
        let inputs = stack(readings.iter().map(|it| it.inputs.view()).collect());
        let inputs = inputs.expect("batches have one shape");
        let gradients = readings.iter().flat_map(|it| &it.gradients);
        let gradients = stack(gradients.map(Array2::view).collect());
        let (guide, left) = gradients.and_then(|it| Guide::new(it.view())).unzip();
        let mut outputs = Array1::zeros(weight.shape()[0]);
        let (mut low, mut high) = (0.0_f32, 0.0_f32);
        for reading in readings {
            outputs += &reading.outputs;
            (low, high) = (low.min(reading.extremes.0), high.max(reading.extremes.1));
        }
        let real = weight.to_real();
        let sample = rows_of(&real, inputs.ncols()).slice_move(s![..;stride(outputs.len()), ..]);
        Self {
            inputs: Hessian::of(inputs.view()),
            guide,
            left_by_guide: left.unwrap_or(1.0),
            outputs,
            input_range: high - low,
            sample: sample.to_owned(),
        }
    }

    /// Rounds a sample of the weight's rows in each format. `noise` is the backend's error in a
    /// sum, in units of the input's range times the weight's scale. `further` is a Hessian from
    /// another use of the weight, in parts of its own.
    pub fn price(
        self,
        formats: &[WeightFormat],
        measured_rows: usize,
        noise: f32,
        further: Option<ArrayView2<f32>>,
    ) -> Vec<Candidate> {
        let shares = self.outputs.slice(s![..;stride(self.outputs.len())]);
        let hessian = self.inputs.with(further).factor_for_losses();
        let noise = (noise * self.input_range).powi(2) * self.outputs.sum();
        let sample = |rows| self.sample.slice(s![rows, ..]).to_owned();
        let price = |&format: &WeightFormat| {
            let solved = solve(self.sample.dim(), &sample, &hessian, None, format);
            let each = solved.losses.iter().zip(solved.sum_units());
            let losses =
                each.map(|(loss, scale)| self.left_by_guide * loss + noise * scale * scale);
            let loss = if shares.sum() > 0.0 {
                Array1::from_iter(losses).dot(&shares) / shares.sum()
            } else {
                0.0
            };
            Candidate {
                format,
                bits: format.bits_per_weight(self.sample.ncols()),
                loss: 0.5 * f64::from(loss) / measured_rows as f64,
            }
        };
        formats.par_iter().map(price).collect()
    }
}

fn stride(channels: usize) -> usize {
    channels.div_ceil(SAMPLED_ROWS).max(1)
}
