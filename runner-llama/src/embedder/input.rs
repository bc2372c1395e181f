//! From a text to an encoder's tokens.

use ptero_tokenizer::Tokenizer;

use super::EncoderConfig;
use crate::Error;

/// The tokens of one text, or of one pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct EncoderInput {
    /// The tokens, with the special ones that the model expects.
    pub ids: Vec<u32>,
    /// For each token, which text of a pair it is from. Those that are missing are 0.
    pub token_types: Vec<u32>,
    /// How many tokens at the start are left out of the pooling.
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

    /// `prompt` followed by `text`, and perhaps the `second` text of a pair, cut to the
    /// model's `max_tokens`.
    pub fn from_text(
        config: &EncoderConfig,
        tokenizer: &Tokenizer,
        prompt: &str,
        text: &str,
        second: Option<&str>,
    ) -> Result<Self, Error> {
        let cased = |text: &str| match config.lowercases {
            true => text.to_lowercase(),
            false => text.to_owned(),
        };
        let first = cased(&format!("{prompt}{text}"));
        let second = second.map(cased);
        let max_len = Some(config.max_tokens);
        let encoding = tokenizer.encode_input(&first, second.as_deref(), max_len)?;
        let mut unpooled = 0;
        if config.excludes_prompt && !prompt.is_empty() {
            let ids = tokenizer.encode_input(&cased(prompt), None, None)?.ids;
            let is_closed = ids.last().is_some_and(|&id| tokenizer.is_special(id));
            unpooled = ids.len() - usize::from(is_closed);
        }
        Ok(Self {
            ids: encoding.ids,
            token_types: encoding.type_ids,
            unpooled,
            truncated: encoding.truncated,
        })
    }
}
