//! Qwen3.5's linear attention: short convolutions, the gated delta rule, and a gated norm.

mod decay;
mod gains;
mod rule;

use ptero_checkpoint::{Activation, DeltaRuleConfig, Linear, ModelConfig, Weights};
use ptero_exir::{Builder, Composite, Constant, Element, NodeId, Tensor, WeightFormat};
use ptero_pipeline::Dim::Fixed;
use ptero_pipeline::{BlockKind, Error, Layout};
use ptero_quantizer::{Override, Width};
use ptero_runner_llama::Role;

use super::causal_conv::CausalConv;
use super::{Mixer, State, Update};
use crate::decoder::call::Call;
use crate::decoder::shape::{STARTED, TOKENS};
use crate::decoder::steps::project;
use decay::Decay;
pub(crate) use gains::fit_gains;
use rule::{Operands, Rule, STATE};

const NAME: &str = "delta";
const GAIN: &str = "gain";
const FLOOR: &str = "floor";
/// The nodes that give the rule its first [`Operands`].
const RULE_INPUTS: [&str; 5] = ["query.unit", "key.unit", "written", "beta", "decay.loss"];
/// What the model adds to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Debug)]
pub(super) struct DeltaRule {
    sizes: DeltaRuleConfig,
    query: Convolved,
    key: Convolved,
    value: Convolved,
    gate: Linear,
    beta: Linear,
    decay: Linear,
    log_rates: Constant,
    norm: Constant,
    output: Linear,
    role: Role,
}

/// `silu(conv(projection(x)))`, in heads.
#[derive(Debug)]
struct Convolved {
    name: &'static str,
    heads: [usize; 2],
    projection: Linear,
    conv: CausalConv,
}

impl DeltaRule {
    pub fn load(
        config: &ModelConfig,
        layer: usize,
        sizes: DeltaRuleConfig,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let dim = config.dim;
        let heads = sizes.value_heads;
        let weights = weights.under("linear_attn");
        let keys = sizes.key_heads * sizes.key_dim;
        let values = heads * sizes.value_dim;
        let channels = 2 * keys + values;
        let fused = weights.linear("in_proj_qkv", [channels, dim], false)?;
        let kernels = weights.weight("conv1d", &[channels, 1, sizes.taps])?;
        let convolved = |index: usize, [name, window]: [_; 2], heads: [usize; 2]| {
            let rows = index * keys..index * keys + heads[0] * heads[1];
            let mut projection = fused.rows(rows.clone());
            let kernel = ptero_checkpoint::slice_rows(kernels.clone(), rows);
            let role = Role::State { layer, index };
            Convolved {
                name,
                heads,
                conv: CausalConv::new(window, role, &kernel, &mut projection),
                projection,
            }
        };
        let key_heads = [sizes.key_heads, sizes.key_dim];
        Ok(Self {
            sizes,
            query: convolved(0, ["query", "query_window"], key_heads),
            key: convolved(1, ["key", "key_window"], key_heads),
            value: convolved(2, ["value", "value_window"], [heads, sizes.value_dim]),
            gate: weights.linear("in_proj_z", [values, dim], false)?,
            beta: weights.linear("in_proj_b", [heads, dim], false)?,
            decay: Linear {
                weight: weights.weight("in_proj_a", &[heads, dim])?,
                bias: Some(weights.tensor("dt_bias", &[heads])?),
            },
            log_rates: weights.tensor("A_log", &[heads])?,
            norm: weights.weight("norm", &[sizes.value_dim])?,
            output: weights.linear("out_proj", [dim, values], false)?,
            role: Role::State { layer, index: 3 },
        })
    }

    /// The norm after the rule has an epsilon, which each head's gain would change by another
    /// factor. So it has none, and a further channel holds what the epsilon adds to a head's squares.
    fn floors(&self, epsilon: f32) -> Result<Constant, Error> {
        let DeltaRuleConfig {
            key_dim,
            value_heads,
            value_dim,
            ..
        } = self.sizes;
        let mut head = vec![0.0; value_dim];
        // The model also divides its queries by `√key_dim`.
        head.push((epsilon * (value_dim * key_dim) as f32).sqrt());
        let floors = Tensor::from_f32([value_heads, value_dim + 1], head.repeat(value_heads))?;
        Ok(Constant::new(floors))
    }

    /// Normalizes each head of the rule's output, and drops the channel of the floor.
    fn normalize(&self, g: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
        let width = self.sizes.value_dim;
        let norm = self.norm.clone();
        let ty = ptero_exir::TensorType::new(Element::F32, [width + 1]);
        let weight = Constant::lazy(ty, move || {
            let factor = (width as f32 / (width + 1) as f32).sqrt();
            let weights = norm.load_real()?.into_iter().map(|it| it * factor);
            Tensor::from_f32([width + 1], weights.chain([0.0]).collect())
        });
        let normed = g.rms_norm("head_norm", x, weight, 1e-12)?;
        Ok(g.slice("normed", normed, 3, 0..width)?)
    }
}

impl Convolved {
    /// Gives `[1, tokens, heads, size]`.
    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        projected: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Update), Error> {
        let (mixed, update) = self.conv.forward(g, layout, projected, call)?;
        g.scoped(self.name, |g| {
            let activated = Activation::Silu.apply(g, mixed)?;
            let [heads, size] = self.heads.map(Fixed);
            let split = layout.reshape(g, "split", activated, &[Fixed(1), TOKENS, heads, size])?;
            Ok((split, update))
        })
    }
}

impl Mixer for DeltaRule {
    fn name(&self) -> &'static str {
        NAME
    }

    fn block(&self, _: &ModelConfig) -> BlockKind {
        BlockKind::Dense
    }

    fn state(&self, _: &ModelConfig) -> Vec<State> {
        let sizes = self.sizes;
        let [heads, rows, columns] = [sizes.value_heads, sizes.key_dim, sizes.value_dim].map(Fixed);
        let matrices = State {
            name: format!("{NAME}.state"),
            role: self.role,
            dims: vec![STARTED, heads, rows, columns],
        };
        let windows = [&self.query, &self.key, &self.value].map(|it| it.conv.state(NAME));
        windows.into_iter().chain([matrices]).collect()
    }

    /// A state of 8 bits is noise after a hundred tokens.
    fn wide_nodes(&self) -> &'static [&'static str] {
        &["*"]
    }

    fn overrides(&self) -> Vec<Override> {
        // These two weights are tiny, and steer a whole head each.
        let fine = WeightFormat::PerChannel { bits: 16 };
        vec![
            Override::encoding("state", Width::U16, STATE),
            Override::weights("beta_logit", fine),
            Override::weights("decay_logit", fine),
        ]
    }

    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Vec<Update>), Error> {
        let heads = self.sizes.value_heads;
        let branches = [&self.query, &self.key, &self.value];
        let projected = branches.map(|it| project(g, it.name, x, &it.projection));
        let gate = project(g, "gate", x, &self.gate)?;
        let beta_logit = project(g, "beta_logit", x, &self.beta)?;
        let decay_logit = project(g, "decay_logit", x, &self.decay)?;

        let mut updates = Vec::new();
        let mut convolved = Vec::new();
        for (branch, projected) in branches.into_iter().zip(projected) {
            let (split, update) = branch.forward(g, layout, projected?, call)?;
            convolved.push(split);
            updates.push(update);
        }
        let unit = Composite::L2Norm {
            epsilon: LENGTH_EPSILON,
        };
        let queries = g.composite("query.unit", unit, convolved[0], Element::F32)?;
        let keys = g.composite("key.unit", unit, convolved[1], Element::F32)?;

        let beta = g.sigmoid("beta", beta_logit)?;
        let gain = Tensor::from_f32([heads], vec![1.0; heads])?;
        let gain = g.constant(GAIN, Constant::new(gain))?;
        let strength = g.mul("strength", beta, gain)?;
        let per_head = [Fixed(1), TOKENS, Fixed(heads), Fixed(1)];
        let strength = layout.reshape(g, "head_strength", strength, &per_head)?;
        let log_rates = self.log_rates.clone();
        let operands = Operands {
            queries,
            keys,
            written: g.mul("written", convolved[2], strength)?,
            beta,
            loss: layout.part(g, "decay", Decay { log_rates }, &[decay_logit])?[0],
            state: call.state(self.role),
            floor: g.constant(FLOOR, self.floors(call.config.norm_epsilon)?)?,
            last_token: call.last_token(),
            mask: call.causal_mask(),
        };
        let outputs = layout.part(g, "rule", Rule, &operands.list())?;
        updates.push(Update::fixed(self.role, outputs[1]));

        let normed = self.normalize(g, outputs[0])?;
        let width = Fixed(heads * self.sizes.value_dim);
        let joined = layout.reshape(g, "joined", normed, &[Fixed(1), TOKENS, width])?;
        let gate = g.scoped("gate", |g| Activation::Silu.apply(g, gate))?;
        let hidden = g.mul("hidden", gate, joined)?;
        Ok((project(g, "out", hidden, &self.output)?, updates))
    }
}
