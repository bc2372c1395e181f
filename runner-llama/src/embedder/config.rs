//! What a file says about its text encoder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The manifest's description of a model that embeds texts, or scores pairs of them.
///
/// The methods of the network [`Self::NETWORK`] take different numbers of tokens. Each has the
/// inputs that [`EncoderInput::values`](crate::EncoderInput::values) fills, and one output of
/// [`dimensions`](Self::dimensions) numbers, to which the runner applies [`task`](Self::task).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// What the output is for.
    pub task: EncoderTask,
    /// The length of an embedding, or 1 for a score.
    pub dimensions: usize,
    /// Which tokens make up the result.
    pub pooling: Pooling,
    /// Whether a token sees only itself and those before it.
    #[serde(default)]
    pub causal: bool,
    /// The texts that go before a caller's, by name, such as `query`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt for a caller who names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_prompt_name: Option<String>,
    /// Whether the prompt's tokens are left out of a mean.
    #[serde(default)]
    pub excludes_prompt: bool,
    /// Whether a text is put in lower case before the tokenizer sees it.
    #[serde(default)]
    pub lowercases: bool,
}

/// What an encoder's output is for, and what the runner does to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EncoderTask {
    /// A vector for one text.
    Embed {
        /// Whether it is scaled to length 1.
        normalize: bool,
    },
    /// A score for a query and a document.
    Rerank {
        /// Whether it passes through the logistic function.
        sigmoid: bool,
    },
}

/// The tokens that [`Role::Pooling`](crate::Role::Pooling) gives weight to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// The first, such as BERT's `[CLS]`.
    First,
    /// All alike.
    Mean,
    /// Each in proportion to its position, counted from 1.
    WeightedMean,
    /// The last.
    Last,
}

impl EncoderConfig {
    /// The name of the network.
    pub const NETWORK: &str = "encoder";

    /// An encoder that attends in both directions, and has no prompts.
    pub fn new(task: EncoderTask, dimensions: usize, pooling: Pooling) -> Self {
        Self {
            task,
            dimensions,
            pooling,
            causal: false,
            prompts: BTreeMap::new(),
            default_prompt_name: None,
            excludes_prompt: false,
            lowercases: false,
        }
    }
}
