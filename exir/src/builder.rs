//! Builds graphs, inferring and checking each node's type as it is added.

use std::collections::HashMap;

use crate::{
    BinaryOp, Composite, Constant, Element, Error, Graph, Node, NodeId, Op, PadMode, ReduceKind,
    TensorType, UnaryOp, infer,
};

/// Far above any real tensor, and small enough that byte counts cannot overflow.
const MAX_ELEMENTS: u64 = 1 << 40;
const MAX_RANK: usize = 8;

/// Makes a [`Graph`]. A mistake is reported by the call that makes it, with the node's name.
///
/// Every node gets a name, which [`scoped`](Self::scoped) prefixes.
#[derive(Debug)]
pub struct Builder {
    graph: Graph,
    scope: String,
}

impl Builder {
    /// Starts an empty graph for the method `name`.
    pub fn new(name: &str) -> Self {
        let graph = Graph {
            name: name.to_owned(),
            nodes: Vec::new(),
            ids: HashMap::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        Self {
            graph,
            scope: String::new(),
        }
    }

    /// The nodes so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The shape of a node added earlier.
    pub fn shape(&self, id: NodeId) -> &[usize] {
        &self.graph[id].ty.shape
    }

    /// Runs `build` with `scope` and a dot in front of every new name.
    pub fn scoped<T>(&mut self, scope: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.scope.len();
        self.scope.extend([scope, "."]);
        let result = build(self);
        self.scope.truncate(outer);
        result
    }

    /// Ends the graph with these results.
    pub fn finish(mut self, outputs: &[NodeId]) -> Result<Graph, Error> {
        self.input_types("outputs", outputs)?;
        self.graph.outputs = outputs.to_vec();
        Ok(self.graph)
    }

    /// Adds a node whose type is given in full, and checks that type.
    pub fn typed(
        &mut self,
        name: &str,
        op: Op,
        inputs: &[NodeId],
        ty: TensorType,
    ) -> Result<NodeId, Error> {
        let name = format!("{}{name}", self.scope);
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_.".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_name_byte) || self.graph.ids.contains_key(&name)
        {
            return Err(Error::BadName { name });
        }
        let types = self.input_types(&name, inputs)?;
        check_type(&op, &types, &ty).map_err(|reason| ill_typed(&name, &op, &types, reason))?;
        let id = NodeId(self.graph.len() as u32);
        if op == Op::Input {
            self.graph.inputs.push(id);
        }
        self.graph.ids.insert(name.clone(), id);
        self.graph.nodes.push(Node {
            name,
            op,
            inputs: inputs.to_vec(),
            ty,
        });
        Ok(id)
    }

    /// Adds a node with an inferred shape and the given element type.
    pub fn apply_as(
        &mut self,
        name: &str,
        op: Op,
        inputs: &[NodeId],
        element: Element,
    ) -> Result<NodeId, Error> {
        let full_name = format!("{}{name}", self.scope);
        let types = self.input_types(&full_name, inputs)?;
        let shape = infer::output_shape(&op, &types, &[])
            .map_err(|reason| ill_typed(&full_name, &op, &types, reason))?;
        self.typed(name, op, inputs, TensorType::new(element, shape))
    }

    /// Adds a node with an inferred shape and the element type of its first input.
    pub fn apply(&mut self, name: &str, op: Op, inputs: &[NodeId]) -> Result<NodeId, Error> {
        let element = self.first_element(name, inputs)?;
        self.apply_as(name, op, inputs, element)
    }

    /// Adds a node of another graph unchanged, reading `inputs`.
    pub fn copy(&mut self, node: &Node, inputs: &[NodeId]) -> Result<NodeId, Error> {
        self.typed(&node.name, node.op.clone(), inputs, node.ty.clone())
    }

    /// Adds the next argument.
    pub fn input(
        &mut self,
        name: &str,
        element: Element,
        shape: &[usize],
    ) -> Result<NodeId, Error> {
        self.typed(name, Op::Input, &[], TensorType::new(element, shape))
    }

    /// Adds a constant.
    pub fn constant(&mut self, name: &str, constant: Constant) -> Result<NodeId, Error> {
        let ty = constant.ty().clone();
        self.typed(name, Op::Constant(constant), &[], ty)
    }

    /// Adds [`Op::Linear`], and its weight as the constant `<name>.weight`.
    pub fn linear(&mut self, name: &str, x: NodeId, weight: Constant) -> Result<NodeId, Error> {
        let weight = self.constant(&format!("{name}.weight"), weight)?;
        self.apply(name, Op::Linear, &[x, weight])
    }

    /// Adds [`Op::Gather`], and its table as the constant `<name>.table`.
    pub fn gather(&mut self, name: &str, table: Constant, rows: NodeId) -> Result<NodeId, Error> {
        let table = self.constant(&format!("{name}.table"), table)?;
        self.apply(name, Op::Gather, &[table, rows])
    }

    /// Adds [`Op::RmsNorm`], and its weight as the constant `<name>.weight`.
    pub fn rms_norm(
        &mut self,
        name: &str,
        x: NodeId,
        weight: Constant,
        epsilon: f32,
    ) -> Result<NodeId, Error> {
        let weight = self.constant(&format!("{name}.weight"), weight)?;
        self.apply(name, Op::RmsNorm { epsilon }, &[x, weight])
    }

    /// Adds [`Op::LayerNorm`], with the constants `<name>.weight` and `<name>.bias`.
    pub fn layer_norm(
        &mut self,
        name: &str,
        x: NodeId,
        weight: Constant,
        bias: Constant,
        epsilon: f32,
    ) -> Result<NodeId, Error> {
        let weight = self.constant(&format!("{name}.weight"), weight)?;
        let bias = self.constant(&format!("{name}.bias"), bias)?;
        self.apply(name, Op::LayerNorm { epsilon }, &[x, weight, bias])
    }

    /// Adds [`Op::Reduce`].
    pub fn reduce(
        &mut self,
        name: &str,
        kind: ReduceKind,
        x: NodeId,
        axes: &[usize],
    ) -> Result<NodeId, Error> {
        let axes = axes.to_vec();
        self.apply(name, Op::Reduce { kind, axes }, &[x])
    }

    /// Adds [`Op::Pad`].
    pub fn pad(
        &mut self,
        name: &str,
        mode: PadMode,
        x: NodeId,
        widths: &[[usize; 2]],
    ) -> Result<NodeId, Error> {
        let widths = widths.to_vec();
        self.apply(name, Op::Pad { mode, widths }, &[x])
    }

    /// Adds [`Op::Composite`] of one input, with a result of type `element`.
    pub fn composite(
        &mut self,
        name: &str,
        composite: Composite,
        x: NodeId,
        element: Element,
    ) -> Result<NodeId, Error> {
        self.apply_as(name, Op::Composite(composite), &[x], element)
    }

    /// Adds `a + b`.
    pub fn add(&mut self, name: &str, a: NodeId, b: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Add), &[a, b])
    }

    /// Adds `a - b`.
    pub fn sub(&mut self, name: &str, a: NodeId, b: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Sub), &[a, b])
    }

    /// Adds `a * b`.
    pub fn mul(&mut self, name: &str, a: NodeId, b: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Mul), &[a, b])
    }

    /// Adds `a / b`.
    pub fn div(&mut self, name: &str, a: NodeId, b: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Div), &[a, b])
    }

    /// Adds [`UnaryOp::Exp`].
    pub fn exp(&mut self, name: &str, x: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Unary(UnaryOp::Exp), &[x])
    }

    /// Adds [`UnaryOp::Sigmoid`].
    pub fn sigmoid(&mut self, name: &str, x: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Unary(UnaryOp::Sigmoid), &[x])
    }

    /// Adds [`Op::Reshape`].
    pub fn reshape(&mut self, name: &str, x: NodeId, shape: &[usize]) -> Result<NodeId, Error> {
        let element = self.first_element(name, &[x])?;
        self.typed(name, Op::Reshape, &[x], TensorType::new(element, shape))
    }

    /// Adds [`Op::Transpose`].
    pub fn transpose(
        &mut self,
        name: &str,
        x: NodeId,
        permutation: &[usize],
    ) -> Result<NodeId, Error> {
        self.apply(
            name,
            Op::Transpose {
                permutation: permutation.to_vec(),
            },
            &[x],
        )
    }

    /// Adds [`Op::Slice`].
    pub fn slice(
        &mut self,
        name: &str,
        x: NodeId,
        axis: usize,
        range: std::ops::Range<usize>,
    ) -> Result<NodeId, Error> {
        self.apply(
            name,
            Op::Slice {
                axis,
                start: range.start,
                end: range.end,
            },
            &[x],
        )
    }

    /// Adds [`Op::Concat`].
    pub fn concat(&mut self, name: &str, parts: &[NodeId], axis: usize) -> Result<NodeId, Error> {
        self.apply(name, Op::Concat { axis }, parts)
    }

    fn first_element(&self, name: &str, inputs: &[NodeId]) -> Result<Element, Error> {
        Ok(self
            .input_types(name, inputs)?
            .first()
            .map_or(Element::F32, |ty| ty.element))
    }

    fn input_types(&self, name: &str, inputs: &[NodeId]) -> Result<Vec<&TensorType>, Error> {
        let types = inputs
            .iter()
            .map(|id| self.graph.nodes.get(id.index()).map(|node| &node.ty));
        types
            .collect::<Option<_>>()
            .ok_or_else(|| Error::ForeignNode {
                name: name.to_owned(),
            })
    }
}

/// Checks that `op` on these inputs gives exactly `ty`.
pub(crate) fn check_type(
    op: &Op,
    inputs: &[&TensorType],
    ty: &TensorType,
) -> Result<(), &'static str> {
    // Empty axes count as one, so that no partial product of the sizes can overflow either.
    let extent = ty.shape.iter().fold(1_u64, |count, &size| {
        count.saturating_mul(size.max(1) as u64)
    });
    if extent > MAX_ELEMENTS || ty.shape.len() > MAX_RANK {
        return Err("the output has more than 2^40 elements or 8 axes");
    }
    if infer::output_shape(op, inputs, &ty.shape)? != ty.shape {
        return Err("the stated shape differs from the inferred one");
    }
    infer::check_elements(op, inputs, ty.element)
}

pub(crate) fn ill_typed(
    name: &str,
    op: &Op,
    inputs: &[&TensorType],
    reason: &'static str,
) -> Error {
    let inputs = inputs.iter().map(|&ty| ty.clone()).collect();
    Error::IllTyped {
        name: name.to_owned(),
        op: op.name(),
        inputs,
        reason,
    }
}
