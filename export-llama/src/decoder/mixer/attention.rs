//! Grouped-query attention with a cache: `softmax(Q Kᵀ / √d + mask) V`.

use ptero_checkpoint::{LayerConfig, Linear, ModelConfig, Weights, reorder_heads, scaled};
use ptero_exir::{Builder, Constant, NodeId, Op, Tensor};
use ptero_pipeline::Dim::Fixed;
use ptero_pipeline::{BlockKind, Error, Layout};
use ptero_quantizer::Override;
use ptero_runner_llama::Role;

use super::attention_gate::AttentionGate;
use super::{Mixer, State, Update};
use crate::decoder::call::Call;
use crate::decoder::rope::{Rotations, partial_order};
use crate::decoder::shape::{PAST, TOKENS};
use crate::decoder::steps::{load_norm, project, soft_cap, with_residual_scale};

#[derive(Debug)]
pub(super) struct Attention {
    query: Heads,
    /// `None` in a layer that reads an earlier one's cache.
    writer: Option<CacheWriter>,
    output: Linear,
    settings: LayerConfig,
    gate: Option<AttentionGate>,
    keys: Role,
    values: Role,
}

/// The projections that fill a cache.
#[derive(Debug)]
struct CacheWriter {
    key: Heads,
    value: Heads,
}

/// A projection into heads, each of which may be normalized.
#[derive(Debug)]
struct Heads {
    count: usize,
    width: usize,
    projection: Linear,
    norm: Option<Constant>,
}

impl Attention {
    pub fn load(
        config: &ModelConfig,
        layer: usize,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let ModelConfig {
            dim,
            head_dim,
            biases,
            ..
        } = *config;
        let weights = weights.under("self_attn");
        let heads = |name, count: usize, norm: Option<&str>| {
            let norm = norm.filter(|_| config.qk_norm);
            let norm = norm.map(|name| load_norm(config, &weights, name, head_dim));
            Ok::<_, ptero_checkpoint::Error>(Heads {
                count,
                width: head_dim,
                projection: weights.linear(name, [count * head_dim, dim], biases.qkv)?,
                norm: norm.transpose()?,
            })
        };
        let query = heads("q_proj", config.heads, Some("q_norm"))?;
        let settings = config.layers[layer];
        let writer = || {
            let key = heads("k_proj", config.kv_heads, Some("k_norm"))?;
            let source = if settings.values_from_keys {
                "k_proj"
            } else {
                "v_proj"
            };
            let mut value = heads(source, config.kv_heads, None)?;
            value.norm = config.value_norm.then(|| ones(head_dim));
            let key = key.ordered_for_rope(config);
            Ok::<_, ptero_checkpoint::Error>(CacheWriter { key, value })
        };
        let writer = settings.cache_of.is_none().then(writer).transpose()?;
        let shape = [dim, config.heads * head_dim];
        let output = weights.linear("o_proj", shape, biases.attention_output)?;
        let scale = config
            .score_scale
            .unwrap_or((head_dim as f32).sqrt().recip());
        let layer = settings.cache_of.unwrap_or(layer);
        let window = settings.window;
        Ok(Self {
            query: query.ordered_for_rope(config).scaled(scale),
            writer,
            gate: AttentionGate::load(config, &weights)?,
            output: with_residual_scale(config, output),
            settings,
            keys: Role::Keys { layer, window },
            values: Role::Values { layer, window },
        })
    }
}

impl Mixer for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn block(&self, _: &ModelConfig) -> BlockKind {
        let heads = self.query.count;
        BlockKind::Attention { heads }
    }

    fn state(&self, _: &ModelConfig) -> Vec<State> {
        let Some(CacheWriter { key, .. }) = &self.writer else {
            return Vec::new();
        };
        let [batch, heads, head_dim] = [1, key.count, key.width].map(Fixed);
        let keys = State {
            name: "key_cache".into(),
            role: self.keys,
            dims: vec![batch, heads, head_dim, PAST],
        };
        let values = State {
            name: "value_cache".into(),
            role: self.values,
            dims: vec![batch, heads, PAST, head_dim],
        };
        vec![keys, values]
    }

    /// 8 bits cannot hold a mask's range.
    fn wide_nodes(&self) -> &'static [&'static str] {
        &["masked", "probabilities"]
    }

    fn overrides(&self) -> Vec<Override> {
        self.gate.iter().flat_map(|it| it.overrides()).collect()
    }

    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Vec<Update>), Error> {
        let config = call.config;
        let mut q = self.query.forward(g, layout, "query", x, config)?;
        let own = self.writer.as_ref();
        let own = own.map(|it| it.project(g, layout, x, config)).transpose()?;
        let rope = call.rope(&self.settings);
        if let Some(rope) = rope {
            q = g.scoped("query", |g| rope.queries.apply(g, q))?;
        }
        let [new_keys, new_values] = match own {
            Some([k, v]) => new_entries(g, k, v, rope)?,
            None => [self.keys, self.values].map(|role| call.new_entries(role)),
        };
        let keys = g.concat("key.all", &[call.state(self.keys), new_keys], 3)?;
        let values = g.concat("value.all", &[call.state(self.values), new_values], 2)?;

        let scores = g.apply("scores", Op::MatMul, &[q, keys])?;
        let scores = soft_cap(g, "capped", scores, config.score_cap)?;
        let masked = g.add("masked", scores, call.mask(&self.settings))?;
        let probabilities = g.apply("probabilities", Op::Softmax, &[masked])?;
        let mixed = g.apply("mixed", Op::MatMul, &[probabilities, values])?;

        let mut by_token = g.transpose("by_token", mixed, &[0, 2, 1, 3])?;
        if let Some(gate) = &self.gate {
            by_token = gate.forward(g, layout, x, by_token)?;
        }
        let width = Fixed(self.query.count * self.query.width);
        let joined = layout.reshape(g, "joined", by_token, &[Fixed(1), TOKENS, width])?;
        let update = |role, output, whole| Update {
            role,
            output,
            whole,
        };
        let updates = match self.writer {
            Some(_) => vec![
                update(self.keys, new_keys, keys),
                update(self.values, new_values, values),
            ],
            None => Vec::new(),
        };
        Ok((project(g, "out", joined, &self.output)?, updates))
    }
}

impl CacheWriter {
    /// The keys and the values of `x`.
    fn project(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        config: &ModelConfig,
    ) -> Result<[NodeId; 2], Error> {
        let k = self.key.forward(g, layout, "key", x, config)?;
        let v = self.value.forward(g, layout, "value", x, config)?;
        Ok([k, v])
    }
}

/// Keys and values as their caches hold them.
fn new_entries(
    g: &mut Builder,
    mut k: NodeId,
    v: NodeId,
    rope: Option<Rotations>,
) -> Result<[NodeId; 2], Error> {
    if let Some(rope) = rope {
        k = g.scoped("key", |g| rope.keys.apply(g, k))?;
    }
    // A conversion lets the cache have its own width. Keys are stored transposed.
    let k = g.apply("key.stored", Op::Convert, &[k])?;
    let new_keys = g.transpose("key.new", k, &[0, 1, 3, 2])?;
    let new_values = g.apply("value.new", Op::Convert, &[v])?;
    Ok([new_keys, new_values])
}

/// The weight of a norm that has none.
fn ones(width: usize) -> Constant {
    Constant::new(Tensor::from_f32([width], vec![1.0; width]).expect("a value for each element"))
}

impl Heads {
    /// Where RoPE turns only part of a head, puts the channels into the order that it needs.
    fn ordered_for_rope(mut self, config: &ModelConfig) -> Self {
        if config.rotary_dim != config.head_dim {
            let Linear { weight, bias, .. } = &mut self.projection;
            for rows in [weight].into_iter().chain(bias).chain(&mut self.norm) {
                *rows = reorder_heads(rows, partial_order(config.rotary_dim, config.head_dim));
            }
        }
        self
    }

    /// Folds a factor on the heads into the last of their weights.
    fn scaled(mut self, factor: f32) -> Self {
        match &mut self.norm {
            Some(norm) => *norm = scaled(norm, factor),
            None => self.projection = self.projection.scaled(factor),
        }
        self
    }

    /// Gives `[1, heads, tokens, head_dim]`.
    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        name: &str,
        x: NodeId,
        config: &ModelConfig,
    ) -> Result<NodeId, Error> {
        let projected = project(g, name, x, &self.projection)?;
        g.scoped(name, |g| {
            let dims = [Fixed(1), TOKENS, Fixed(self.count), Fixed(self.width)];
            let mut heads = layout.reshape(g, "split", projected, &dims)?;
            if let Some(weight) = &self.norm {
                heads = g.rms_norm("norm", heads, weight.clone(), config.norm_epsilon)?;
            }
            Ok(g.transpose("heads", heads, &[0, 2, 1, 3])?)
        })
    }
}
