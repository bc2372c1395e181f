//! A decoder's weights.

use ptero_exir::Constant;

use super::Layer;
use super::layer::load_gain;
use crate::checkpoint::{Error, ModelConfig, ModelSource, Weights, scaled};
use crate::hub::Progress;

/// A decoder's weights, as `f32` constants that are read from the file at each load.
///
/// Every shape has been checked against the configuration. Query and key rows are in the order of
/// `transformers`, where RoPE pairs element `i` of a head with element `i + head_dim / 2`.
/// Adapters are merged, and a family's constant factors on the embedding, the gains, the branches
/// and the logits are folded in.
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
    /// `[vocab_size, dim]`. With tied embeddings, a clone of `embedding` before any factor.
    pub head: Constant,
    /// 32 hex digits for cache keys, from the configuration, the files' sizes and times, and a
    /// sample of each tensor. Not a checksum: a copy of the files may have another fingerprint.
    pub fingerprint: String,
}

impl Checkpoint {
    /// Fetches the weights if need be, and checks their names and shapes.
    pub fn open(source: &ModelSource, progress: Progress) -> Result<Self, Error> {
        let store = source.open(progress)?;
        let fetch = |name: &str, shape: &[usize]| store.get(name, shape);
        let mut checkpoint = Self::load(store.config().clone(), &Weights::new(&fetch))?;
        store.refuse_unused()?;
        checkpoint.fingerprint = store.fingerprint()?;
        Ok(checkpoint)
    }

    pub(crate) fn load(config: ModelConfig, weights: &Weights) -> Result<Self, Error> {
        let (body, table) = (weights.under("model"), [config.vocab_size, config.dim]);
        let embedding = body.weight("embed_tokens", &table)?;
        let head = match config.tied_embeddings {
            true => embedding.clone(),
            false => weights.weight("lm_head", &table)?,
        };
        let layers = config.layers.iter().enumerate().map(|(index, &own)| {
            Layer::load(&config, own, &body.under(&format!("layers.{index}")))
        });
        let final_norm = load_gain(&config, &body, "norm", config.dim)?;
        let fold = |constant, factor: Option<f32>| match factor {
            Some(factor) => scaled(&constant, factor),
            None => constant,
        };
        Ok(Self {
            embedding: fold(embedding, config.embedding_scale),
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: fold(final_norm, config.logit_scale),
            head,
            config,
            fingerprint: String::new(),
        })
    }
}
