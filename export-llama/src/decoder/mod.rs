//! The one decoder that serves every model family, under ExecuTorch's static LLM contract.
//!
//! Inputs: tokens, the masks, positions, a key cache for each layer, a value cache for each layer.
//! Outputs: logits, each layer's new keys, each layer's new values.

mod roles;
mod shape;

use ptero_exir::{Builder, Constant, Error, Graph, NodeId, Op, Tensor};
use ptero_runner_llama::Role;

use crate::checkpoint::{Checkpoint, Layer, Linear, ModelConfig};
pub(crate) use roles::{input_role, roles};
pub(crate) use shape::{Shape, reshape, with_outputs};

/// Names of the nodes that recipes, shards and reports refer to.
pub(crate) mod names {
    /// The pattern of every mask.
    pub const MASKS: &str = "mask*";
    pub const TABLE: &str = "embedding.table";
    pub const EMBEDDING: &str = "embedding.output";
    pub const FINAL_NORM: &str = "norm";
    pub const HEAD: &str = "head";
    pub const PROJECTIONS: [&str; 7] = [
        "attention.query",
        "attention.key",
        "attention.value",
        "attention.out",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ];

    /// The residual stream after the embedding, and after each attention and each MLP.
    pub fn residuals(layers: usize) -> Vec<String> {
        let of_layer = |layer| ["attended", "output"].map(|name| format!("layers.{layer}.{name}"));
        let later = (0..layers).flat_map(of_layer);
        [EMBEDDING.to_owned()].into_iter().chain(later).collect()
    }
}

/// What every layer reads besides the residual stream.
struct Shared<'a> {
    config: &'a ModelConfig,
    tokens: usize,
    mask: NodeId,
    cos: NodeId,
    sin: NodeId,
}

/// A layer's cache, or its new entries. Keys are stored transposed.
#[derive(Clone, Copy)]
struct Entries {
    keys: NodeId,
    values: NodeId,
}

/// The float graph, for positions below `context`. No weight is read.
pub(crate) fn build(model: &Checkpoint, context: usize, shape: Shape) -> Result<Graph, Error> {
    let config = &model.config;
    let (Shape { tokens, past }, heads, size) = (shape, config.kv_heads, config.head_dim);
    let mut g = Builder::new("forward");
    let ids = roles::input(&mut g, Role::Tokens, &[1, tokens])?;
    let causal = Role::Mask { window: None };
    let mask = roles::input(&mut g, causal, &[1, 1, tokens, past + tokens])?;
    let positions = roles::input(&mut g, Role::Positions, &[1, tokens])?;
    let mut caches = |role: fn(usize) -> Role, shape: [usize; 4]| {
        (0..config.layers)
            .map(|layer| roles::input(&mut g, role(layer), &shape))
            .collect::<Result<Vec<_>, _>>()
    };
    let key_caches = caches(|layer| Role::Keys { layer }, [1, heads, size, past])?;
    let value_caches = caches(|layer| Role::Values { layer }, [1, heads, past, size])?;

    let [cos, sin] = rope_tables(config, context)?;
    let shared = Shared {
        config,
        tokens,
        mask,
        cos: look_up(&mut g, "rope.cos", cos, positions)?,
        sin: look_up(&mut g, "rope.sin", sin, positions)?,
    };
    let embedded = look_up(&mut g, "embedding", model.embedding.clone(), ids)?;
    let mut x = g.apply(names::EMBEDDING, Op::Convert, &[embedded])?;
    let mut new = Vec::new();
    for (index, layer) in model.layers.iter().enumerate() {
        let cache = Entries {
            keys: key_caches[index],
            values: value_caches[index],
        };
        x = g.scoped(&format!("layers.{index}"), |g| {
            let (update, entries) =
                g.scoped("attention", |g| attention(g, x, layer, cache, &shared))?;
            new.push(entries);
            let x = g.add("attended", x, update)?;
            let update = g.scoped("mlp", |g| mlp(g, x, layer, config))?;
            g.add("output", x, update)
        })?;
    }
    let gain = model.final_norm.clone();
    let x = g.rms_norm(names::FINAL_NORM, x, gain, config.norm_epsilon)?;
    let mut outputs = vec![g.linear(names::HEAD, x, model.head.clone())?];
    outputs.extend(new.iter().map(|entries| entries.keys));
    outputs.extend(new.iter().map(|entries| entries.values));
    g.finish(&outputs)
}

fn attention(
    g: &mut Builder,
    x: NodeId,
    layer: &Layer,
    cache: Entries,
    shared: &Shared,
) -> Result<(NodeId, Entries), Error> {
    let Shared { config, tokens, .. } = *shared;
    let (size, epsilon) = (config.head_dim, config.norm_epsilon);
    let x = g.rms_norm("norm", x, layer.attention_norm.clone(), epsilon)?;
    let mut heads = |name: &str, linear: &Linear, norm: &Option<Constant>| {
        let projected = project(g, name, x, linear)?;
        let count = g.shape(projected)[2] / size;
        g.scoped(name, |g| {
            let mut split = g.reshape("split", projected, &[1, tokens, count, size])?;
            if let Some(gain) = norm {
                split = g.rms_norm("norm", split, gain.clone(), epsilon)?;
            }
            g.transpose("heads", split, &[0, 2, 1, 3])
        })
    };
    let (query, query_norm) = with_score_scale(layer, size);
    let queries = heads("query", &query, &query_norm)?;
    let keys = heads("key", &layer.key, &layer.key_norm)?;
    let values = heads("value", &layer.value, &None)?;

    let queries = g.scoped("query", |g| rope(g, queries, shared))?;
    let keys = g.scoped("key", |g| rope(g, keys, shared))?;
    let keys = g.apply("key.stored", Op::Convert, &[keys])?;
    let new = Entries {
        keys: g.transpose("key.new", keys, &[0, 1, 3, 2])?,
        values: g.apply("value.new", Op::Convert, &[values])?,
    };
    let keys = g.concat("key.all", &[cache.keys, new.keys], 3)?;
    let values = g.concat("value.all", &[cache.values, new.values], 2)?;

    let scores = g.apply("scores", Op::MatMul, &[queries, keys])?;
    let masked = g.add("masked", scores, shared.mask)?;
    let probabilities = g.apply("probabilities", Op::Softmax, &[masked])?;
    let mixed = g.apply("mixed", Op::MatMul, &[probabilities, values])?;
    let by_token = g.transpose("by_token", mixed, &[0, 2, 1, 3])?;
    let joined = g.reshape("joined", by_token, &[1, tokens, config.heads * size])?;
    Ok((project(g, "out", joined, &layer.output)?, new))
}

fn mlp(g: &mut Builder, x: NodeId, layer: &Layer, config: &ModelConfig) -> Result<NodeId, Error> {
    let x = g.rms_norm("norm", x, layer.mlp_norm.clone(), config.norm_epsilon)?;
    let gate = project(g, "gate", x, &layer.gate)?;
    let up = project(g, "up", x, &layer.up)?;
    let sigmoid = g.sigmoid("sigmoid", gate)?;
    let silu = g.mul("silu", gate, sigmoid)?;
    let hidden = g.mul("hidden", silu, up)?;
    project(g, "down", hidden, &layer.down)
}

fn project(g: &mut Builder, name: &str, x: NodeId, linear: &Linear) -> Result<NodeId, Error> {
    let product = g.linear(name, x, linear.weight.clone())?;
    let Some(bias) = &linear.bias else {
        return Ok(product);
    };
    let bias = g.constant(&format!("{name}.bias"), bias.clone())?;
    g.add(&format!("{name}.biased"), product, bias)
}

fn look_up(g: &mut Builder, name: &str, table: Constant, rows: NodeId) -> Result<NodeId, Error> {
    let table = g.constant(&format!("{name}.table"), table)?;
    g.apply(name, Op::Gather, &[table, rows])
}

/// The query's projection and norm, with `1 / sqrt(head size)` folded into whichever comes last.
fn with_score_scale(layer: &Layer, head_size: usize) -> (Linear, Option<Constant>) {
    let factor = (head_size as f32).sqrt().recip();
    let scaled = |constant: &Constant| {
        constant.map(move |values| {
            values.iter_mut().for_each(|value| *value *= factor);
            Ok(())
        })
    };
    if let Some(gain) = &layer.query_norm {
        return (layer.query.clone(), Some(scaled(gain)));
    }
    let mut query = layer.query.clone();
    (query.weight, query.bias) = (scaled(&query.weight), query.bias.as_ref().map(scaled));
    (query, None)
}

fn rope(g: &mut Builder, x: NodeId, shared: &Shared) -> Result<NodeId, Error> {
    let size = shared.config.head_dim;
    let first = g.slice("first", x, 3, 0..size / 2)?;
    let second = g.slice("second", x, 3, size / 2..size)?;
    let swapped = g.concat("swapped", &[second, first], 3)?;
    let along = g.mul("along", x, shared.cos)?;
    let across = g.mul("across", swapped, shared.sin)?;
    g.add("turned", along, across)
}

/// Cosines and sines for each position. The sines carry the sign of their half of the head.
fn rope_tables(config: &ModelConfig, context: usize) -> Result<[Constant; 2], Error> {
    let frequencies = config.inverse_frequencies();
    let table = |halves: [fn(f32) -> f32; 2]| {
        let mut values = Vec::with_capacity(context * config.head_dim);
        for position in 0..context {
            for wave in halves {
                values.extend(frequencies.iter().map(|step| wave(position as f32 * step)));
            }
        }
        Tensor::from_f32([context, config.head_dim], values).map(Constant::new)
    };
    Ok([
        table([f32::cos, f32::cos])?,
        table([|angle| -angle.sin(), f32::sin])?,
    ])
}
