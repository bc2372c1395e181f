//! A decoder as the body of an embedding model.

use ptero_checkpoint::{ModelConfig, Weights};
use ptero_encoder::Body;
use ptero_exir::{Constant, Element, Tensor, TensorType};
use ptero_pipeline::{Error, Network, Role, Sizes};
use ptero_quantizer::decoder::FirstToken;
use ptero_quantizer::{Override, Width};
use ptero_runner_llama::EncoderConfig;

use super::{Checkpoint, Positions, Shape, build};

/// A decoder with no cache, which gives the rows of its last norm. Its masks decide whether a
/// token sees later ones.
pub(crate) struct Headless {
    checkpoint: Checkpoint,
    positions: Positions,
    is_causal: bool,
}

impl Headless {
    pub fn load(
        config: &ModelConfig,
        encoder: &EncoderConfig,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let mut config = config.clone();
        config.logit_cap = None;
        let dim = config.dim;
        let mut checkpoint = Checkpoint::load(config, weights)?;
        // The residual stream can be rotated only if a projection follows its last norm.
        checkpoint.head = Constant::lazy(TensorType::new(Element::F32, [dim, dim]), move || {
            let identity = (0..dim * dim).map(|at| f32::from(at / dim == at % dim));
            Tensor::from_f32([dim, dim], identity.collect())
        });
        Ok(Self {
            checkpoint,
            positions: Positions::of_text(encoder.max_tokens),
            is_causal: encoder.causal,
        })
    }
}

impl Body for Headless {
    fn network(&self, tokens: usize) -> Result<Network, Error> {
        let decoder = build(&self.checkpoint, self.positions, Shape::whole(tokens))?;
        decoder
            .network
            .without_caches(EncoderConfig::NETWORK, Role::Hidden)
    }

    fn sizes(&self, tokens: usize) -> Sizes {
        Shape::whole(tokens).sizes()
    }

    fn overrides(&self, cache: Width) -> Vec<Override> {
        let cached = ["layers.*.attention.key.new", "layers.*.attention.value.new"];
        let mut overrides = self.checkpoint.overrides();
        overrides.extend(cached.map(|pattern| Override::width(pattern, cache)));
        overrides
    }

    fn first_token(&self, network: &Network) -> Option<FirstToken> {
        Some(FirstToken {
            positions: network.input(Role::Positions).filter(|_| self.is_causal)?,
            context: self.positions.rows(),
        })
    }
}
