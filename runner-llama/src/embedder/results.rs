//! What an embedder gives. As JSON, these are what `--json` prints.

use serde::{Deserialize, Serialize};

use super::EncoderInput;

/// An embedding for each text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Embeddings {
    /// In the order of the texts.
    pub embeddings: Vec<Vec<f32>>,
    /// What the model read of them.
    #[serde(flatten)]
    pub reading: Reading,
}

/// Documents in the order of their scores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ranking {
    /// The best first. Equal scores keep the order of the documents.
    pub results: Vec<Ranked>,
    /// What the model read of them.
    #[serde(flatten)]
    pub reading: Reading,
}

/// A document's place in a [`Ranking`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ranked {
    /// Which of the documents it is, counted from 0.
    pub index: usize,
    /// Higher is better. The scale is the model's own.
    pub score: f32,
}

/// What a model read of some texts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reading {
    /// The tokens of all texts, with prompts and special tokens.
    pub prompt_tokens: usize,
    /// For each text, in the order given, how many of its tokens were cut off.
    pub truncated: Vec<usize>,
    /// What the caller should know, such as that texts were cut.
    pub notes: Vec<String>,
}

impl Reading {
    pub(super) fn of(inputs: &[EncoderInput], max_tokens: usize) -> Self {
        let truncated = Vec::from_iter(inputs.iter().map(|input| input.truncated));
        let cut = truncated.iter().filter(|&&tokens| tokens > 0).count();
        let lost: usize = truncated.iter().sum();
        let count = inputs.len();
        let note = (cut > 0).then(|| {
            format!("{cut} of {count} texts were cut to {max_tokens} tokens, and lost {lost}")
        });
        Self {
            prompt_tokens: inputs.iter().map(|input| input.ids.len()).sum(),
            truncated,
            notes: Vec::from_iter(note),
        }
    }
}
