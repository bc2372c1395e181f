//! What follows an encoder's layers: pooling, linear layers and normalization, in floats.

use ptero_cpu::Processor;
use ptero_cpu::float::{Factor, Rows, multiply};

use super::{DenseActivation, EncoderConfig, EncoderStep, Pooling};
use crate::{Error, ManifestError};

/// PyTorch's `normalize` divides by no less.
const LEAST_NORM: f64 = 1e-12;

/// Turns the rows of a text into its embedding or its score.
#[derive(Clone, Debug)]
pub struct EncoderHead {
    hidden_size: usize,
    pooling: Vec<Pooling>,
    steps: Vec<(EncoderStep, Vec<f32>)>,
}

impl EncoderHead {
    /// `weights` gives those of each linear layer, by its index in the steps of `config`.
    pub fn new(
        config: &EncoderConfig,
        mut weights: impl FnMut(usize) -> Vec<f32>,
    ) -> Result<Self, Error> {
        let damaged = |how: String| Error::from(ManifestError::Damaged(how));
        let mut width = config.hidden_size.saturating_mul(config.pooling.len());
        if width == 0 {
            return Err(damaged("the encoder pools nothing".into()));
        }
        let mut steps = Vec::new();
        for (index, &step) in config.steps.iter().enumerate() {
            let mut values = Vec::new();
            if let EncoderStep::Dense {
                inputs,
                outputs,
                bias,
                ..
            } = step
            {
                values = weights(index);
                let count = outputs.checked_mul(inputs.saturating_add(bias.into()));
                if inputs != width || outputs == 0 || count != Some(values.len()) {
                    let how = format!("step {index} of the encoder does not fit its weights");
                    return Err(damaged(how));
                }
                width = outputs;
            }
            steps.push((step, values));
        }
        Ok(Self {
            hidden_size: config.hidden_size,
            pooling: config.pooling.clone(),
            steps,
        })
    }

    /// The result for one text's `rows`, of which there is at least one. The first `unpooled` are
    /// a prompt's, which is left out.
    pub fn apply(&self, rows: &[f32], unpooled: usize) -> Vec<f32> {
        let rows = Vec::from_iter(rows.chunks_exact(self.hidden_size));
        let pooled = self.pooling.iter();
        let mut row = Vec::from_iter(pooled.flat_map(|&how| pool(how, &rows, unpooled)));
        for (step, weights) in &self.steps {
            match *step {
                EncoderStep::Normalize => normalize(&mut row),
                EncoderStep::Dense {
                    outputs,
                    activation,
                    ..
                } => row = dense(&row, weights, outputs, activation),
            }
        }
        row
    }
}

fn pool(how: Pooling, rows: &[&[f32]], unpooled: usize) -> Vec<f32> {
    let last = rows.len() - 1;
    let first = unpooled.min(last);
    let count = (rows.len() - first) as f64;
    let weighted_sum = |weight: &dyn Fn(usize) -> f64| {
        let mut sums = vec![0.0; rows[0].len()];
        for (position, row) in rows.iter().enumerate().skip(first) {
            let weight = weight(position);
            for (sum, &value) in sums.iter_mut().zip(*row) {
                *sum += weight * f64::from(value);
            }
        }
        sums.into_iter().map(|sum| sum as f32).collect()
    };
    match how {
        Pooling::Cls => rows[first].to_vec(),
        Pooling::LastToken => rows[last].to_vec(),
        Pooling::Mean => weighted_sum(&|_| 1.0 / count),
        Pooling::MeanSqrtLen => weighted_sum(&|_| 1.0 / count.sqrt()),
        Pooling::WeightedMean => {
            let total = count * (first + last + 2) as f64 / 2.0;
            weighted_sum(&|position| (position + 1) as f64 / total)
        }
        Pooling::Max => {
            let column = |at: usize| rows[first..].iter().map(move |row| row[at]);
            let greatest = |at| column(at).fold(f32::NEG_INFINITY, f32::max);
            (0..rows[0].len()).map(greatest).collect()
        }
    }
}

fn dense(row: &[f32], weights: &[f32], outputs: usize, activation: DenseActivation) -> Vec<f32> {
    let (matrix, bias) = weights.split_at(outputs * row.len());
    let mut result = vec![0.0; outputs];
    multiply(
        &Processor::single_threaded(),
        Rows::dense(row, 1, row.len()),
        Factor::Transposed(Rows::dense(matrix, outputs, row.len())),
        &mut result,
    );
    for (index, value) in result.iter_mut().enumerate() {
        let x = *value + bias.get(index).unwrap_or(&0.0);
        *value = match activation {
            DenseActivation::Identity => x,
            DenseActivation::Tanh => libm::tanhf(x),
            DenseActivation::Relu => x.max(0.0),
            DenseActivation::Gelu => 0.5 * x * (1.0 + libm::erff(x / std::f32::consts::SQRT_2)),
            DenseActivation::Sigmoid => 1.0 / (1.0 + libm::expf(-x)),
        };
    }
    result
}

/// Scales `row` to length 1.
pub(super) fn normalize(row: &mut [f32]) {
    let squares: f64 = row.iter().map(|&it| f64::from(it).powi(2)).sum();
    let norm = squares.sqrt().max(LEAST_NORM);
    for value in row {
        *value = (f64::from(*value) / norm) as f32;
    }
}
