//! Bans and biases that depend on the tokens before.

use serde::{Deserialize, Serialize};

/// Changes to the logits that a model's makers ask for, under the names that `transformers` has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TokenRules {
    /// Tokens that are never picked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suppress_tokens: Vec<u32>,
    /// Tokens that never begin an answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub begin_suppress_tokens: Vec<u32>,
    /// Sequences whose last token is never picked after the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bad_words_ids: Vec<Vec<u32>>,
    /// Sequences whose last token gets this added to its logit after the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
}

impl TokenRules {
    /// The biases for the token that follows `prompt` and `answer`.
    pub(crate) fn biases<'a>(
        &'a self,
        prompt: &'a [u32],
        answer: &'a [u32],
        stop_ids: &'a [u32],
    ) -> impl Iterator<Item = (u32, f32)> + 'a {
        let next_in = move |sequence: &[u32]| {
            let (&last, before) = sequence.split_last()?;
            let history = prompt.iter().chain(answer).rev().take(before.len());
            history.eq(before.iter().rev()).then_some(last)
        };
        // As in `transformers`, a stop token alone is no bad word.
        let is_stop = move |word: &[u32]| matches!(word, [id] if stop_ids.contains(id));
        let bad_words = self.bad_words_ids.iter().filter(move |it| !is_stop(it));
        let first = self.begin_suppress_tokens.iter();
        let banned = (self.suppress_tokens.iter())
            .chain(first.filter(move |_| answer.is_empty()))
            .copied()
            .chain(bad_words.filter_map(move |word| next_in(word)));
        let biased = self.sequence_bias.iter();
        let biased = biased.filter_map(move |(ids, bias)| Some((next_in(ids)?, *bias)));
        biased.chain(banned.map(|id| (id, f32::NEG_INFINITY)))
    }
}
