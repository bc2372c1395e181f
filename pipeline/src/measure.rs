//! How far two networks' results are apart.

use ptero_cpu::float::{exp_of_negative, range};
use ptero_exir::linalg::vectorized;
use ptero_runner_llama::cosine;
use serde::{Deserialize, Serialize};

pub(crate) const DEFAULT_MAX_KL: f64 = 0.25;
/// Nats that stand for infinity, which JSON cannot hold.
const BROKEN_KL: f64 = 700.0;

/// How a row of results is compared with the float network's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// The rows are logits. The Kullback-Leibler divergence says in nats how far the probabilities
    /// that they give are from the float ones, and is 0 if they are the same.
    #[default]
    Kl,
    /// The rows are vectors. The cosine of their angle is 1 if they point the same way.
    Cosine,
}

impl Measure {
    /// Turns the figure that a user sees into a distance, for which 0 is best, and back.
    pub(crate) fn convert(self, value: f64) -> f64 {
        match self {
            Self::Kl => value,
            Self::Cosine => 1.0 - value,
        }
    }
}

/// The worst figure that an option allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub option: &'static str,
    pub measure: Measure,
    pub figure: f64,
}

impl Limit {
    pub fn new(option: &'static str, measure: Measure, figure: f64) -> Self {
        Self {
            option,
            measure,
            figure,
        }
    }

    pub fn is_exceeded_by(self, distance: f64) -> bool {
        distance > self.measure.convert(self.figure)
    }
}

/// The comparison of a quantized model's logits with the float ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean of KL(float ‖ quantized) over all positions, in nats.
    pub kl: f64,
    /// The share of positions at which both pick the same token.
    pub top1: f64,
    /// The quantized model's perplexity, over the positions that have a next token.
    pub perplexity: f64,
    /// The float model's.
    pub float_perplexity: f64,
    /// The number of positions.
    pub tokens: usize,
}

/// Sums of a [`Measure`] over rows.
#[derive(Clone, Debug)]
pub struct Tally {
    measure: Measure,
    rows: usize,
    distance: f64,
    worst: f64,
    /// The rows whose largest element is the same in both.
    agreed: usize,
    labels: usize,
    /// The negative log-likelihood of the labels, for the reference and for the candidate.
    surprise: [f64; 2],
}

impl Tally {
    /// No rows yet.
    pub fn new(measure: Measure) -> Self {
        Self {
            measure,
            rows: 0,
            distance: 0.0,
            worst: 0.0,
            agreed: 0,
            labels: 0,
            surprise: [0.0; 2],
        }
    }

    /// Adds one row of each network. For logits, `label` is the class that is right.
    pub fn add(&mut self, reference: &[f32], candidate: &[f32], label: Option<u32>) {
        let distance = match self.measure {
            Measure::Kl => self.add_logits(reference, candidate, label),
            Measure::Cosine => 1.0 - cosine(reference, candidate),
        };
        self.rows += 1;
        self.distance += distance;
        self.worst = self.worst.max(distance);
    }

    fn add_logits(&mut self, reference: &[f32], candidate: &[f32], label: Option<u32>) -> f64 {
        let expected = Softmax::of(reference);
        let actual = Softmax::of(candidate);
        self.agreed += usize::from(expected.top == actual.top);
        if let Some(label) = label {
            self.labels += 1;
            self.surprise[0] += f64::from(expected.log_total - reference[label as usize]);
            self.surprise[1] += f64::from(actual.log_total - candidate[label as usize]);
        }
        let shift = actual.log_total - expected.log_total;
        let kl = sum_of_terms(
            reference,
            candidate,
            #[inline(always)]
            |p, q| relative_probability(p - expected.log_total) * (p - q + shift),
        );
        // Broken logits must fail every limit, and NaN fails none.
        if kl.is_finite() {
            kl.max(0.0)
        } else {
            BROKEN_KL
        }
    }

    /// Adds the rows of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.distance += other.distance;
        self.worst = self.worst.max(other.worst);
        self.agreed += other.agreed;
        self.labels += other.labels;
        self.surprise = [0, 1].map(|side| self.surprise[side] + other.surprise[side]);
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// The mean KL, or one less the mean cosine.
    pub(crate) fn distance(&self) -> f64 {
        self.distance / self.rows.max(1) as f64
    }

    /// The mean KL or cosine.
    pub fn mean(&self) -> f64 {
        self.measure.convert(self.distance())
    }

    /// The KL or cosine of the worst row.
    pub(crate) fn worst(&self) -> f64 {
        self.measure.convert(self.worst)
    }

    /// The figures of a tally of [`Measure::Kl`].
    pub fn evaluation(&self) -> Evaluation {
        let perplexity = |sum: f64| (sum / self.labels.max(1) as f64).min(BROKEN_KL).exp();
        Evaluation {
            kl: self.distance(),
            top1: self.agreed as f64 / self.rows.max(1) as f64,
            perplexity: perplexity(self.surprise[1]),
            float_perplexity: perplexity(self.surprise[0]),
            tokens: self.rows,
        }
    }
}

struct Softmax {
    top: usize,
    log_total: f32,
}

impl Softmax {
    fn of(logits: &[f32]) -> Self {
        let (_, peak) = vectorized(
            #[inline(always)]
            || range(f32::NEG_INFINITY, logits),
        );
        let total = sum_of_terms(
            logits,
            logits,
            #[inline(always)]
            |it, _| relative_probability(it - peak),
        );
        Self {
            top: logits.iter().position(|&it| it == peak).unwrap_or(0),
            log_total: peak + total.ln() as f32,
        }
    }
}

/// The sum of `term` over pairs of elements, in lanes so that it vectorizes.
#[inline(always)]
fn sum_of_terms(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    const LANES: usize = 16;
    let count = a.len().min(b.len());
    let ((a, a_rest), (b, b_rest)) = (
        a[..count].as_chunks::<LANES>(),
        b[..count].as_chunks::<LANES>(),
    );
    vectorized(
        #[inline(always)]
        || {
            let mut sums = [0.0; LANES];
            for (a, b) in a.iter().zip(b) {
                for lane in 0..LANES {
                    sums[lane] += f64::from(term(a[lane], b[lane]));
                }
            }
            let rest = a_rest
                .iter()
                .zip(b_rest)
                .map(|(&a, &b)| f64::from(term(a, b)));
            sums.into_iter().chain(rest).sum()
        },
    )
}

/// `exp` of a number that is not positive, or zero where that is too small to count.
#[inline(always)]
pub fn relative_probability(log: f32) -> f32 {
    const LEAST: f32 = -24.0;
    // A tiny result on the way would be slow to compute.
    let power = exp_of_negative(if log < LEAST { LEAST } else { log });
    if log < LEAST { 0.0 } else { power }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_figures_of_logits_follow_their_definitions() {
        let logits = |probabilities: [f32; 3], shift: f32| probabilities.map(|p| p.ln() + shift);
        let mut tally = Tally::new(Measure::Kl);
        let reference = logits([0.5, 0.25, 0.25], 3.0);
        tally.add(&reference, &logits([0.25, 0.5, 0.25], -7.0), Some(0));
        let reference = logits([0.1, 0.1, 0.8], 0.0);
        tally.add(&reference, &logits([0.1, 0.1, 0.8], 1.0), None);
        let found = tally.evaluation();
        assert!((found.kl - 0.25 * 2_f64.ln() / 2.0).abs() < 1e-5);
        assert!((found.float_perplexity - 2.0).abs() < 1e-4);
        assert!((found.perplexity - 4.0).abs() < 1e-4);
        assert_eq!((found.top1, found.tokens), (0.5, 2));
    }

    #[test]
    fn rows_of_any_length_give_the_kl_of_double_precision() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for len in [1, 15, 16, 17, 1000, 49_159] {
            let reference = Vec::from_iter((0..len).map(|_| random.random_range(-30.0..10.0)));
            let moved = reference
                .iter()
                .map(|it| it + random.random_range(-0.3..0.3));
            let candidate: Vec<f32> = moved.collect();
            let [p, q] = [&reference, &candidate].map(|logits| {
                let total: f64 = logits.iter().map(|&it| f64::from(it).exp()).sum();
                Vec::from_iter(logits.iter().map(|&it| f64::from(it).exp() / total))
            });
            let expected: f64 = p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum();
            let mut tally = Tally::new(Measure::Kl);
            tally.add(&reference, &candidate, None);
            assert!((tally.mean() - expected).abs() < 3e-6, "{len}: {expected}");
        }
    }

    #[test]
    fn the_cosine_ignores_length_and_keeps_the_worst_row() {
        let mut tally = Tally::new(Measure::Cosine);
        tally.add(&[3.0, 4.0], &[6.0, 8.0], None);
        tally.add(&[0.0, 0.0], &[0.0, 0.0], None);
        tally.add(&[1.0, 0.0], &[3.0, 4.0], None);
        assert!((tally.mean() - 2.6 / 3.0).abs() < 1e-9);
        assert!((tally.worst() - 0.6).abs() < 1e-9);
    }

    #[test]
    fn results_that_are_no_numbers_count_as_far_off() {
        for broken in [f32::NAN, f32::INFINITY] {
            for measure in [Measure::Kl, Measure::Cosine] {
                let mut tally = Tally::new(measure);
                tally.add(&[1.0, 2.0], &[broken, 0.0], Some(1));
                assert!(tally.distance() >= 2.0 && tally.evaluation().perplexity.is_finite());
            }
        }
    }
}
