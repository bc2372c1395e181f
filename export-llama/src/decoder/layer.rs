//! One layer: the names of its weights, and its maths.

use ptero_exir::{Builder, Composite, Constant, Element, Error, NodeId, Op};

use super::rope::{self, Rotary};
use crate::checkpoint::{self, Activation, LayerConfig, Linear, ModelConfig, Weights};

/// The weights of one layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// `[dim]`.
    pub attention_norm: Constant,
    /// From `dim` to `heads * head_dim`.
    pub query: Linear,
    /// From `dim` to `kv_heads * head_dim`.
    pub key: Linear,
    /// From `dim` to `kv_heads * head_dim`.
    pub value: Linear,
    /// From `heads * head_dim` to `dim`.
    pub output: Linear,
    /// `[head_dim]`, if the model has `qk_norm`.
    pub query_norm: Option<Constant>,
    /// `[head_dim]`, if the model has `qk_norm`.
    pub key_norm: Option<Constant>,
    /// `[dim]`.
    pub mlp_norm: Constant,
    /// From `dim` to `hidden_dim`. The activation follows this one.
    pub gate: Linear,
    /// From `dim` to `hidden_dim`.
    pub up: Linear,
    /// From `hidden_dim` to `dim`.
    pub down: Linear,
    /// `[dim]`, in Gemma: the norm between `output` and the residual stream.
    pub attention_output_norm: Option<Constant>,
    /// `[dim]`, in Gemma: the norm between `down` and the residual stream.
    pub mlp_output_norm: Option<Constant>,
    pub(crate) config: LayerConfig,
}

/// What a layer reads besides the residual stream.
pub(super) struct Inputs<'a> {
    pub config: &'a ModelConfig,
    pub mask: NodeId,
    /// For the queries and for the keys, if the layer has RoPE.
    pub rotary: Option<[Rotary; 2]>,
    pub cache: Entries,
}

/// A layer's cache, or its new entries. Keys are stored transposed.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    pub keys: NodeId,
    pub values: NodeId,
}

impl Layer {
    pub(super) fn load(
        config: &ModelConfig,
        own: LayerConfig,
        weights: &Weights,
    ) -> Result<Self, checkpoint::Error> {
        let (dim, hidden_dim, head_dim) = (config.dim, config.hidden_dim, config.head_dim);
        let (query_dim, kv_dim) = (config.heads * head_dim, config.kv_heads * head_dim);
        let (attention, mlp) = (weights.under("self_attn"), weights.under("mlp"));
        let biases = config.biases;
        let norm = |name| load_gain(config, weights, name, dim);
        let output_norm = |name| config.output_norms.then(|| norm(name)).transpose();
        let head_norm = |name| {
            config
                .qk_norm
                .then(|| load_gain(config, &attention, name, head_dim))
        };
        let mut layer = Self {
            attention_norm: norm("input_layernorm")?,
            query: attention.linear("q_proj", [query_dim, dim], biases.qkv)?,
            key: attention.linear("k_proj", [kv_dim, dim], biases.qkv)?,
            value: attention.linear("v_proj", [kv_dim, dim], biases.qkv)?,
            output: attention.linear("o_proj", [dim, query_dim], biases.attention_output)?,
            query_norm: head_norm("q_norm").transpose()?,
            key_norm: head_norm("k_norm").transpose()?,
            attention_output_norm: output_norm("post_attention_layernorm")?,
            mlp_norm: norm(match config.output_norms {
                true => "pre_feedforward_layernorm",
                false => "post_attention_layernorm",
            })?,
            gate: mlp.linear("gate_proj", [hidden_dim, dim], biases.mlp)?,
            up: mlp.linear("up_proj", [hidden_dim, dim], biases.mlp)?,
            down: mlp.linear("down_proj", [dim, hidden_dim], biases.mlp)?,
            mlp_output_norm: output_norm("post_feedforward_layernorm")?,
            config: own,
        };
        if let Some(factor) = config.residual_scale {
            (layer.output, layer.down) = (layer.output.scaled(factor), layer.down.scaled(factor));
        }
        let rotary_dim = config.rotary_dim;
        if rotary_dim != head_dim {
            let weights = [&mut layer.query.weight, &mut layer.key.weight];
            let vectors = [
                &mut layer.query.bias,
                &mut layer.key.bias,
                &mut layer.query_norm,
                &mut layer.key_norm,
            ];
            for rows in weights.into_iter().chain(vectors.into_iter().flatten()) {
                *rows = checkpoint::reorder_heads(rows, rope::partial_order(rotary_dim, head_dim));
            }
        }
        Ok(layer)
    }

    /// The residual stream after this layer, and the layer's new cache entries.
    pub(super) fn forward(
        &self,
        g: &mut Builder,
        x: NodeId,
        inputs: &Inputs,
    ) -> Result<(NodeId, Entries), Error> {
        let output_norm = |g: &mut Builder, name, update, gain: &Option<Constant>| match gain {
            Some(gain) => g.rms_norm(name, update, gain.clone(), inputs.config.norm_epsilon),
            None => Ok(update),
        };
        let (update, new) = g.scoped("attention", |g| self.attention(g, x, inputs))?;
        let update = output_norm(
            g,
            "attention.output_norm",
            update,
            &self.attention_output_norm,
        )?;
        let x = g.add("attended", x, update)?;
        let update = g.scoped("mlp", |g| self.mlp(g, x, inputs.config))?;
        let update = output_norm(g, "mlp.output_norm", update, &self.mlp_output_norm)?;
        Ok((g.add("output", x, update)?, new))
    }

    fn attention(
        &self,
        g: &mut Builder,
        x: NodeId,
        inputs: &Inputs,
    ) -> Result<(NodeId, Entries), Error> {
        let (config, cache, tokens) = (inputs.config, inputs.cache, g.shape(x)[1]);
        let (head_dim, epsilon) = (config.head_dim, config.norm_epsilon);
        let x = g.rms_norm("norm", x, self.attention_norm.clone(), epsilon)?;
        let mut heads = |name: &str, linear: &Linear, norm: &Option<Constant>| {
            let projected = project(g, name, x, linear)?;
            let count = g.shape(projected)[2] / head_dim;
            g.scoped(name, |g| {
                let mut split = g.reshape("split", projected, &[1, tokens, count, head_dim])?;
                if let Some(gain) = norm {
                    split = g.rms_norm("norm", split, gain.clone(), epsilon)?;
                }
                g.transpose("heads", split, &[0, 2, 1, 3])
            })
        };
        // The scale of the scores goes into the last of the query's weights.
        let scale = config
            .score_scale
            .unwrap_or((head_dim as f32).sqrt().recip());
        let mut queries = match &self.query_norm {
            Some(gain) => heads("query", &self.query, &Some(checkpoint::scaled(gain, scale)))?,
            None => heads("query", &self.query.scaled(scale), &None)?,
        };
        let mut keys = heads("key", &self.key, &self.key_norm)?;
        let values = heads("value", &self.value, &None)?;

        if let Some([for_queries, for_keys]) = inputs.rotary {
            queries = g.scoped("query", |g| for_queries.apply(g, queries))?;
            keys = g.scoped("key", |g| for_keys.apply(g, keys))?;
        }
        let keys = g.apply("key.stored", Op::Convert, &[keys])?;
        let new = Entries {
            keys: g.transpose("key.new", keys, &[0, 1, 3, 2])?,
            values: g.apply("value.new", Op::Convert, &[values])?,
        };
        let keys = g.concat("key.all", &[cache.keys, new.keys], 3)?;
        let values = g.concat("value.all", &[cache.values, new.values], 2)?;

        let scores = g.apply("scores", Op::MatMul, &[queries, keys])?;
        let scores = soft_cap(g, "capped", scores, config.score_cap)?;
        let masked = g.add("masked", scores, inputs.mask)?;
        let probabilities = g.apply("probabilities", Op::Softmax, &[masked])?;
        let mixed = g.apply("mixed", Op::MatMul, &[probabilities, values])?;
        let by_token = g.transpose("by_token", mixed, &[0, 2, 1, 3])?;
        let joined = g.reshape("joined", by_token, &[1, tokens, config.heads * head_dim])?;
        Ok((project(g, "out", joined, &self.output)?, new))
    }

    fn mlp(&self, g: &mut Builder, x: NodeId, config: &ModelConfig) -> Result<NodeId, Error> {
        let x = g.rms_norm("norm", x, self.mlp_norm.clone(), config.norm_epsilon)?;
        let gate = project(g, "gate", x, &self.gate)?;
        let up = project(g, "up", x, &self.up)?;
        let activated = match config.activation {
            Activation::Silu => {
                let sigmoid = g.sigmoid("sigmoid", gate)?;
                g.mul("silu", gate, sigmoid)?
            }
            Activation::Gelu => g.composite("gelu", Composite::Gelu, gate, Element::F32)?,
            Activation::GeluTanh => g.composite("gelu", Composite::GeluTanh, gate, Element::F32)?,
        };
        let hidden = g.mul("hidden", activated, up)?;
        project(g, "down", hidden, &self.down)
    }
}

pub(super) fn load_gain(
    config: &ModelConfig,
    weights: &Weights,
    norm: &str,
    width: usize,
) -> Result<Constant, checkpoint::Error> {
    let stored = weights.weight(norm, &[width])?;
    if !config.norm_weights_less_one {
        return Ok(stored);
    }
    Ok(stored.map(|values| {
        values.iter_mut().for_each(|value| *value += 1.0);
        Ok(())
    }))
}

/// `cap * tanh(x / cap)`, or `x` where there is no cap.
pub(super) fn soft_cap(
    g: &mut Builder,
    name: &str,
    x: NodeId,
    cap: Option<f32>,
) -> Result<NodeId, Error> {
    cap.map_or(Ok(x), |cap| {
        g.composite(name, Composite::SoftCap { cap }, x, Element::F32)
    })
}

fn project(g: &mut Builder, name: &str, x: NodeId, linear: &Linear) -> Result<NodeId, Error> {
    let product = g.linear(name, x, linear.weight.clone())?;
    let Some(bias) = &linear.bias else {
        return Ok(product);
    };
    let bias = g.constant(&format!("{name}.bias"), bias.clone())?;
    g.add(&format!("{name}.biased"), product, bias)
}
