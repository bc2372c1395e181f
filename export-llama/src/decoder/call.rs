//! What the layers of one call read besides the residual stream.

use std::collections::{BTreeMap, BTreeSet};

use ptero_checkpoint::{LayerConfig, LayerRope, ModelConfig};
use ptero_exir::{Builder, Element, NodeId};
use ptero_pipeline::{Dim, Error, Layout};
use ptero_runner_llama::Role;

use super::rope::{Positions, Rotations};
use super::shape::{CONTEXT, TOKENS};

/// Each mask under its window.
pub(super) type Masks = BTreeMap<Option<usize>, NodeId>;

pub(super) struct Call<'a> {
    pub config: &'a ModelConfig,
    context: usize,
    masks: Masks,
    global_rope: Option<Rotations>,
    local_rope: Option<Rotations>,
    state: Vec<(Role, NodeId)>,
}

/// Adds an input for each mask that a layer needs. The contract always has the causal one.
pub(super) fn masks(
    g: &mut Builder,
    layout: &mut Layout,
    config: &ModelConfig,
    context: usize,
) -> Result<Masks, Error> {
    let windows = config.layers.iter().map(|layer| window(layer, context));
    let dims = [Dim::Fixed(1), Dim::Fixed(1), TOKENS, CONTEXT];
    let mut masks = Masks::new();
    for window in BTreeSet::from_iter(windows.chain([None])) {
        let name = window.map_or("mask".into(), |size| format!("mask.window.{size}"));
        let mask = layout.input(g, &name, Role::Mask { window }, Element::F32, &dims)?;
        masks.insert(window, mask);
    }
    Ok(masks)
}

/// A window as long as the context hides nothing.
fn window(layer: &LayerConfig, context: usize) -> Option<usize> {
    layer.window.filter(|&window| window < context)
}

impl<'a> Call<'a> {
    /// Gathers the `rows` of each position embedding that a layer uses.
    pub fn new(
        g: &mut Builder,
        config: &'a ModelConfig,
        positions: Positions,
        rows: NodeId,
        masks: Masks,
        state: Vec<(Role, NodeId)>,
    ) -> Result<Self, Error> {
        let mut rotations = |scope, kind, rope: &_| {
            let is_used = config.layers.iter().any(|layer| layer.rope == kind);
            let gather = |g: &mut _| Rotations::gather(g, config, rope, positions, rows);
            is_used.then(|| g.scoped(scope, gather)).transpose()
        };
        let local = config.local_rope.as_ref().unwrap_or(&config.rope);
        Ok(Self {
            config,
            context: positions.context,
            masks,
            global_rope: rotations("rope", LayerRope::Global, &config.rope)?,
            local_rope: rotations("rope.local", LayerRope::Local, local)?,
            state,
        })
    }

    pub fn mask(&self, layer: &LayerConfig) -> NodeId {
        self.masks[&window(layer, self.context)]
    }

    pub fn rope(&self, layer: &LayerConfig) -> Option<Rotations> {
        match layer.rope {
            LayerRope::Global => self.global_rope,
            LayerRope::Local => self.local_rope,
            LayerRope::None => None,
        }
    }

    /// The mask with no window.
    pub fn causal_mask(&self) -> NodeId {
        self.masks[&None]
    }

    /// The index of the last token that is no padding, in a model with fixed state.
    pub fn last_token(&self) -> NodeId {
        self.state(Role::LastToken)
    }

    /// The input that has this role.
    pub fn state(&self, role: Role) -> NodeId {
        let input = self.state.iter().find(|it| it.0 == role);
        input
            .expect("a mixer reads only state that a mixer declares")
            .1
    }
}
