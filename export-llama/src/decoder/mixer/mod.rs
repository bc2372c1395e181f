//! Mixers: the part of a layer through which tokens see each other. Each has a file of its own.

mod attention;
mod attention_gate;
mod bounded;
mod causal_conv;
mod delta;
mod short_conv;

use std::fmt::Debug;
use std::sync::Arc;

use ptero_checkpoint::{MixerConfig, ModelConfig, Weights};
use ptero_exir::{Builder, NodeId};
use ptero_pipeline::{BlockKind, Dim, Error, Layout};
use ptero_quantizer::Override;
use ptero_runner_llama::Role;

use super::call::Call;
use attention::Attention;
use delta::DeltaRule;
pub(crate) use delta::fit_gains;
use short_conv::ShortConv;

/// The mixer of the layer `index`, from that layer's `weights`.
pub(super) fn load(
    config: &ModelConfig,
    index: usize,
    weights: &Weights,
) -> Result<Arc<dyn Mixer>, ptero_checkpoint::Error> {
    Ok(match config.layers[index].mixer {
        MixerConfig::Attention => Arc::new(Attention::load(config, index, weights)?),
        MixerConfig::ShortConv { taps, biased } => {
            Arc::new(ShortConv::load(config, index, taps, biased, weights)?)
        }
        MixerConfig::DeltaRule(sizes) => Arc::new(DeltaRule::load(config, index, sizes, weights)?),
    })
}

pub(super) trait Mixer: Debug + Send + Sync {
    /// The scope of its nodes, by which a recipe names them.
    fn name(&self) -> &'static str;

    /// What it is to the pipeline.
    fn block(&self, config: &ModelConfig) -> BlockKind;

    /// What it carries from one call to the next.
    fn state(&self, config: &ModelConfig) -> Vec<State>;

    /// Its nodes that need 16 bits, whatever the recipe gives to others.
    fn wide_nodes(&self) -> &'static [&'static str];

    /// Its other exceptions to any recipe, with patterns within its scope.
    fn overrides(&self) -> Vec<Override> {
        Vec::new()
    }

    /// Mixes `x`, which is normalized and has the shape `[1, tokens, dim]`. Also gives an update
    /// for each piece of its state.
    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Vec<Update>), Error>;
}

/// An input that holds a piece of state.
pub(super) struct State {
    pub name: String,
    pub role: Role,
    pub dims: Vec<Dim>,
}

/// What one call makes of a piece of state.
pub(super) struct Update {
    pub role: Role,
    /// What a method gives its runner: a cache's new entries, or a fixed tensor's next value.
    pub output: NodeId,
    /// All of the state after the call.
    pub whole: NodeId,
}

impl Update {
    /// For a fixed tensor, which `next` replaces.
    fn fixed(role: Role, next: NodeId) -> Self {
        Self {
            role,
            output: next,
            whole: next,
        }
    }
}
