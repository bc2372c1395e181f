//! Builds the graph from operations on PyTorch's tensors, and computes what is constant.

mod arithmetic;
mod layout;
mod logic;
mod movement;
mod products;

use std::collections::HashMap;
use std::sync::Arc;

use ptero_exir::{self as exir, Builder, Constant, Element, Graph, NodeId, Op, TensorType};

use crate::archive::Kind;
use crate::error::{MISFIT, Result, require};
use crate::limits::{MAX_FOLDED_ELEMENTS, MAX_NODES, checked_count};
pub use layout::{broadcast_shape, matching_runs};
pub use logic::{Comparison, Masking};

/// A constant this large is moved only when it is loaded, so that no copy of it is held.
const LAZY_ELEMENTS: u64 = 1 << 14;
/// The most lazy constants that load one another.
const MAX_LAZY_DEPTH: usize = 8;

/// A tensor as PyTorch sees it. Its node may hold the axes in another order, and only one copy
/// along an expanded axis. So a transpose costs nothing until an operator needs a certain order,
/// and an image stays channels-last from one convolution to the next.
#[derive(Clone, Debug)]
pub struct Tensor {
    node: NodeId,
    /// For each axis, the node's axis that holds it.
    axes: Vec<usize>,
    pub shape: Vec<usize>,
    /// What its values are known to be. Floats that were made from booleans are still 0 or 1.
    pub kind: Kind,
    /// Whether PyTorch's type for it is `bool`.
    pub holds_booleans: bool,
    /// With this, the node holds indices, and each element is this table's entry for its index.
    lookup: Option<Arc<[f32]>>,
}

impl Tensor {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// The same values in a type of PyTorch's that holds this `kind`.
    pub fn typed_as(self, kind: Kind) -> Self {
        Self {
            kind: self.kind.min(kind),
            holds_booleans: kind == Kind::Boolean,
            ..self
        }
    }

    /// The shape, if it has `N` axes.
    pub fn sizes<const N: usize>(&self) -> Result<[usize; N]> {
        Ok(self.shape[..].try_into().map_err(|_| MISFIT)?)
    }

    /// The axis with this number, which counts from the end if it is negative.
    pub fn axis(&self, number: i64) -> Result<usize> {
        position(number, self.rank())
    }
}

/// One of `count` places, which counts from the end if it is negative.
pub fn position(number: i64, count: usize) -> Result<usize> {
    let from_start = if number < 0 {
        number + count as i64
    } else {
        number
    };
    let found = usize::try_from(from_start).ok().filter(|&it| it < count);
    Ok(found.ok_or("an axis or an index is out of range")?)
}

pub struct Emitter {
    builder: Builder,
    /// What new nodes are named after, and how many have been.
    scope: String,
    in_scope: usize,
    /// Each node's position in the program.
    origins: Vec<usize>,
    origin: usize,
    /// Nodes by what they compute.
    computed: HashMap<String, NodeId>,
    lazy_depths: HashMap<NodeId, usize>,
    folded_elements: u64,
    /// What the current node's result is for.
    pub masking: Masking,
    /// What stands for the huge number of a mask.
    mask_depth: f32,
    pub has_masks: bool,
}

impl Emitter {
    pub fn new(method: &str, mask_depth: f32) -> Self {
        Self {
            builder: Builder::new(method),
            scope: String::new(),
            in_scope: 0,
            origins: Vec::new(),
            origin: 0,
            computed: HashMap::new(),
            lazy_depths: HashMap::new(),
            folded_elements: 0,
            masking: Masking::None,
            mask_depth,
            has_masks: false,
        }
    }

    /// Names the next nodes after `scope`, and notes `origin` for each.
    pub fn enter(&mut self, scope: &str, origin: usize) {
        let is_foreign = |it: char| !it.is_ascii_alphanumeric() && it != '.';
        self.scope = format!("{:.200}", scope.replace(is_foreign, "_"));
        self.in_scope = 0;
        self.origin = origin;
    }

    /// The graph with these results, and the origin of each node.
    pub fn finish(mut self, results: &[Tensor]) -> Result<(Graph, Vec<usize>)> {
        let mut outputs = Vec::new();
        for result in results {
            require(result.count() > 0, "an output is empty")?;
            let node = self.plain(result)?;
            // An output is computed, and is no other output.
            let ty = self.builder.graph()[node].ty.clone();
            let is_taken = outputs.contains(&node) || self.builder.graph()[node].inputs.is_empty();
            outputs.push(match is_taken {
                true => self.add_node(Op::Reshape, &[node], Some(ty))?,
                false => node,
            });
        }
        Ok((self.builder.finish(&outputs)?, self.origins))
    }

    /// Adds an input. With `rows`, it holds indices into a table of so many.
    pub fn input(&mut self, shape: &[usize], rows: Option<usize>) -> Result<Tensor> {
        let element = rows.map_or(Element::F32, |_| Element::I32);
        let node = self.add_node(Op::Input, &[], Some(TensorType::new(element, shape)))?;
        Ok(Tensor {
            lookup: rows.map(|rows| (0..rows).map(|row| row as f32).collect()),
            ..self.tensor(node)
        })
    }

    pub fn stored(&mut self, constant: Constant) -> Result<Tensor> {
        let node = self.add_constant(constant)?;
        Ok(self.tensor(node))
    }

    /// A constant whose elements are `value` of their position.
    pub fn constant(&mut self, shape: &[usize], value: impl FnMut(usize) -> f32) -> Result<Tensor> {
        let values = (0..self.spend(shape)?).map(value).collect();
        self.stored(Constant::new(exir::Tensor::from_f32(shape, values)?))
    }

    pub fn scalar(&mut self, value: f32) -> Result<Tensor> {
        let kind = if value.fract() == 0.0 {
            Kind::Integer
        } else {
            Kind::Real
        };
        Ok(self.constant(&[], |_| value)?.with_kind(kind))
    }

    pub fn filled(&mut self, shape: &[usize], value: f32) -> Result<Tensor> {
        let scalar = self.scalar(value)?;
        self.expand(&scalar, shape)
    }

    pub fn is_constant(&self, x: &Tensor) -> bool {
        self.builder.graph()[x.node].constant().is_some()
    }

    /// The elements of a constant. `what` names it, in case it is none.
    pub fn values(&mut self, x: &Tensor, what: &str) -> Result<Vec<f32>> {
        require(
            self.is_constant(x),
            &format!("its {what} must not depend on the inputs"),
        )?;
        let node = self.plain(x)?;
        self.load(node)
    }

    /// The one value of all elements, if `x` is such a constant.
    pub fn uniform(&self, x: &Tensor) -> Result<Option<f32>> {
        if !self.is_constant(x) {
            return Ok(None);
        }
        let values = self.load(x.node)?;
        let first = values.first().copied();
        Ok(first.filter(|first| values.iter().all(|value| value == first)))
    }

    /// Applies `op`, whose first operand has its axes in this `order`, as its result then has.
    pub fn apply_in(&mut self, op: Op, operands: &[NodeId], order: &[usize]) -> Result<Tensor> {
        let node = self.apply(op, operands, None)?;
        Ok(self.tensor_in(node, order))
    }

    fn load(&self, node: NodeId) -> Result<Vec<f32>> {
        let constant = self.builder.graph()[node].constant();
        Ok(constant.ok_or(MISFIT)?.load_real()?)
    }

    fn tensor(&self, node: NodeId) -> Tensor {
        self.tensor_in(node, &Vec::from_iter(0..self.builder.shape(node).len()))
    }

    /// The tensor whose axis `order[i]` is the node's axis `i`.
    fn tensor_in(&self, node: NodeId, order: &[usize]) -> Tensor {
        let axes = layout::inverse(order);
        Tensor {
            node,
            shape: axes
                .iter()
                .map(|&it| self.builder.shape(node)[it])
                .collect(),
            axes,
            kind: Kind::Real,
            holds_booleans: false,
            lookup: None,
        }
    }

    /// Counts a new constant against the limits, and gives its number of elements.
    fn spend(&mut self, shape: &[usize]) -> Result<usize> {
        let count = checked_count(shape).ok_or("a constant has more than 2^28 elements")?;
        self.folded_elements += count as u64;
        require(
            self.folded_elements <= MAX_FOLDED_ELEMENTS,
            "the program computes more than 2^30 constant elements",
        )?;
        Ok(count)
    }

    /// Adds `op`, or its result if that is constant. Only a reshape states its `shape`.
    fn apply(&mut self, op: Op, operands: &[NodeId], shape: Option<&[usize]>) -> Result<NodeId> {
        let key = format!("{op:?}{operands:?}{shape:?}");
        if let Some(&known) = self.computed.get(&key) {
            return Ok(known);
        }
        let element = self.builder.graph()[operands[0]].ty.element;
        let ty = shape.map(|shape| TensorType::new(element, shape));
        let mut id = self.add_node(op, operands, ty)?;
        let graph = self.builder.graph();
        let constants = operands.iter().map(|&it| graph[it].constant().cloned());
        if let Some(constants) = constants.collect() {
            id = self.fold(graph[id].clone(), constants)?;
        }
        self.computed.insert(key, id);
        Ok(id)
    }

    fn fold(&mut self, node: exir::Node, operands: Vec<Constant>) -> Result<NodeId> {
        let ty = node.ty.clone();
        let depth = self.lazy_depths.get(&node.inputs[0]).map_or(1, |it| it + 1);
        let is_lazy = matches!(node.op, Op::Reshape | Op::Transpose { .. })
            && ty.element_count() >= LAZY_ELEMENTS
            && depth <= MAX_LAZY_DEPTH;
        let compute = move || {
            let loaded = operands.iter().map(Constant::load);
            let loaded = loaded.collect::<Result<Vec<_>, _>>()?;
            exir::evaluate(&node, &Vec::from_iter(loaded.iter().map(Arc::as_ref)))
        };
        if !is_lazy {
            self.spend(&ty.shape)?;
            return self.add_constant(Constant::new(compute()?));
        }
        let id = self.add_constant(Constant::lazy(ty, compute))?;
        self.lazy_depths.insert(id, depth);
        Ok(id)
    }

    fn add_constant(&mut self, constant: Constant) -> Result<NodeId> {
        let ty = constant.ty().clone();
        self.add_node(Op::Constant(constant), &[], Some(ty))
    }

    fn add_node(&mut self, op: Op, operands: &[NodeId], ty: Option<TensorType>) -> Result<NodeId> {
        require(
            self.builder.graph().len() < MAX_NODES,
            "the graph has more than 200,000 nodes",
        )?;
        let name = self.next_name(&op);
        let id = match ty {
            Some(ty) => self.builder.typed(&name, op, operands, ty)?,
            None => self.builder.apply(&name, op, operands)?,
        };
        self.origins.push(self.origin);
        checked_count(self.builder.shape(id)).ok_or("a tensor has more than 2^28 elements")?;
        Ok(id)
    }

    /// An input, or the operator with the weights, has the scope's own name, which recipes use.
    fn next_name(&mut self, op: &Op) -> String {
        let mut name = self.scope.clone();
        let is_main = matches!(op, Op::Input | Op::Linear | Op::Conv2d { .. });
        let mut is_free = is_main && !name.is_empty();
        while !is_free || self.builder.graph().find(&name).is_some() {
            self.in_scope += 1;
            name = format!("{}.{}{}", self.scope, op.name(), self.in_scope);
            is_free = true;
        }
        name
    }
}
