//! One layer: `h = x + mixer(norm(x))`, then `y = h + mlp(norm(h))`.

use std::sync::Arc;

use ptero_checkpoint::{ModelConfig, Weights};
use ptero_exir::{Builder, Constant, NodeId};
use ptero_pipeline::{BlockKind, Error, Layout};

use super::call::Call;
use super::mixer::{self, Mixer, State, Update};
use super::mlp::Mlp;
use super::per_layer::{PerLayerInput, TokenRows};
use super::steps::load_norm;

#[derive(Clone, Debug)]
pub(super) struct Layer {
    /// The scope of its nodes, and its row in the report.
    pub name: String,
    pub mixer: Arc<dyn Mixer>,
    mixer_norms: Norms,
    mlp: Mlp,
    mlp_norms: Norms,
    pub per_layer_input: Option<PerLayerInput>,
    /// A factor on the residual stream at the layer's end.
    scalar: Option<Constant>,
}

/// The RMS norm before a branch and, in Gemma, the one after it.
#[derive(Clone, Debug)]
struct Norms {
    input: Constant,
    output: Option<Constant>,
    epsilon: f32,
}

impl Layer {
    /// `body` holds the weights of all layers.
    pub fn load(
        config: &ModelConfig,
        index: usize,
        body: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let config = &config.of_layer(&config.layers[index]);
        let name = format!("layers.{index}");
        let weights = body.under(&name);
        let norm = |name| load_norm(config, &weights, name, config.dim);
        let norms = |input, output| {
            Ok::<_, ptero_checkpoint::Error>(Norms {
                input: norm(input)?,
                output: config.output_norms.then(|| norm(output)).transpose()?,
                epsilon: config.norm_epsilon,
            })
        };
        let before_mlp = match config.output_norms {
            true => "pre_feedforward_layernorm",
            false => "post_attention_layernorm",
        };
        let per_layer_input = config
            .per_layer_embedding
            .map(|it| PerLayerInput::load(config, it.dim, body, &weights));
        let scalar = || weights.tensor("layer_scalar", &[1]);
        Ok(Self {
            per_layer_input: per_layer_input.transpose()?,
            scalar: config.layer_scalars.then(scalar).transpose()?,
            mixer_norms: norms("input_layernorm", "post_attention_layernorm")?,
            mixer: mixer::load(config, index, &weights)?,
            mlp_norms: norms(before_mlp, "post_feedforward_layernorm")?,
            mlp: Mlp::load(config, &weights.under("mlp"))?,
            name,
        })
    }

    /// The mixer's state, under names in the layer's scope.
    pub fn state(&self, config: &ModelConfig) -> Vec<State> {
        let mut all = self.mixer.state(config);
        for state in &mut all {
            state.name = format!("{}.{}", self.name, state.name);
        }
        all
    }

    /// The residual stream after this layer, and what becomes of its state.
    pub fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        rows: Option<TokenRows>,
        call: &Call,
    ) -> Result<(NodeId, Vec<Update>), Error> {
        g.scoped(&self.name, |g| {
            let (mixed, updates) = g.scoped(self.mixer.name(), |g| {
                let x = self.mixer_norms.before(g, x)?;
                let (y, updates) = self.mixer.forward(g, layout, x, call)?;
                Ok::<_, Error>((self.mixer_norms.after(g, y)?, updates))
            })?;
            let h = g.add("attended", x, mixed)?;
            layout.end_block(g, &self.name, self.mixer.block(call.config), h);

            let transformed = g.scoped("mlp", |g| {
                let h = self.mlp_norms.before(g, h)?;
                let y = self.mlp.forward(g, h)?;
                self.mlp_norms.after(g, y)
            })?;
            let y = self.finish(g, h, transformed, rows)?;
            layout.end_block(g, &self.name, BlockKind::Dense, y);
            Ok((y, updates))
        })
    }

    /// Adds the MLP's result to the stream `h`, and takes the steps that follow it in Gemma 4.
    fn finish(
        &self,
        g: &mut Builder,
        mut h: NodeId,
        mut branch: NodeId,
        rows: Option<TokenRows>,
    ) -> Result<NodeId, ptero_exir::Error> {
        if let Some((input, rows)) = self.per_layer_input.as_ref().zip(rows) {
            h = g.add("transformed", h, branch)?;
            branch = g.scoped("per_layer", |g| input.forward(g, h, rows))?;
        }
        let Some(scalar) = &self.scalar else {
            return g.add("output", h, branch);
        };
        // It is not folded into weights, as the product over all layers can leave the range of fp16.
        let unscaled = g.add("unscaled", h, branch)?;
        let scalar = g.constant("scalar", scalar.clone())?;
        g.mul("output", unscaled, scalar)
    }
}

impl Norms {
    fn before(&self, g: &mut Builder, x: NodeId) -> Result<NodeId, ptero_exir::Error> {
        g.rms_norm("norm", x, self.input.clone(), self.epsilon)
    }

    fn after(&self, g: &mut Builder, x: NodeId) -> Result<NodeId, ptero_exir::Error> {
        match &self.output {
            Some(weight) => g.rms_norm("output_norm", x, weight.clone(), self.epsilon),
            None => Ok(x),
        }
    }
}
