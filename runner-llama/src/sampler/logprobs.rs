//! How likely the model found a token.

use crate::Logits;

/// The natural logarithms of the model's own probabilities at one position, before any bias,
/// penalty, constraint or temperature.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was picked.
    pub id: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most tokens that an answer reports in [`Self::top`].
    pub const MAX_TOP: usize = 20;

    /// The log-probabilities of `id` and of the `top` likeliest tokens.
    pub fn of(logits: Logits<'_>, id: u32, top: usize) -> Self {
        let logits = logits.to_vec();
        let highest = super::scan::highest(&logits);
        let total: f64 = logits
            .iter()
            .map(|it| f64::from((it - highest).exp()))
            .sum();
        let logprob = |logit: f32| logit - highest - total.ln() as f32;
        let mut best: Vec<(u32, f32)> = Vec::new();
        for (id, &logit) in (0..).zip(&logits) {
            if best.len() < top || best.last().is_some_and(|last| logit > last.1) {
                best.insert(best.partition_point(|it| it.1 >= logit), (id, logit));
                best.truncate(top);
            }
        }
        Self {
            id,
            logprob: (logits.get(id as usize)).map_or(f32::NEG_INFINITY, |&it| logprob(it)),
            top: (best.into_iter().map(|(id, it)| (id, logprob(it)))).collect(),
        }
    }
}
