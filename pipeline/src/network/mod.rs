//! A graph with what its nodes do not say: the role of each input and output, and its blocks.

mod layout;
mod method;
mod part;
mod stateless;

use std::collections::HashMap;
use std::ops::Range;

use ptero_exir::{Builder, Graph, Node, NodeId, Op, TensorType, passes};
use ptero_problem::problem;
use ptero_runner_llama::{MethodRoles, Role, ShortRope};

use crate::error::Error;
pub use layout::Layout;
pub use method::{Dim, Method, Methods, Sizes};
use part::Placed;
pub use part::{Calibrated, Part};

/// A graph, the role of each of its inputs and outputs, and its blocks.
///
/// Passes keep the order of inputs and outputs and the names of nodes. So the same description
/// fits the float graph, the quantized one and every method.
#[derive(Clone, Debug)]
pub struct Network {
    name: String,
    graph: Graph,
    inputs: Vec<Role>,
    outputs: Vec<Role>,
    blocks: Vec<Block>,
    /// The shape of each input and reshape that differs between methods.
    dims: HashMap<String, Vec<Dim>>,
    parts: Vec<Placed>,
    short_rope: Option<ShortRope>,
    /// The gathers from further embedding tables, which never run on the NPU.
    outside_gathers: Vec<String>,
}

/// A run of nodes that a shard never cuts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its row in the report, which neighbouring blocks may share.
    pub layer: String,
    /// What it does.
    pub kind: BlockKind,
    /// Its last node. The last block also has whatever follows that node.
    pub end: String,
}

/// What a block does, as far as its bits and its cost depend on that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlockKind {
    /// Gathers rows of a table, of which a call reads only a few. It can run outside the NPU if it
    /// is the network's first step.
    Embedding {
        /// The node that gathers.
        gather: String,
    },
    /// Attention, which costs the compiler memory for each head.
    Attention {
        /// The number of query heads.
        heads: usize,
    },
    /// Any other weights that each call reads.
    Dense,
    /// A wide last projection, which a call may leave out if nobody reads its result.
    Head,
}

/// Neighbouring blocks that share a row of the report.
pub(crate) struct Layer<'a> {
    /// The last of them.
    pub block: &'a Block,
    pub nodes: Range<usize>,
}

/// A weight, with the node that reads it.
pub(crate) struct Weight<'a> {
    pub user: &'a Node,
    pub ty: &'a TensorType,
    pub is_table: bool,
}

impl BlockKind {
    /// Whether it lies between the embedding and the head.
    pub fn is_body(&self) -> bool {
        matches!(self, Self::Attention { .. } | Self::Dense)
    }
}

impl Weight<'_> {
    /// The outputs, and the inputs of each.
    pub fn matrix(&self) -> [usize; 2] {
        let rows = self.ty.shape.first().copied().unwrap_or(1);
        [rows, self.ty.element_count() as usize / rows.max(1)]
    }
}

impl Network {
    /// A network of one block and one shape, whose inputs and outputs are [`Role::Data`]. A
    /// [`Layout`] makes any other.
    pub fn new(name: &str, graph: Graph) -> Self {
        let block = |(_, last): (_, &Node)| Block {
            layer: name.into(),
            kind: BlockKind::Dense,
            end: last.name.clone(),
        };
        let blocks = Vec::from_iter(graph.nodes().next_back().map(block));
        Self {
            name: name.into(),
            inputs: vec![Role::Data; graph.inputs().len()],
            outputs: vec![Role::Data; graph.outputs().len()],
            blocks,
            dims: HashMap::new(),
            parts: Vec::new(),
            short_rope: None,
            outside_gathers: Vec::new(),
            graph,
        }
    }

    /// The name that a file knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The inputs, in calling order.
    pub fn inputs(&self) -> impl Iterator<Item = (Role, NodeId)> {
        let ids = self.graph.inputs().iter().copied();
        self.inputs.iter().copied().zip(ids)
    }

    /// The outputs, in calling order.
    pub fn outputs(&self) -> impl Iterator<Item = (Role, NodeId)> {
        let ids = self.graph.outputs().iter().copied();
        self.outputs.iter().copied().zip(ids)
    }

    /// The first input with this role.
    pub fn input(&self, role: Role) -> Option<NodeId> {
        self.inputs().find(|it| it.0 == role).map(|it| it.1)
    }

    /// The outputs that the caller wants, as opposed to the state for the next call.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        let results = self.outputs().filter(|(role, _)| role.state().is_none());
        results.map(|(_, id)| id)
    }

    /// The blocks, in the order in which they run.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The axis of the input `id` that has the size `dim`.
    pub fn axis(&self, id: NodeId, dim: Dim) -> Option<usize> {
        let dims = self.dims.get(&self.graph[id].name)?;
        dims.iter().position(|&it| it == dim)
    }

    /// The values of [`Role::Positions`] for a short text, if they differ from a long one's.
    pub fn short_rope(&self) -> Option<ShortRope> {
        self.short_rope
    }

    /// The same network with the graph that a pass made of this one's.
    pub fn with_graph(&self, graph: Graph) -> Result<Self, Error> {
        let counts = (graph.inputs().len(), graph.outputs().len());
        if counts != (self.inputs.len(), self.outputs.len()) {
            return Err(Error::Mismatch(problem!(
                "the new graph of the network `", &self.name, "` has other inputs or outputs";
                "keep them, in their order, through every pass"
            )));
        }
        Ok(self.described(graph, self.outputs.clone()))
    }

    /// The same weights and encodings as the method `name`, with other `sizes`. With none, the
    /// shapes stay.
    pub fn resized(&self, name: &str, sizes: &Sizes) -> Result<Self, Error> {
        let old = &self.graph;
        let mut g = Builder::new(name);
        // Nothing stands for the inner nodes of a part, and nothing outside it reads them.
        let mut new_ids: Vec<Option<NodeId>> = Vec::with_capacity(old.len());
        let renewed = |new_ids: &[Option<NodeId>], ids: &[NodeId]| {
            let found: Option<Vec<_>> = ids.iter().map(|id| new_ids[id.index()]).collect();
            found.ok_or_else(|| Error::Mismatch(problem!("`{name}` reads the inside of a part")))
        };
        let mut is_rebuilt = vec![false; self.parts.len()];
        for (_, node) in old.nodes() {
            if let Some(index) = self.parts.iter().position(|it| it.holds(&node.name)) {
                if !std::mem::replace(&mut is_rebuilt[index], true) {
                    self.parts[index].rebuild(&mut g, old)?;
                }
                new_ids.push(g.graph().find(&node.name));
                continue;
            }
            let inputs = renewed(&new_ids, &node.inputs)?;
            let mut node = node.clone();
            let dims = self.dims.get(&node.name).filter(|_| !sizes.is_empty());
            if let Some(dims) = dims {
                node.ty.shape = Dim::shape(dims, sizes)?;
            }
            let states_its_shape = dims.is_some() || matches!(node.op, Op::Input | Op::Reshape);
            new_ids.push(Some(match states_its_shape {
                true => g.copy(&node, &inputs)?,
                false => g.apply_as(&node.name, node.op, &inputs, node.ty.element)?,
            }));
        }
        self.with_graph(g.finish(&renewed(&new_ids, old.outputs())?)?)
    }

    /// As much of the network as gives the nodes with these names. It takes the same inputs.
    pub fn exposing(&self, names: &[String]) -> Result<Self, Error> {
        let mut g = Builder::new(self.graph.name());
        for (_, node) in self.graph.nodes() {
            g.copy(node, &node.inputs)?;
        }
        let find = |name: &String| {
            let missing = || Error::Mismatch(problem!("the network has no node `{name}`"));
            self.graph.find(name).ok_or_else(missing)
        };
        let outputs = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let graph = passes::remove_dead_code(&g.finish(&outputs)?)?;
        Ok(self.described(graph, vec![Role::Data; names.len()]))
    }

    /// The network in the shape of each of `methods`, ready to be lowered.
    pub(crate) fn shaped_as(&self, methods: &[Method]) -> Result<Vec<Self>, Error> {
        let shape = |method: &Method| {
            let resized = self.resized(&method.name, &method.sizes)?;
            self.with_graph(passes::remove_float_converts(&resized.graph)?)
        };
        methods.iter().map(shape).collect()
    }

    /// How the graph is called, as a manifest stores it.
    pub(crate) fn roles(&self) -> MethodRoles {
        let name = self.graph.name();
        let mut roles = MethodRoles::new(name, self.inputs.clone(), self.outputs.clone());
        roles.network.clone_from(&self.name);
        roles.short_rope = self.short_rope;
        roles
    }

    /// Each block with the positions of its nodes in the graph.
    pub(crate) fn spans(&self) -> Vec<(&Block, Range<usize>)> {
        let mut start = 0;
        let mut spans = Vec::new();
        for block in &self.blocks {
            let last = self.graph.find(&block.end);
            let end = last.map_or(start, |id| id.index() + 1).max(start);
            spans.push((block, start..end));
            start = end;
        }
        if let Some((_, nodes)) = spans.last_mut() {
            nodes.end = self.graph.len();
        }
        spans
    }

    pub(crate) fn outside_gathers(&self) -> &[String] {
        &self.outside_gathers
    }

    /// The last block that writes state, if whole layers follow it that only the results need.
    pub(crate) fn last_stateful_block(&self) -> Option<usize> {
        let state = self.outputs().filter(|(role, _)| role.state().is_some());
        let last_node = state.map(|(_, id)| id.index()).max()?;
        let block = self
            .spans()
            .iter()
            .position(|it| it.1.contains(&last_node))?;
        let mut later = self.blocks[block + 1..].iter();
        later
            .any(|it| matches!(it.kind, BlockKind::Attention { .. }))
            .then_some(block)
    }

    pub(crate) fn layers(&self) -> Vec<Layer<'_>> {
        let mut layers: Vec<Layer> = Vec::new();
        for (block, mut nodes) in self.spans() {
            if let Some(same) = layers.pop_if(|it| it.block.layer == block.layer) {
                nodes.start = same.nodes.start;
            }
            layers.push(Layer { block, nodes });
        }
        layers
    }

    /// The weights and embedding tables that the nodes at these positions read.
    pub(crate) fn weights(&self, nodes: Range<usize>) -> impl Iterator<Item = Weight<'_>> {
        let is_embedding = |node: &Node| {
            let mut kinds = self.blocks.iter().map(|block| &block.kind);
            kinds
                .any(|kind| matches!(kind, BlockKind::Embedding { gather } if *gather == node.name))
        };
        let inside = self.graph.nodes().take(nodes.end).skip(nodes.start);
        inside.filter_map(move |(_, user)| {
            let (operand, is_table) = match user.op {
                Op::Linear | Op::Conv2d { .. } => (1, false),
                Op::Gather if is_embedding(user) || self.outside_gathers.contains(&user.name) => {
                    (0, true)
                }
                _ => return None,
            };
            let ty = &self.graph[user.inputs[operand]].ty;
            Some(Weight { user, ty, is_table })
        })
    }

    pub(crate) fn all_weights(&self) -> impl Iterator<Item = Weight<'_>> {
        self.weights(0..self.graph.len())
    }

    fn described(&self, graph: Graph, outputs: Vec<Role>) -> Self {
        Self {
            name: self.name.clone(),
            graph,
            inputs: self.inputs.clone(),
            outputs,
            blocks: self.blocks.clone(),
            dims: self.dims.clone(),
            parts: self.parts.clone(),
            short_rope: self.short_rope,
            outside_gathers: self.outside_gathers.clone(),
        }
    }
}

/// The bytes that a device needs besides the weights: one copy of the state, and each method's
/// other inputs and its outputs.
pub(crate) fn working_bytes(methods: &[Network]) -> u64 {
    let mut state = 0;
    let mut others = 0;
    for method in methods {
        let bytes = |(_, id): (_, NodeId)| method.graph()[id].ty.byte_size();
        let own_state = method.inputs().filter(|(role, _)| role.state().is_some());
        let own_state: u64 = own_state.map(bytes).sum();
        let all: u64 = method.inputs().chain(method.outputs()).map(bytes).sum();
        state = own_state.max(state);
        others += all - own_state;
    }
    state + others
}
