//! The one decoder that serves every model family, under ExecuTorch's static LLM contract.
//!
//! Inputs: tokens, the masks, positions, a key cache for each layer, a value cache for each layer.
//! Outputs: logits, each layer's new keys, each layer's new values.

mod layer;
mod model;
mod roles;
mod rope;
mod shape;

use std::collections::{BTreeMap, BTreeSet};

use ptero_exir::{Builder, Constant, Element, Error, Graph, NodeId, Op, Tensor, TensorType};
use ptero_runner_llama::Role;

use crate::checkpoint::{LayerRope, ModelConfig, Weights};
pub use layer::Layer;
use layer::{Entries, Inputs};
pub use model::Checkpoint;
pub(crate) use roles::{input_role, roles};
use rope::Rotary;
pub(crate) use shape::{Shape, reshape, with_outputs};

/// Names of the nodes that recipes, shards and reports refer to.
pub(crate) mod names {
    /// The pattern of every mask.
    pub const MASKS: &str = "mask*";
    pub const LOOK_UP: &str = "embedding";
    pub const TABLE: &str = "embedding.table";
    pub const EMBEDDING: &str = "embedding.output";
    pub const FINAL_NORM: &str = "norm";
    pub const HEAD: &str = "head";
    /// The square weight before a head that shares its codes with the table.
    pub const HEAD_BASIS: &str = "head.basis";
    /// The logits of a model that caps them.
    pub const CAPPED_HEAD: &str = "head.capped";
    /// The pattern of the logits, before a cap and after.
    pub const LOGITS: &str = "head*";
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

/// The float graph, for positions below `context`. No weight is read.
pub(crate) fn build(model: &Checkpoint, context: usize, shape: Shape) -> Result<Graph, Error> {
    let config = &model.config;
    let (Shape { tokens, past }, heads, size) = (shape, config.kv_heads, config.head_dim);
    let mut g = Builder::new("forward");
    let ids = roles::input(&mut g, Role::Tokens, &[1, tokens])?;
    // A window as long as the context hides nothing. The contract always has the causal mask.
    let window_of = |layer: &Layer| layer.config.window.filter(|&window| window < context);
    let windows: BTreeSet<_> = model.layers.iter().map(window_of).chain([None]).collect();
    let mut masks = BTreeMap::new();
    for window in windows {
        let sizes = [1, 1, tokens, past + tokens];
        masks.insert(window, roles::input(&mut g, Role::Mask { window }, &sizes)?);
    }
    let positions = roles::input(&mut g, Role::Positions, &[1, tokens])?;
    let mut caches = |role: fn(usize) -> Role, shape: [usize; 4]| {
        (0..config.layers.len())
            .map(|layer| roles::input(&mut g, role(layer), &shape))
            .collect::<Result<Vec<_>, _>>()
    };
    let key_caches = caches(
        |layer| Role::Keys {
            layer,
            window: None,
        },
        [1, heads, size, past],
    )?;
    let value_caches = caches(
        |layer| Role::Values {
            layer,
            window: None,
        },
        [1, heads, past, size],
    )?;

    // First, as it may run outside the NPU.
    let embedded = look_up(&mut g, names::LOOK_UP, model.embedding.clone(), ids)?;
    let mut rotary = |scope, kind, rope: &_| {
        let is_used = model.layers.iter().any(|layer| layer.config.rope == kind);
        let look_up = |g: &mut _| Rotary::look_up(g, config, rope, context, positions);
        is_used.then(|| g.scoped(scope, look_up)).transpose()
    };
    let global = rotary("rope", LayerRope::Global, &config.rope)?;
    let local = rotary(
        "rope.local",
        LayerRope::Local,
        config.local_rope.as_ref().unwrap_or(&config.rope),
    )?;
    let mut x = g.apply(names::EMBEDDING, Op::Convert, &[embedded])?;
    let mut new = Vec::new();
    for (index, layer) in model.layers.iter().enumerate() {
        let cache = Entries {
            keys: key_caches[index],
            values: value_caches[index],
        };
        let inputs = Inputs {
            config,
            mask: masks[&window_of(layer)],
            rotary: match layer.config.rope {
                LayerRope::Global => global,
                LayerRope::Local => local,
                LayerRope::None => None,
            },
            cache,
        };
        let (output, entries) =
            g.scoped(&format!("layers.{index}"), |g| layer.forward(g, x, &inputs))?;
        new.push(entries);
        x = output;
    }
    let gain = model.final_norm.clone();
    let x = g.rms_norm(names::FINAL_NORM, x, gain, config.norm_epsilon)?;
    let logits = g.linear(names::HEAD, x, model.head.clone())?;
    let mut outputs = vec![layer::soft_cap(
        &mut g,
        names::CAPPED_HEAD,
        logits,
        config.logit_cap,
    )?];
    outputs.extend(new.iter().map(|entries| entries.keys));
    outputs.extend(new.iter().map(|entries| entries.values));
    g.finish(&outputs)
}

/// The graph for one token, with zeros for weights, before the model's own are fetched.
pub(crate) fn outline(config: &ModelConfig) -> Result<Graph, crate::Error> {
    let zeros = |_: &str, shape: &[usize]| {
        let ty = TensorType::new(Element::F32, shape);
        Ok(Constant::lazy(ty.clone(), move || {
            Tensor::from_real(ty.clone(), vec![0.0; ty.shape.iter().product()])
        }))
    };
    let model = Checkpoint::load(config.clone(), &Weights::new(&zeros))?;
    Ok(build(&model, 1, Shape::window(1))?)
}

fn look_up(g: &mut Builder, name: &str, table: Constant, rows: NodeId) -> Result<NodeId, Error> {
    let table = g.constant(&format!("{name}.table"), table)?;
    g.apply(name, Op::Gather, &[table, rows])
}
