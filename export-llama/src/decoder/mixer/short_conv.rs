//! LFM2's gated short convolution: `out(C(x) * conv(B(x) * X(x)))`.

use ptero_checkpoint::{Linear, ModelConfig, Weights};
use ptero_exir::{Builder, Constant, NodeId};
use ptero_pipeline::{BlockKind, Error, Layout};
use ptero_runner_llama::Role;

use super::causal_conv::CausalConv;
use super::{Mixer, State, Update};
use crate::decoder::call::Call;
use crate::decoder::steps::project;

#[derive(Debug)]
pub(super) struct ShortConv {
    input_gate: Linear,
    output_gate: Linear,
    value: Linear,
    conv: CausalConv,
    conv_bias: Option<Constant>,
    output: Linear,
}

impl ShortConv {
    pub fn load(
        config: &ModelConfig,
        layer: usize,
        taps: usize,
        biased: bool,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let dim = config.dim;
        let weights = weights.under("conv");
        let fused = weights.linear("in_proj", [3 * dim, dim], biased)?;
        let third = |index: usize| fused.rows(index * dim..(index + 1) * dim);
        let mut value = third(2);
        let kernel = weights.weight("conv", &[dim, 1, taps])?;
        let role = Role::State { layer, index: 0 };
        let conv_bias = biased.then(|| weights.bias("conv", dim));
        Ok(Self {
            input_gate: third(0),
            output_gate: third(1),
            conv: CausalConv::new("window", role, &kernel, &mut value),
            value,
            conv_bias: conv_bias.transpose()?,
            output: weights.linear("out_proj", [dim, dim], biased)?,
        })
    }
}

impl Mixer for ShortConv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn block(&self, _: &ModelConfig) -> BlockKind {
        BlockKind::Dense
    }

    fn state(&self, _: &ModelConfig) -> Vec<State> {
        vec![self.conv.state(self.name())]
    }

    /// Products of three projections leave too little of 8 bits.
    fn wide_nodes(&self) -> &'static [&'static str] {
        &["*"]
    }

    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Vec<Update>), Error> {
        let input_gate = project(g, "input_gate", x, &self.input_gate)?;
        let output_gate = project(g, "output_gate", x, &self.output_gate)?;
        let value = project(g, "value", x, &self.value)?;
        let gated = g.mul("gated", input_gate, value)?;
        let (mut mixed, update) = self.conv.forward(g, layout, gated, call)?;
        if let Some(bias) = &self.conv_bias {
            let bias = g.constant("bias", bias.clone())?;
            mixed = g.add("biased", mixed, bias)?;
        }
        let hidden = g.mul("hidden", output_gate, mixed)?;
        Ok((project(g, "out", hidden, &self.output)?, vec![update]))
    }
}
