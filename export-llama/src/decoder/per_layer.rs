//! Gemma 4's embedding for one layer: `out(activation(gate(h)) * p)`, where `p` mixes a projection
//! of the token's embedding with a row of the layer's own table.

use ptero_checkpoint::{Activation, ModelConfig, Weights, scaled};
use ptero_exir::{Builder, Constant, Error, NodeId, Op};

use super::steps::load_norm;

#[derive(Clone, Debug)]
pub(super) struct PerLayerInput {
    /// `[vocab_size, width]`.
    pub table: Constant,
    projection: Constant,
    projection_norm: Constant,
    gate: Constant,
    output: Constant,
    output_norm: Constant,
    activation: Activation,
    epsilon: f32,
}

/// What a layer knows of the tokens themselves.
#[derive(Clone, Copy)]
pub(super) struct TokenRows {
    /// The embedding that enters the first layer.
    pub embedding: NodeId,
    /// The rows of the layer's own table.
    pub own: NodeId,
}

impl PerLayerInput {
    /// `body` holds the weights of all layers, and `layer` those of this one.
    pub fn load(
        config: &ModelConfig,
        width: usize,
        body: &Weights,
        layer: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let dim = config.dim;
        let projection = layer.weight("per_layer_model_projection", &[width, dim])?;
        let projection_norm = load_norm(config, body, "per_layer_projection_norm", width)?;
        let output = layer.weight("per_layer_projection", &[dim, width])?;
        // `p` is `(normalized + √width * row) / √2`. These factors leave the table as it is stored.
        let root = (width as f32).sqrt();
        Ok(Self {
            table: layer.weight("embed_tokens_per_layer", &[config.vocab_size, width])?,
            projection: scaled(&projection, (dim as f32).sqrt().recip()),
            projection_norm: scaled(&projection_norm, root.recip()),
            gate: layer.weight("per_layer_input_gate", &[width, dim])?,
            output: scaled(&output, root / 2_f32.sqrt()),
            output_norm: load_norm(config, layer, "post_per_layer_input_norm", dim)?,
            activation: config.activation,
            epsilon: config.norm_epsilon,
        })
    }

    /// What is added to the residual stream `h`.
    pub fn forward(&self, g: &mut Builder, h: NodeId, rows: TokenRows) -> Result<NodeId, Error> {
        let projected = g.linear("projection", rows.embedding, self.projection.clone())?;
        let weight = self.projection_norm.clone();
        let normalized = g.rms_norm("norm", projected, weight, self.epsilon)?;
        // A conversion lets the table have its own width.
        let own = g.apply("rows", Op::Convert, &[rows.own])?;
        let input = g.add("input", normalized, own)?;

        let gate = g.linear("gate", h, self.gate.clone())?;
        let activated = self.activation.apply(g, gate)?;
        let hidden = g.mul("hidden", activated, input)?;
        let y = g.linear("out", hidden, self.output.clone())?;
        g.rms_norm("output_norm", y, self.output_norm.clone(), self.epsilon)
    }
}
