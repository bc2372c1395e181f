//! What a file says about its text encoder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The manifest's description of a model that embeds texts, or scores pairs of them.
///
/// The methods of the network [`Self::NETWORK`] take different numbers of tokens, as
/// [`EncoderBatch`](crate::EncoderBatch) lays them out, and give a row for each. The runner pools
/// a text's rows and applies [`steps`](Self::steps), in floats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// What the result is for.
    pub task: EncoderTask,
    /// The most tokens of one text or pair, with the prompt and the special ones.
    pub max_tokens: usize,
    /// The length of a row of [`Role::Hidden`](crate::Role::Hidden).
    pub hidden_size: usize,
    /// Whether a token sees only itself and those before it.
    #[serde(default)]
    pub causal: bool,
    /// How a text's rows become one. The results of several ways are joined, in this order.
    pub pooling: Vec<Pooling>,
    /// What is done to the pooled row, in order.
    #[serde(default)]
    pub steps: Vec<EncoderStep>,
    /// How many numbers of the result are kept, unless the caller asks otherwise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_dimensions: Option<usize>,
    /// The texts that go before a caller's, by name, such as `query`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt for a caller who names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_prompt_name: Option<String>,
    /// Whether the prompt's tokens are left out of the pooling.
    #[serde(default)]
    pub excludes_prompt: bool,
    /// Whether a text is put in lower case before the tokenizer sees it.
    #[serde(default)]
    pub lowercases: bool,
}

/// What an encoder's result is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EncoderTask {
    /// A vector for one text.
    Embed,
    /// One score for a query and a document.
    Rerank,
}

/// A way to make one row of a text's rows, as in `sentence-transformers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// The first token's.
    Cls,
    /// The greatest value in each column.
    Max,
    /// The mean.
    Mean,
    /// The sum, over the square root of the count.
    MeanSqrtLen,
    /// The mean, with each row weighted by its position counted from 1.
    WeightedMean,
    /// The last token's.
    LastToken,
}

/// A step after the pooling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum EncoderStep {
    /// A linear layer. The named data under [`EncoderConfig::weights_key`] holds a row of weights
    /// for each output and then any bias, as little-endian `f32`.
    Dense {
        /// The length of its input.
        inputs: usize,
        /// The length of its output.
        outputs: usize,
        /// Whether it has a bias.
        bias: bool,
        /// What follows it.
        activation: DenseActivation,
    },
    /// Scales the row to length 1.
    Normalize,
}

/// The function after a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenseActivation {
    /// None.
    Identity,
    /// The hyperbolic tangent.
    Tanh,
    /// The greater of the value and 0.
    Relu,
    /// The exact GELU.
    Gelu,
    /// The logistic function.
    Sigmoid,
}

impl EncoderConfig {
    /// The name of the network.
    pub const NETWORK: &str = "encoder";

    /// An encoder that attends in both directions, with no steps and no prompts.
    pub fn new(
        task: EncoderTask,
        max_tokens: usize,
        hidden_size: usize,
        pooling: Vec<Pooling>,
    ) -> Self {
        Self {
            task,
            max_tokens,
            hidden_size,
            causal: false,
            pooling,
            steps: Vec::new(),
            default_dimensions: None,
            prompts: BTreeMap::new(),
            default_prompt_name: None,
            excludes_prompt: false,
            lowercases: false,
        }
    }

    /// The key of the named data with the weights of `steps[index]`.
    pub fn weights_key(index: usize) -> String {
        format!("ptero.encoder.step.{index}")
    }

    /// The length of the result after the last step.
    pub fn full_dimensions(&self) -> usize {
        let last_dense = self.steps.iter().rev().find_map(|step| match step {
            EncoderStep::Dense { outputs, .. } => Some(*outputs),
            EncoderStep::Normalize => None,
        });
        last_dense.unwrap_or(self.hidden_size.saturating_mul(self.pooling.len()))
    }

    /// The length of an embedding, unless the caller asks for another.
    pub fn dimensions(&self) -> usize {
        let full = self.full_dimensions();
        self.default_dimensions.map_or(full, |it| it.min(full))
    }

    /// Whether an embedding has length 1.
    pub fn normalizes(&self) -> bool {
        self.steps.last() == Some(&EncoderStep::Normalize)
    }
}
