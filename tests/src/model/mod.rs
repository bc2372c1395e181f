//! Tiny models of each family, written as their makers write the real ones.

mod circuit;
mod encoder;
mod formats;
mod gemma4;
mod layouts;
mod recurrent;
mod tokenizers;
mod variants;
mod vision;

use std::collections::BTreeMap;

pub use encoder::TinyEncoder;
pub use formats::{Dtype, write_safetensors, write_torch};
pub use gemma4::Gemma4;
pub use variants::Variant;
pub use vision::TinyVision;

pub use recurrent::Hybrid;

/// A line of models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// A head of its own, a key for every query, SentencePiece and no chat template.
    Llama2,
    /// Grouped queries, a tied head, scaled RoPE and tiktoken.
    Llama32,
    /// Norms on queries and keys, and heads wider than `dim / heads`.
    Qwen3,
    /// Biases on queries, keys and values.
    Qwen25,
    /// A width that is no power of two, and a single key head.
    SmolLm2,
}

impl Family {
    /// Every family.
    pub const ALL: [Self; 5] = [
        Self::Llama2,
        Self::Llama32,
        Self::Qwen3,
        Self::Qwen25,
        Self::SmolLm2,
    ];
}

/// A tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values, row by row.
    pub values: Vec<f32>,
}

/// Tensors by name.
pub type Weights = BTreeMap<String, Weight>;

/// A decoder of about 100,000 weights, with a tokenizer of a few hundred tokens.
///
/// Its weights are wired to follow [a known rule](Self::continuation) by a margin that survives
/// four bits. The rule needs the attention of every layer, so a wrong cache, mask, position or
/// shard changes the answer. It never produces a stop token.
#[derive(Clone, Debug)]
pub struct TinyModel {
    family: Family,
    layers: usize,
    seed: u64,
    is_random: bool,
    dim: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    hidden_dim: usize,
    rope_theta: f32,
}

impl TinyModel {
    /// A model of two layers.
    pub fn new(family: Family) -> Self {
        let (dim, heads, kv_heads, head_dim, hidden_dim, rope_theta) = match family {
            Family::Llama2 => (64, 2, 2, 32, 192, 1e4),
            Family::Llama32 => (64, 4, 2, 16, 256, 5e5),
            Family::Qwen3 => (64, 4, 2, 32, 128, 1e6),
            Family::Qwen25 => (64, 4, 2, 16, 128, 1e6),
            Family::SmolLm2 => (96, 3, 1, 32, 128, 1e5),
        };
        Self {
            family,
            layers: 2,
            seed: 0,
            is_random: false,
            dim,
            heads,
            kv_heads,
            head_dim,
            hidden_dim,
            rope_theta,
        }
    }

    /// Sets the number of layers, from 1 to 12.
    pub fn layers(self, layers: usize) -> Self {
        assert!((1..=circuit::MAX_LAYERS).contains(&layers));
        Self { layers, ..self }
    }

    /// Sets the seed of the noise on the weights, which does not change the rule.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets RoPE's base. With a family's own, distances of many hundred tokens look like short ones
    /// to a small head, and the rule has no margin there.
    pub fn rope_theta(self, rope_theta: f32) -> Self {
        Self { rope_theta, ..self }
    }

    /// Makes the weights all noise. Every one of them then shows in the logits, no rule holds, and
    /// four bits do real harm.
    pub fn random(self) -> Self {
        Self {
            is_random: true,
            ..self
        }
    }

    /// The number of logits.
    pub fn vocab_size(&self) -> usize {
        let tokens = tokenizers::tokens(self.family).len();
        match self.family {
            // Qwen pads its table.
            Family::Qwen3 | Family::Qwen25 => tokens.next_multiple_of(32),
            _ => tokens,
        }
    }

    /// The id of the token with this text, such as `"<|eot_id|>"`.
    pub fn token_id(&self, text: &str) -> u32 {
        let tokens = tokenizers::tokens(self.family);
        let id = tokens.iter().position(|it| it.bytes() == text.as_bytes());
        id.unwrap_or_else(|| panic!("no token {text:?}")) as u32
    }

    /// The text of `ids`.
    pub fn text(&self, ids: &[u32]) -> String {
        let tokens = tokenizers::tokens(self.family);
        let bytes = ids.iter().flat_map(|&id| tokens[id as usize].bytes());
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into()
    }

    /// The `count` tokens that greedy decoding gives after `prompt`. Each depends on the token
    /// before it and on one that lies two positions further back for each layer.
    pub fn continuation(&self, prompt: &[u32], count: usize) -> Vec<u32> {
        assert!(!self.is_random, "random weights follow no rule");
        let mut tokens = prompt.to_vec();
        for _ in 0..count {
            tokens.push(circuit::next_token(self, &tokens));
        }
        tokens.split_off(prompt.len())
    }

    /// The weights under the names of `transformers`, already rounded to the type of the files.
    pub fn weights(&self) -> Weights {
        let mut weights = circuit::weights(self);
        for value in weights.values_mut().flat_map(|it| &mut it.values) {
            *value = self.dtype().round(*value);
        }
        weights
    }

    fn dtype(&self) -> Dtype {
        match self.family {
            Family::Llama2 => Dtype::F16,
            Family::SmolLm2 => Dtype::F32,
            _ => Dtype::Bf16,
        }
    }

    fn is_tied(&self) -> bool {
        self.family != Family::Llama2
    }
}
