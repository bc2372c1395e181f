//! From a text to the values of each input of an encoder. The exporter calibrates on the same.

use ptero_tokenizer::Tokenizer;

use super::{EncoderConfig, Pooling};
use crate::{Error, Role};

/// The tokens of one call of an encoder, without padding.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct EncoderInput {
    /// The tokens, with the special ones that the model expects.
    pub ids: Vec<u32>,
    /// For each token, which text of a pair it is from. Those that are missing are 0.
    pub segments: Vec<u32>,
    /// How many tokens at the start are left out of a mean.
    pub unpooled: usize,
    /// How many tokens were cut off.
    pub truncated: usize,
}

impl EncoderInput {
    /// Token ids, used as they are.
    pub fn from_ids(ids: Vec<u32>) -> Self {
        Self {
            ids,
            ..Self::default()
        }
    }

    /// `prompt` followed by `text`, and perhaps the `second` text of a pair, cut to `max_len` tokens.
    pub fn from_text(
        config: &EncoderConfig,
        tokenizer: &Tokenizer,
        prompt: &str,
        text: &str,
        second: Option<&str>,
        max_len: usize,
    ) -> Result<Self, Error> {
        let cased = |text: &str| match config.lowercases {
            true => text.to_lowercase(),
            false => text.to_owned(),
        };
        let first = cased(&format!("{prompt}{text}"));
        let second = second.map(cased);
        let encoding = tokenizer.encode_input(&first, second.as_deref(), Some(max_len))?;
        let mut unpooled = 0;
        if config.excludes_prompt && !prompt.is_empty() {
            let ids = tokenizer.encode_input(&cased(prompt), None, None)?.ids;
            let is_closed = ids.last().is_some_and(|&id| tokenizer.is_special(id));
            unpooled = ids.len() - usize::from(is_closed);
        }
        Ok(Self {
            ids: encoding.ids,
            segments: encoding.type_ids,
            unpooled,
            truncated: encoding.truncated,
        })
    }

    /// The real numbers for the input with this `role`, in a method of `len` tokens, or `None` if
    /// no encoder takes it. Padding follows the tokens.
    ///
    /// A mask has a row for each token, with 0 where it may attend and `hidden` elsewhere. Under a
    /// `window`, a token sees those that are less than `window` positions away.
    pub fn values(
        &self,
        config: &EncoderConfig,
        role: Role,
        len: usize,
        hidden: f32,
    ) -> Option<Vec<f32>> {
        let count = self.ids.len().min(len);
        // A vocabulary has at most 2^21 tokens, so each id is exact as a float.
        let mut values: Vec<f32> = match role {
            Role::Tokens => self.ids.iter().map(|&id| id as f32).collect(),
            Role::Segments => self.segments.iter().map(|&id| id as f32).collect(),
            Role::Positions => (0..len).map(|position| position as f32).collect(),
            Role::Valid => vec![1.0; count],
            Role::Pooling => self.pooling_weights(config.pooling, count),
            Role::Mask { window } => return Some(mask(config.causal, window, count, len, hidden)),
            _ => return None,
        };
        values.resize(len, 0.0);
        Some(values)
    }

    fn pooling_weights(&self, pooling: Pooling, count: usize) -> Vec<f32> {
        let first_pooled = self.unpooled.min(count.saturating_sub(1));
        let weight = |position: usize| match pooling {
            Pooling::First => f32::from(position == 0),
            Pooling::Last => f32::from(position + 1 == count),
            Pooling::Mean | Pooling::WeightedMean if position < first_pooled => 0.0,
            Pooling::Mean => 1.0,
            Pooling::WeightedMean => (position + 1) as f32,
        };
        let sum: f32 = (0..count).map(weight).sum();
        (0..count).map(|position| weight(position) / sum).collect()
    }
}

/// Rows of padding repeat the last token's, so that no row is wholly hidden.
fn mask(causal: bool, window: Option<usize>, count: usize, len: usize, hidden: f32) -> Vec<f32> {
    let window = window.unwrap_or(len).clamp(1, len.max(1));
    let mut mask = vec![hidden; len * len];
    for (index, row) in mask.chunks_exact_mut(len.max(1)).enumerate() {
        let own = index.min(count.saturating_sub(1));
        let start = (own + 1).saturating_sub(window);
        let end = if causal { own + 1 } else { own + window };
        row[start..end.min(count)].fill(0.0);
    }
    mask
}
