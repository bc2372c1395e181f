//! The graph: a straight line of typed nodes.

use std::collections::HashMap;
use std::ops::Index;

use crate::{Builder, Constant, Error, Op, TensorType};

/// Names a node, and the one value that it produces, within its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// The node's position, for side tables of [`Graph::len`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One operator applied to earlier nodes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// Unique in the graph, and the same in every shape of one model. Dots separate scopes.
    pub name: String,
    /// What the node computes.
    pub op: Op,
    /// Its operands, all earlier in the graph.
    pub inputs: Vec<NodeId>,
    /// The type of its output.
    pub ty: TensorType,
}

impl Node {
    /// The data, if this node is a constant.
    pub fn constant(&self) -> Option<&Constant> {
        let Op::Constant(constant) = &self.op else {
            return None;
        };
        Some(constant)
    }
}

/// A function of tensors with static shapes. It becomes one method of a program.
///
/// Only a [`Builder`] makes graphs, so every node is well typed and follows its inputs.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Node>,
    pub(crate) ids: HashMap<String, NodeId>,
    pub(crate) inputs: Vec<NodeId>,
    pub(crate) outputs: Vec<NodeId>,
}

impl Graph {
    /// The name of the method that this graph becomes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The nodes, in the order in which they run.
    pub fn nodes(
        &self,
    ) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator + Clone {
        self.nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (NodeId(index as u32), node))
    }

    /// The node called `name`.
    pub fn find(&self, name: &str) -> Option<NodeId> {
        self.ids.get(name).copied()
    }

    /// The arguments, in calling order.
    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    /// The results, in calling order.
    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    /// For each node, by [`NodeId::index`], the nodes that read it, in order.
    pub fn users(&self) -> Vec<Vec<NodeId>> {
        let mut users = vec![Vec::new(); self.len()];
        for (id, node) in self.nodes() {
            for input in &node.inputs {
                if users[input.index()].last() != Some(&id) {
                    users[input.index()].push(id);
                }
            }
        }
        users
    }

    /// Makes the constant `id` pass through `edit` whenever it is loaded. Its type stays, and so
    /// does every node's id.
    ///
    /// # Panics
    /// If the node is not a constant.
    pub fn map_constant(&mut self, id: NodeId, edit: impl Fn(&mut [f32]) + Send + Sync + 'static) {
        let node = &mut self.nodes[id.index()];
        let Op::Constant(constant) = &mut node.op else {
            panic!("`{}` is not a constant", node.name);
        };
        *constant = constant.map(move |values| {
            edit(values);
            Ok(())
        });
    }

    /// Builds a new graph node by node. `replace` gets each old node with its inputs in the new
    /// graph, and returns the new node that stands for it: [`Builder::copy`] keeps it as it is.
    pub fn rewrite<E: From<Error>>(
        &self,
        mut replace: impl FnMut(&mut Builder, NodeId, &[NodeId]) -> Result<NodeId, E>,
    ) -> Result<Self, E> {
        let mut builder = Builder::new(&self.name);
        let mut new_ids: Vec<NodeId> = Vec::with_capacity(self.len());
        for (id, node) in self.nodes() {
            let inputs: Vec<NodeId> = node
                .inputs
                .iter()
                .map(|input| new_ids[input.index()])
                .collect();
            new_ids.push(replace(&mut builder, id, &inputs)?);
        }
        let outputs: Vec<NodeId> = self
            .outputs
            .iter()
            .map(|output| new_ids[output.index()])
            .collect();
        Ok(builder.finish(&outputs)?)
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}
