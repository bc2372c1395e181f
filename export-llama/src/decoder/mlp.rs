//! The gated MLP: `down(activation(gate(x)) * up(x))`.

use ptero_checkpoint::{Activation, Linear, ModelConfig, Weights};
use ptero_exir::{Builder, Error, NodeId};

use super::steps::{project, with_residual_scale};

#[derive(Clone, Debug)]
pub(super) struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Self, ptero_checkpoint::Error> {
        let ModelConfig {
            dim, hidden_dim, ..
        } = *config;
        let linear = |name, shape| weights.linear(name, shape, config.biases.mlp);
        Ok(Self {
            gate: linear("gate_proj", [hidden_dim, dim])?,
            up: linear("up_proj", [hidden_dim, dim])?,
            down: with_residual_scale(config, linear("down_proj", [dim, hidden_dim])?),
            activation: config.activation,
        })
    }

    pub fn forward(&self, g: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
        let gate = project(g, "gate", x, &self.gate)?;
        let up = project(g, "up", x, &self.up)?;
        let activated = self.activation.apply(g, gate)?;
        let hidden = g.mul("hidden", activated, up)?;
        project(g, "down", hidden, &self.down)
    }
}
