//! How far two models' predictions are apart.

use serde::{Deserialize, Serialize};

/// The comparison of a quantized model with the float one, on some text.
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

/// Sums over positions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    positions: usize,
    kl: f64,
    agreed: usize,
    predictions: usize,
    surprise: [f64; 2],
}

impl Tally {
    /// Adds one position's logits, with the token that really came next.
    pub fn add(&mut self, reference: &[f32], candidate: &[f32], next: Option<u32>) {
        let [expected, actual] = [reference, candidate].map(Softmax::of);
        let shift = actual.log_total - expected.log_total;
        let terms = reference.iter().zip(candidate).map(|(&p, &q)| {
            let weight = relative_probability(p - expected.log_total);
            f64::from(weight * (p - q + shift))
        });
        let kl: f64 = terms.sum();
        // Broken logits must fail every limit, and NaN fails none.
        self.kl += if kl.is_finite() { kl.max(0.0) } else { BROKEN };
        self.positions += 1;
        self.agreed += usize::from(expected.top == actual.top);
        if let Some(next) = next {
            self.predictions += 1;
            self.surprise[0] += f64::from(expected.log_total - reference[next as usize]);
            self.surprise[1] += f64::from(actual.log_total - candidate[next as usize]);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.positions += other.positions;
        self.kl += other.kl;
        self.agreed += other.agreed;
        self.predictions += other.predictions;
        self.surprise = [0, 1].map(|model| self.surprise[model] + other.surprise[model]);
    }

    pub fn evaluation(&self) -> Evaluation {
        let positions = self.positions.max(1) as f64;
        let perplexity = |surprise: f64| {
            (surprise / self.predictions.max(1) as f64)
                .min(BROKEN)
                .exp()
        };
        Evaluation {
            kl: self.kl / positions,
            top1: self.agreed as f64 / positions,
            perplexity: perplexity(self.surprise[1]),
            float_perplexity: perplexity(self.surprise[0]),
            tokens: self.positions,
        }
    }
}

/// Nats that stand for infinity, which JSON cannot hold.
const BROKEN: f64 = 700.0;

struct Softmax {
    top: usize,
    log_total: f32,
}

impl Softmax {
    fn of(logits: &[f32]) -> Self {
        let top = argmax(logits);
        let terms = logits
            .iter()
            .map(|logit| relative_probability(logit - logits[top]));
        Self {
            top,
            log_total: logits[top] + terms.map(f64::from).sum::<f64>().ln() as f32,
        }
    }
}

/// `exp`, skipped where the result is too small to count.
pub(crate) fn relative_probability(log: f32) -> f32 {
    if log < -24.0 { 0.0 } else { log.exp() }
}

pub(crate) fn argmax(logits: &[f32]) -> usize {
    ptero_runner_llama::Logits::Float(logits).argmax() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_their_definitions() {
        let logits = |probabilities: [f32; 3], shift: f32| probabilities.map(|p| p.ln() + shift);
        let mut tally = Tally::default();
        tally.add(
            &logits([0.5, 0.25, 0.25], 3.0),
            &logits([0.25, 0.5, 0.25], -7.0),
            Some(0),
        );
        tally.add(
            &logits([0.1, 0.1, 0.8], 0.0),
            &logits([0.1, 0.1, 0.8], 1.0),
            None,
        );
        let found = tally.evaluation();
        assert!((found.kl - 0.25 * 2_f64.ln() / 2.0).abs() < 1e-5);
        assert!(
            (found.float_perplexity - 2.0).abs() < 1e-4 && (found.perplexity - 4.0).abs() < 1e-4
        );
        assert_eq!((found.top1, found.tokens), (0.5, 2));
    }

    #[test]
    fn logits_that_are_no_numbers_count_as_far_off() {
        for broken in [f32::NAN, f32::INFINITY] {
            let mut tally = Tally::default();
            tally.add(&[1.0, 2.0], &[broken, 0.0], Some(1));
            let found = tally.evaluation();
            assert!(found.kl > 100.0 && found.perplexity.is_finite());
        }
    }
}
