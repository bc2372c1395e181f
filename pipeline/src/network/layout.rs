//! Notes a network's roles, sizes and blocks while its graph is built.

use std::collections::HashMap;
use std::sync::Arc;

use ptero_exir::{Builder, Element, NodeId};
use ptero_problem::problem;
use ptero_runner_llama::{Role, ShortRope};

use super::method::{Dim, Sizes};
use super::part::{Part, Placed};
use super::{Block, BlockKind, Network};
use crate::error::Error;

/// Goes along with a [`Builder`], and ends its graph as a [`Network`].
#[derive(Debug, Default)]
pub struct Layout {
    sizes: Sizes,
    inputs: Vec<Role>,
    blocks: Vec<Block>,
    dims: HashMap<String, Vec<Dim>>,
    parts: Vec<Placed>,
    short_rope: Option<ShortRope>,
    outside_gathers: Vec<String>,
}

impl Layout {
    /// For a graph that is built with these `sizes`.
    pub fn new(sizes: Sizes) -> Self {
        Self {
            sizes,
            ..Self::default()
        }
    }

    /// Adds the next input.
    pub fn input(
        &mut self,
        g: &mut Builder,
        name: &str,
        role: Role,
        element: Element,
        dims: &[Dim],
    ) -> Result<NodeId, Error> {
        let id = g.input(name, element, &Dim::shape(dims, &self.sizes)?)?;
        self.inputs.push(role);
        self.dims.insert(g.graph()[id].name.clone(), dims.to_vec());
        Ok(id)
    }

    /// Adds a reshape that follows each method's sizes. All other operators infer their shapes.
    pub fn reshape(
        &mut self,
        g: &mut Builder,
        name: &str,
        x: NodeId,
        dims: &[Dim],
    ) -> Result<NodeId, Error> {
        let id = g.reshape(name, x, &Dim::shape(dims, &self.sizes)?)?;
        self.dims.insert(g.graph()[id].name.clone(), dims.to_vec());
        Ok(id)
    }

    /// Adds `part` under the scope `name`, and gives its outputs. Each method builds it anew.
    pub fn part(
        &mut self,
        g: &mut Builder,
        name: &str,
        part: impl Part + 'static,
        inputs: &[NodeId],
    ) -> Result<Vec<NodeId>, Error> {
        let (placed, outputs) = Placed::build(g, name, Arc::new(part), inputs)?;
        self.parts.push(placed);
        Ok(outputs)
    }

    /// Ends a block at the node `end`. The report shows it under the name `layer`.
    pub fn end_block(&mut self, g: &Builder, layer: &str, kind: BlockKind, end: NodeId) {
        self.blocks.push(Block {
            layer: layer.into(),
            kind,
            end: g.graph()[end].name.clone(),
        });
    }

    /// Says that `gather` reads a further embedding table, which is too large for the NPU. It must
    /// lie in the network's [embedding block](BlockKind::Embedding), before all that the NPU does.
    pub fn gather_outside(&mut self, g: &Builder, gather: NodeId) {
        self.outside_gathers.push(g.graph()[gather].name.clone());
    }

    /// Says that the tables of positions have further rows for short texts.
    pub fn set_short_rope(&mut self, rope: Option<ShortRope>) {
        self.short_rope = rope;
    }

    /// Ends the network `name` with these outputs. If no block was ended, it is one block.
    pub fn finish(
        self,
        name: &str,
        g: Builder,
        outputs: &[(Role, NodeId)],
    ) -> Result<Network, Error> {
        let (roles, ids): (Vec<Role>, Vec<NodeId>) = outputs.iter().copied().unzip();
        let mut network = Network::new(name, g.finish(&ids)?);
        if self.inputs.len() != network.inputs.len() {
            return Err(Error::Mismatch(problem!(
                "an input of the network `{name}` has no role";
                "add every input through `Layout::input`"
            )));
        }
        network.inputs = self.inputs;
        network.outputs = roles;
        network.dims = self.dims;
        network.parts = self.parts;
        network.short_rope = self.short_rope;
        network.outside_gathers = self.outside_gathers;
        if !self.blocks.is_empty() {
            network.blocks = self.blocks;
        }
        Ok(network)
    }
}
