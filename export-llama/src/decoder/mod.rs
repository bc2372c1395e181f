//! The one decoder that serves every model family, under ExecuTorch's static LLM contract.
//!
//! Inputs: tokens, the masks, positions, any pictures' rows, each layer's keys, each layer's values,
//! and any fixed state with the index of the last token.
//! Outputs: logits, then what each piece of state gains, in the same order.

mod call;
mod headless;
mod layer;
mod mixer;
mod mlp;
mod model;
mod per_layer;
mod pictures;
mod rope;
mod shape;
mod steps;
mod window;

use ptero_checkpoint::{ModelConfig, Weights};
use ptero_exir::{Builder, Element, NodeId, Op};
use ptero_pipeline::{BlockKind, Dim, Error, Layout, Network};
use ptero_runner_llama::{MethodRoles, Role};

use call::Call;
pub(crate) use headless::Headless;
use mixer::State;
pub(crate) use mixer::fit_gains;
pub use model::Checkpoint;
use per_layer::TokenRows;
pub(crate) use rope::Positions;
pub(crate) use shape::Shape;
use shape::TOKENS;
use window::Windows;

/// Names of the nodes that recipes and reports refer to.
pub(crate) mod names {
    pub const EMBEDDING: &str = "embedding";
    /// The square weight that a picture's rows pass.
    pub const PICTURE_BASIS: &str = "embedding.pictures";
    pub const FINAL_NORM: &str = "norm";
    pub const HEAD: &str = "head";
    /// The pattern of the head's values: its pieces, and the logits before a cap and after.
    pub const HEAD_VALUES: &str = "head*";
}

/// A float decoder.
pub(crate) struct Float {
    pub network: Network,
    /// For each input of state, the node that holds all of it after a call.
    pub state_after: Vec<String>,
}

/// Builds the float network for `positions`. No weight is read.
pub(crate) fn build(
    model: &Checkpoint,
    positions: Positions,
    shape: Shape,
) -> Result<Float, Error> {
    let config = &model.config;
    let mut g = Builder::new("forward");
    let mut layout = Layout::new(shape.sizes());
    layout.set_short_rope(positions.short);
    let per_token = [Dim::Fixed(1), TOKENS];
    let tokens = layout.input(&mut g, "tokens", Role::Tokens, Element::I32, &per_token)?;
    let windows = Windows::of(positions);
    let masks = call::masks(&mut g, &mut layout, config, windows)?;
    let rows = layout.input(
        &mut g,
        "positions",
        Role::Positions,
        Element::I32,
        &per_token,
    )?;
    let picture_rows = pictures::input(&mut g, &mut layout, config)?;
    let mut state = state_inputs(&mut g, &mut layout, model, windows)?;
    if config.has_fixed_state() {
        let role = Role::LastToken;
        let last = layout.input(
            &mut g,
            "last_token",
            role,
            Element::I32,
            &[Dim::Fixed(1); 3],
        )?;
        state.push((role, last));
    }

    // First, as it may run outside the NPU.
    let embedded = steps::gather(&mut g, names::EMBEDDING, model.embedding.clone(), tokens)?;
    let own_rows = per_layer_rows(&mut g, &mut layout, model, tokens)?;
    let mut call = Call::new(&mut g, config, positions, rows, masks, state)?;
    let mut x = g.apply("embedding.output", Op::Convert, &[embedded])?;
    if let Some(rows) = picture_rows {
        x = pictures::add_rows(&mut g, x, rows)?;
    }
    let gather = names::EMBEDDING.into();
    layout.end_block(&g, names::EMBEDDING, BlockKind::Embedding { gather }, x);

    let embedding = x;
    for (layer, own) in model.layers.iter().zip(own_rows) {
        let rows = own.map(|own| TokenRows { embedding, own });
        let (output, updates) = layer.forward(&mut g, &mut layout, x, rows, &call)?;
        call.updates.extend(updates);
        x = output;
    }

    let norm = model.final_norm.clone();
    let x = g.rms_norm(names::FINAL_NORM, x, norm, config.norm_epsilon)?;
    let logits = g.linear(names::HEAD, x, model.head.clone())?;
    layout.end_block(&g, names::HEAD, BlockKind::Head, logits);
    let logits = steps::soft_cap(&mut g, "head.capped", logits, config.logit_cap)?;

    let mut updates = call.updates;
    updates.sort_by_key(|update| contract_order(update.role));
    let state_after = updates.iter().map(|it| g.graph()[it.whole].name.clone());
    let state_after = state_after.collect();
    let mut outputs = vec![(Role::Logits, logits)];
    outputs.extend(updates.iter().map(|it| (windows.role(it.role), it.output)));
    Ok(Float {
        network: layout.finish(MethodRoles::DECODER, g, &outputs)?,
        state_after,
    })
}

/// The network for one token, with zeros for weights, before the model's own are fetched.
pub(crate) fn outline(config: &ModelConfig) -> Result<Network, crate::error::Error> {
    let model = Checkpoint::load(config.clone(), &Weights::zeros())?;
    Ok(build(&model, Positions::of_text(1), Shape::whole(1))?.network)
}

/// Gathers the rows of each layer's own table, if it has one. They come before all that the NPU does.
fn per_layer_rows(
    g: &mut Builder,
    layout: &mut Layout,
    model: &Checkpoint,
    tokens: NodeId,
) -> Result<Vec<Option<NodeId>>, Error> {
    let mut all = Vec::new();
    for layer in &model.layers {
        let name = format!("{}.per_layer.embedding", layer.name);
        let table = layer.per_layer_input.as_ref().map(|it| it.table.clone());
        let rows = table
            .map(|it| steps::gather(g, &name, it, tokens))
            .transpose()?;
        if let Some(rows) = rows {
            layout.gather_outside(g, rows);
        }
        all.push(rows);
    }
    Ok(all)
}

fn state_inputs(
    g: &mut Builder,
    layout: &mut Layout,
    model: &Checkpoint,
    windows: Windows,
) -> Result<Vec<(Role, NodeId)>, Error> {
    let all = model.layers.iter().flat_map(|it| it.state(&model.config));
    let mut all = Vec::from_iter(all.map(|it| windows.state(it)));
    all.sort_by_key(|state| contract_order(state.role));
    let add =
        |State { name, role, dims }| Ok((role, layout.input(g, &name, role, Element::F32, &dims)?));
    all.into_iter().map(add).collect()
}

/// ExecuTorch's runners pass all keys, and then all values.
fn contract_order(role: Role) -> u8 {
    match role {
        Role::Keys { .. } => 0,
        Role::Values { .. } => 1,
        _ => 2,
    }
}
