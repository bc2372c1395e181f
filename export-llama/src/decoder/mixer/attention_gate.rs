//! Qwen3.5's gate on the result of attention: `mixed * sigmoid(gate(x))`.

use ptero_checkpoint::{Linear, ModelConfig, Weights};
use ptero_exir::{Builder, Constant, Element, NodeId, Tensor, TensorType, WeightFormat};
use ptero_pipeline::Dim::Fixed;
use ptero_pipeline::{Error, Layout};
use ptero_quantizer::Override;

use crate::decoder::shape::TOKENS;
use crate::decoder::steps::project;

/// The gate keeps the output projection from undoing a rotation of the cached values. So each head
/// first passes an identity, which takes that rotation in.
const UNROTATED: &str = "unrotated";

#[derive(Debug)]
pub(super) struct AttentionGate(Linear);

impl AttentionGate {
    /// `weights` are the attention's own.
    pub fn load(
        config: &ModelConfig,
        weights: &Weights,
    ) -> Result<Option<Self>, ptero_checkpoint::Error> {
        let shape = [config.heads * config.head_dim, config.dim];
        let load = || weights.linear("gate_proj", shape, config.biases.qkv);
        Ok(config.attention_gate.then(load).transpose()?.map(Self))
    }

    pub fn overrides(&self) -> Vec<Override> {
        let fine = WeightFormat::PerChannel { bits: 8 };
        vec![Override::weights(UNROTATED, fine)]
    }

    /// From `mixed[1, tokens, heads, head_dim]` to the same, gated by the mixer's input `x`.
    pub fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        mixed: NodeId,
    ) -> Result<NodeId, Error> {
        let heads = g.shape(mixed)[2];
        let size = g.shape(mixed)[3];
        let identity = Constant::lazy(TensorType::new(Element::F32, [size, size]), move || {
            let values = (0..size * size).map(|index| f32::from(index / size == index % size));
            Tensor::from_f32([size, size], values.collect())
        });
        let unrotated = g.linear(UNROTATED, mixed, identity)?;
        let logits = project(g, "gate", x, &self.0)?;
        let open = g.sigmoid("gate.sigmoid", logits)?;
        let dims = [Fixed(1), TOKENS, Fixed(heads), Fixed(size)];
        let open = layout.reshape(g, "gate.split", open, &dims)?;
        Ok(g.mul("gated", unrotated, open)?)
    }
}
