//! What the layers of one call read besides the residual stream.

use std::collections::{BTreeMap, BTreeSet};

use ptero_checkpoint::{LayerConfig, LayerRope, ModelConfig};
use ptero_exir::{Builder, Element, NodeId};
use ptero_pipeline::{Dim, Error, Layout};
use ptero_runner_llama::Role;

use super::mixer::Update;
use super::rope::{Positions, Rotations};
use super::shape::TOKENS;
use super::window::Windows;

/// Each mask under its window.
pub(super) type Masks = BTreeMap<Option<usize>, NodeId>;

pub(super) struct Call<'a> {
    pub config: &'a ModelConfig,
    windows: Windows,
    masks: Masks,
    global_rope: Option<Rotations>,
    local_rope: Option<Rotations>,
    state: Vec<(Role, NodeId)>,
    /// What the layers so far have made of their state.
    pub updates: Vec<Update>,
}

/// Adds an input for each mask that a layer needs. The contract always has the causal one.
pub(super) fn masks(
    g: &mut Builder,
    layout: &mut Layout,
    config: &ModelConfig,
    windows: Windows,
) -> Result<Masks, Error> {
    let used = config.layers.iter().map(|it| windows.masked(it.window));
    let mut masks = Masks::new();
    for window in BTreeSet::from_iter(used.chain([None])) {
        let dims = [
            Dim::Fixed(1),
            Dim::Fixed(1),
            TOKENS,
            windows.mask_columns(window),
        ];
        let name = window.map_or("mask".into(), |size| format!("mask.window.{size}"));
        let mask = layout.input(g, &name, Role::Mask { window }, Element::F32, &dims)?;
        masks.insert(window, mask);
    }
    Ok(masks)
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
            // All layers with one position embedding have one size of head.
            let user = config.layers.iter().find(|layer| layer.rope == kind);
            let gather = |layer| {
                let sizes = config.of_layer(layer);
                g.scoped(scope, |g| {
                    Rotations::gather(g, &sizes, rope, positions, rows)
                })
            };
            user.map(gather).transpose()
        };
        let local = config.local_rope.as_ref().unwrap_or(&config.rope);
        Ok(Self {
            config,
            windows: Windows::of(positions),
            masks,
            global_rope: rotations("rope", LayerRope::Global, &config.rope)?,
            local_rope: rotations("rope.local", LayerRope::Local, local)?,
            state,
            updates: Vec::new(),
        })
    }

    pub fn mask(&self, layer: &LayerConfig) -> NodeId {
        self.masks[&self.windows.masked(layer.window)]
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

    /// What an earlier layer has added to the cache with this role.
    pub fn new_entries(&self, role: Role) -> NodeId {
        let update = self.updates.iter().find(|it| it.role == role);
        update
            .expect("a cache is written before it is shared")
            .output
    }

    /// The input that has this role.
    pub fn state(&self, role: Role) -> NodeId {
        let input = self.state.iter().find(|it| it.0 == self.windows.role(role));
        input
            .expect("a mixer reads only state that a mixer declares")
            .1
    }
}
