//! A decoder's weights.

use ptero_exir::Constant;

use super::Layer;
use crate::checkpoint::{Error, ModelConfig, Weights};

/// A decoder's weights, as `f32` constants that are read from the file at each load.
///
/// Every shape has been checked against the configuration. Query and key rows are in the order of
/// `transformers`, where RoPE pairs element `i` of a head with element `i + head_dim / 2`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The configuration, with `tied_embeddings` as the weights show it.
    pub config: ModelConfig,
    /// `[vocab_size, dim]`.
    pub embedding: Constant,
    /// The layers, first to last.
    pub layers: Vec<Layer>,
    /// `[dim]`.
    pub final_norm: Constant,
    /// `[vocab_size, dim]`. With tied embeddings, a clone of `embedding`.
    pub head: Constant,
    /// 32 hex digits for cache keys, from the configuration, the files' sizes and times, and a
    /// sample of each tensor. Not a checksum: a copy of the files may have another fingerprint.
    pub fingerprint: String,
}

impl Checkpoint {
    pub(crate) fn load(config: ModelConfig, weights: &Weights) -> Result<Self, Error> {
        let (body, table) = (weights.under("model"), [config.vocab_size, config.dim]);
        let embedding = body.weight("embed_tokens", &table)?;
        let head = weights.weight("lm_head", &table)?;
        let layer = |index| Layer::load(&config, &body.under(&format!("layers.{index}")));
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_, _>>()?,
            final_norm: body.weight("norm", &[config.dim])?,
            head: if config.tied_embeddings {
                embedding.clone()
            } else {
                head
            },
            embedding,
            config,
            fingerprint: String::new(),
        })
    }
}
