//! What an error in an output costs, and random gradients whose second moment is that cost's Hessian.

use ptero_exir::Tensor;
use rand::Rng;
use rayon::prelude::*;

use crate::observer::extremes;

/// How far a quantized output is from the float one. A row is a run along the last axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// The rows are logits. The loss is the mean KL divergence of their distributions.
    Kl,
    /// The rows are embeddings, whose direction counts. The loss is one less their mean cosine.
    Cosine,
    /// The loss is half the squared error of the whole output, over the output's own square.
    SquaredError,
}

impl Measure {
    /// A random `g` for which `½ (g · error)²` is expected to be the loss times the number of rows.
    pub(super) fn sample_gradient(self, output: &Tensor, random: &mut impl Rng) -> Vec<f32> {
        let width = output.shape().last().map_or(1, |&width| width.max(1));
        let mut values = output.to_real().into_owned();
        match self {
            Self::Kl => draw_labels(&mut values, width, random),
            Self::Cosine => {
                for row in values.chunks_exact_mut(width) {
                    draw_across(row, random);
                }
            }
            Self::SquaredError => {
                let rows = (values.len() / width) as f32;
                let size = inverse_or_zero((dot(&values, &values) / rows).sqrt());
                values.fill_with(|| size * sign(random));
            }
        }
        values
    }
}

fn sign(random: &mut impl Rng) -> f32 {
    if random.random() { 1.0 } else { -1.0 }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    ndarray::aview1(a).dot(&ndarray::aview1(b))
}

/// An output of zeros has no direction and no size, and so says nothing.
fn inverse_or_zero(length: f32) -> f32 {
    if length.is_normal() {
        length.recip()
    } else {
        0.0
    }
}

/// Replaces `row` with random signs, less their part along the row, over the row's length.
fn draw_across(row: &mut [f32], random: &mut impl Rng) {
    let inverse = inverse_or_zero(dot(row, row).sqrt());
    let signs: Vec<f32> = row.iter().map(|_| sign(random)).collect();
    let parallel = dot(row, &signs) * inverse;
    for (x, sign) in row.iter_mut().zip(signs) {
        *x = (sign - parallel * *x * inverse) * inverse;
    }
}

/// Replaces each row of logits with the gradient of the cross-entropy, for one label that is drawn
/// from the row's own distribution.
fn draw_labels(logits: &mut [f32], classes: usize, random: &mut impl Rng) {
    let draws: Vec<f32> = logits.chunks(classes).map(|_| random.random()).collect();
    (logits.par_chunks_exact_mut(classes).zip(draws)).for_each(|(row, mut left)| {
        let (_, peak) = extremes(row, (row[0], row[0]));
        // Vanishing probabilities become zero, since denormal numbers slow the products after this.
        for x in row.iter_mut() {
            *x = if *x - peak < -20.0 {
                0.0
            } else {
                (*x - peak).exp()
            };
        }
        let total = ndarray::aview1(row).sum();
        row.iter_mut().for_each(|x| *x /= total);
        let label = row.iter().position(|probability| {
            left -= probability;
            left < 0.0
        });
        row[label.unwrap_or(row.len() - 1)] -= 1.0;
    });
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    const ROWS: [[f32; 3]; 2] = [[1.0, -2.0, 0.5], [0.3, 0.9, 2.0]];
    const ERRORS: [[f32; 3]; 2] = [[0.02, 0.01, -0.03], [-0.01, 0.04, 0.02]];

    fn loss(measure: Measure) -> f32 {
        let softmax = |row: [f32; 3]| row.map(|x| x.exp() / row.map(f32::exp).iter().sum::<f32>());
        let of_row = |(row, error): ([f32; 3], [f32; 3])| -> f32 {
            let moved = [0, 1, 2].map(|i| row[i] + error[i]);
            let all = ROWS.as_flattened();
            match measure {
                Measure::Kl => (softmax(row).iter().zip(softmax(moved)))
                    .map(|(p, q)| p * (p / q).ln())
                    .sum(),
                Measure::Cosine => {
                    1.0 - dot(&row, &moved) / (dot(&row, &row) * dot(&moved, &moved)).sqrt()
                }
                Measure::SquaredError => dot(&error, &error) / dot(all, all),
            }
        };
        ROWS.into_iter().zip(ERRORS).map(of_row).sum::<f32>() / 2.0
    }

    #[test]
    fn gradients_predict_each_loss() {
        const DRAWS: usize = 4000;
        let output = Tensor::from_f32([2, 3], ROWS.concat()).unwrap();
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for measure in [Measure::Kl, Measure::Cosine, Measure::SquaredError] {
            let draw = |_| {
                let gradient = measure.sample_gradient(&output, &mut random);
                0.5 * dot(&gradient, ERRORS.as_flattened()).powi(2) / ROWS.len() as f32
            };
            let predicted = (0..DRAWS).map(draw).sum::<f32>() / DRAWS as f32;
            let ratio = predicted / loss(measure);
            assert!((0.9..1.1).contains(&ratio), "{measure:?}: {ratio}");
        }
    }
}
