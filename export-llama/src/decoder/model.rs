//! A decoder's weights.

use std::collections::HashSet;

use ptero_checkpoint::{Error, ModelConfig, ModelSource, Weights, scaled};
use ptero_exir::Constant;
use ptero_hub::Progress;
use ptero_quantizer::{Override, Width};

use super::layer::Layer;
use super::steps::load_norm;

/// A decoder's weights, as `f32` constants that are read from the file at each load.
///
/// Every shape has been checked against the configuration. Adapters are merged, and a family's
/// constant factors on the embedding, the norms, the branches and the logits are folded in.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The configuration, with `tied_embeddings` as the weights show it.
    pub config: ModelConfig,
    /// `[vocab_size, dim]`.
    pub(super) embedding: Constant,
    pub(super) layers: Vec<Layer>,
    pub(super) final_norm: Constant,
    /// `[vocab_size, dim]`. With tied embeddings, a clone of `embedding` before any factor.
    pub(crate) head: Constant,
    pub(super) image_encoder: Option<ptero_vision::Siglip>,
}

impl Checkpoint {
    /// Fetches the weights if need be, and checks their names and shapes.
    pub fn open(source: &ModelSource, progress: Progress) -> Result<Self, Error> {
        let store = source.open(progress)?;
        let fetch = |name: &str, shape: &[usize]| store.get(name, shape);
        let checkpoint = Self::load(store.config().clone(), &Weights::new(&fetch))?;
        store.refuse_unused()?;
        Ok(checkpoint)
    }

    pub(super) fn load(config: ModelConfig, weights: &Weights) -> Result<Self, Error> {
        let body = weights.under("model");
        let table = [config.vocab_size, config.dim];
        let embedding = body.weight("embed_tokens", &table)?;
        let head = match config.tied_embeddings {
            true => embedding.clone(),
            false => weights.weight("lm_head", &table)?,
        };
        let layers = (0..config.layers.len()).map(|index| Layer::load(&config, index, &body));
        let final_norm = load_norm(&config, &body, "norm", config.dim)?;
        let fold = |constant, factor: Option<f32>| match factor {
            Some(factor) => scaled(&constant, factor),
            None => constant,
        };
        let embedding = fold(embedding, config.embedding_scale);
        Ok(Self {
            image_encoder: super::pictures::load_encoder(&config, weights, &embedding)?,
            embedding,
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: fold(final_norm, config.logit_scale),
            head,
            config,
        })
    }

    /// The first layer with each kind of mixer and size of head. `small` gives a stand-in for each
    /// table of tokens, from its width.
    pub(crate) fn excerpt(&self, small: impl Fn(usize) -> Constant) -> Self {
        let mut excerpt = self.clone();
        let mut seen = HashSet::new();
        let layers = self
            .layers
            .iter()
            .cloned()
            .zip(self.config.layers.iter().copied());
        let firsts = layers.filter(|(layer, own)| seen.insert((layer.mixer.name(), own.head_dim)));
        (excerpt.layers, excerpt.config.layers) = firsts.unzip();
        let inputs = excerpt.layers.iter_mut();
        for input in inputs.filter_map(|layer| layer.per_layer_input.as_mut()) {
            input.table = small(input.table.ty().shape[1]);
        }
        let table = small(self.config.dim);
        excerpt.config.vocab_size = table.ty().shape[0];
        excerpt.embedding = table.clone();
        excerpt.head = table;
        excerpt
    }

    /// What the mixers need, whatever the recipe gives to other nodes.
    pub(crate) fn overrides(&self) -> Vec<Override> {
        let mut seen = HashSet::new();
        let mut overrides = Vec::new();
        let mixers = self.layers.iter().map(|layer| &layer.mixer);
        for mixer in mixers.filter(|mixer| seen.insert(mixer.name())) {
            let wide = (mixer.wide_nodes().iter()).map(|node| Override::width(node, Width::U16));
            for mut exception in wide.chain(mixer.overrides()) {
                exception.pattern = format!("layers.*.{}.{}", mixer.name(), exception.pattern);
                overrides.push(exception);
            }
        }
        overrides
    }
}
