//! Spells each exir operator with QNN's operators.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ops::Range;

use ptero_exir::{
    BinaryOp, Constant, Element, Graph, Lattice, NodeId, Op, PoolKind, ReduceKind, Tensor,
    TensorType, UnaryOp,
};

use super::Options;
use super::fused::Fused;
use super::tensors::{activation_type, constant_bytes};
use crate::api::builder::{GraphBuilder, Param, Role, TensorId};
use crate::sys::data_type;
use crate::{Error, Result};

/// The name that ExecuTorch's runtime needs for the graph's output number `index`.
pub fn output_name(graph: &Graph, index: usize) -> String {
    format!(
        "output_{index}_{}",
        plain_name(graph, graph.outputs()[index])
    )
}

/// The runtime takes a tensor with `mutbuf_` in its name for a buffer of its own.
fn plain_name(graph: &Graph, id: NodeId) -> String {
    graph[id].name.replace("mutbuf_", "mutbuf.")
}

/// One QNN operator, without its output.
pub(super) struct Call {
    kind: &'static CStr,
    inputs: Vec<TensorId>,
    params: Vec<(&'static CStr, Param)>,
}

impl Call {
    pub fn new(kind: &'static CStr, inputs: &[TensorId]) -> Self {
        Self {
            kind,
            inputs: inputs.to_vec(),
            params: Vec::new(),
        }
    }

    pub fn with(mut self, key: &'static CStr, value: Param) -> Self {
        self.params.push((key, value));
        self
    }
}

pub struct Lowering<'a, 'b> {
    pub(super) graph: &'a Graph,
    pub(super) builder: &'a mut GraphBuilder<'b>,
    values: HashMap<NodeId, TensorId>,
    /// Values with the further inputs that a lattice needs.
    pub(super) widened: HashMap<(NodeId, Lattice), TensorId>,
    pub(super) options: &'a Options,
}

impl<'a, 'b> Lowering<'a, 'b> {
    pub fn new(graph: &'a Graph, builder: &'a mut GraphBuilder<'b>, options: &'a Options) -> Self {
        Self {
            graph,
            builder,
            values: HashMap::new(),
            widened: HashMap::new(),
            options,
        }
    }

    /// Adds the inputs, and every node that an output needs.
    pub fn whole_graph(mut self) -> Result<()> {
        let graph = self.graph;
        for (index, &id) in graph.inputs().iter().enumerate() {
            let name = format!("input_{index}_{}", plain_name(graph, id));
            let tensor = self.builder.tensor(
                &name,
                activation_type(graph[id].ty.element, &graph[id].ty.shape),
                Role::Input,
            )?;
            self.values.insert(id, tensor);
        }
        let mut is_needed = vec![false; graph.len()];
        graph
            .outputs()
            .iter()
            .for_each(|id| is_needed[id.index()] = true);
        for (id, node) in graph.nodes().rev() {
            if is_needed[id.index()] {
                let fused = Fused::ending_at(graph, id);
                let inputs = fused.as_ref().map_or(&node.inputs, |it| &it.inputs);
                inputs
                    .iter()
                    .for_each(|input| is_needed[input.index()] = true);
            }
        }
        for (id, node) in graph.nodes() {
            if is_needed[id.index()] && !matches!(node.op, Op::Input | Op::Constant(_)) {
                self.node(id).map_err(|error| match error {
                    Error::Call(call) => refusal(graph, id, call.to_string()),
                    other => other,
                })?;
            }
        }
        Ok(())
    }

    pub fn node(&mut self, id: NodeId) -> Result<()> {
        let node = &self.graph[id];
        let element = node.ty.element;
        let shape = &node.ty.shape;
        let last_axis = shape.len().max(1) - 1;
        let call = match &node.op {
            Op::Input | Op::Constant(_) => return Ok(()),
            Op::Linear => self.linear(id)?,
            Op::Conv2d { stride, padding } => {
                let x = self.value(node.inputs[0])?;
                self.convolution(id, x, self.elements(id), None, *stride, *padding)?
            }
            Op::Pool {
                kind,
                window,
                stride,
            } => {
                let kind = if *kind == PoolKind::Max {
                    c"PoolMax2d"
                } else {
                    c"PoolAvg2d"
                };
                self.on_inputs(kind, id)?
                    .with(c"filter_size", Param::list(*window))
                    .with(c"stride", Param::list(*stride))
                    .with(c"pad_amount", Param::matrix(data_type::U32, 2, [0; 4]))
            }
            Op::Reduce { kind, axes } => {
                let kind = match kind {
                    ReduceKind::Sum => c"ReduceSum",
                    ReduceKind::Mean => c"ReduceMean",
                    ReduceKind::Max => c"ReduceMax",
                    ReduceKind::Min => c"ReduceMin",
                };
                self.on_inputs(kind, id)?
                    .with(c"axes", Param::list(axes.clone()))
                    .with(c"keep_dims", Param::Bool(true))
            }
            Op::MatMul => self.matmul(id)?,
            Op::Binary(BinaryOp::Add) if self.corrects_an_exact_sum(id) => {
                Call::new(c"Reshape", &[self.value(node.inputs[0])?])
            }
            Op::Binary(BinaryOp::Add) => self.on_inputs(c"ElementWiseAdd", id)?,
            Op::Binary(BinaryOp::Sub) => self.on_inputs(c"ElementWiseSubtract", id)?,
            Op::Binary(BinaryOp::Mul) => self.on_inputs(c"ElementWiseMultiply", id)?,
            Op::Binary(BinaryOp::Div) => self.on_inputs(c"ElementWiseDivide", id)?,
            Op::Unary(op) => self.on_inputs(unary(*op), id)?,
            Op::Softmax => self
                .on_inputs(c"Softmax", id)?
                .with(c"axis", Param::U32(last_axis as u32)),
            Op::RmsNorm { epsilon } => self.norm(id, c"RmsNorm", *epsilon)?,
            Op::LayerNorm { epsilon } => self.norm(id, c"LayerNorm", *epsilon)?,
            Op::Gather => self.on_inputs(c"Gather", id)?.with(c"axis", Param::I32(0)),
            Op::Reshape => self.on_inputs(c"Reshape", id)?,
            Op::Transpose { permutation } => self
                .on_inputs(c"Transpose", id)?
                .with(c"perm", Param::list(permutation.clone())),
            Op::Slice { axis, start, end } => {
                slice(self.value(node.inputs[0])?, shape, *axis, *start..*end)
            }
            Op::Concat { .. } if node.inputs.len() == 1 => self.on_inputs(c"Reshape", id)?,
            Op::Concat { axis } => self
                .on_inputs(c"Concat", id)?
                .with(c"axis", Param::U32(*axis as u32)),
            Op::Pad { mode, widths } => self.pad(id, *mode, widths)?,
            Op::Convert => {
                let from = self.graph[node.inputs[0]].ty.element;
                match Fused::ending_at(self.graph, id) {
                    Some(fused) => self.fused(id, &fused)?,
                    None => self.on_inputs(conversion(from, element), id)?,
                }
            }
            Op::Composite(composite) => self.composite(id, *composite)?,
        };
        let (name, role) = match self.graph.outputs().iter().position(|output| *output == id) {
            Some(index) => (output_name(self.graph, index), Role::Output),
            None => (format!("{}:0", node.name), Role::Internal),
        };
        let output = self
            .builder
            .tensor(&name, activation_type(element, shape), role)?;
        self.builder
            .operator(&node.name, call.kind, &call.inputs, call.params, output)?;
        self.values.insert(id, output);
        Ok(())
    }

    /// Heads that share a group become more rows of one product, so the group is never repeated.
    fn matmul(&mut self, id: NodeId) -> Result<Call> {
        let node = &self.graph[id];
        let (a, b) = (node.inputs[0], node.inputs[1]);
        let heads_axis = node.ty.shape.len().checked_sub(3);
        let groups = |axis| self.graph[b].ty.shape[axis];
        let Some((axis, groups)) = heads_axis
            .map(|axis| (axis, groups(axis)))
            .filter(|&(axis, groups)| groups != node.ty.shape[axis])
        else {
            return self.on_inputs(c"MatMul", id);
        };
        let stacked = |shape: &[usize]| {
            [
                &shape[..axis],
                &[
                    groups,
                    shape[axis] / groups * shape[axis + 1],
                    shape[axis + 2],
                ],
            ]
            .concat()
        };
        let operands = [
            self.reshaped(id, a, &stacked(&self.graph[a].ty.shape))?,
            self.value(b)?,
        ];
        let product = self.step(
            id,
            "grouped",
            Call::new(c"MatMul", &operands),
            node.ty.element,
            &stacked(&node.ty.shape),
        )?;
        Ok(Call::new(c"Reshape", &[product]))
    }

    pub(super) fn on_inputs(&mut self, kind: &'static CStr, id: NodeId) -> Result<Call> {
        let inputs = self.graph[id].inputs.iter().map(|input| self.value(*input));
        Ok(Call::new(kind, &inputs.collect::<Result<Vec<_>>>()?))
    }

    pub(super) fn reshaped(
        &mut self,
        user: NodeId,
        x: NodeId,
        shape: &[usize],
    ) -> Result<TensorId> {
        let call = Call::new(c"Reshape", &[self.value(x)?]);
        self.step(user, "rows", call, self.graph[x].ty.element, shape)
    }

    /// Adds an operator on the way to node `id`.
    pub(super) fn step(
        &mut self,
        id: NodeId,
        label: &str,
        call: Call,
        element: Element,
        shape: &[usize],
    ) -> Result<TensorId> {
        let ty = activation_type(element, shape);
        let name = format!("{}:{label}", self.graph[id].name);
        let output = self
            .builder
            .tensor(&format!("{name}:0"), ty, Role::Internal)?;
        self.builder
            .operator(&name, call.kind, &call.inputs, call.params, output)?;
        Ok(output)
    }

    /// The tensor of a node. Constants are loaded here, when they are first read. When a single
    /// node is validated, its operands are made up here too.
    pub(super) fn value(&mut self, id: NodeId) -> Result<TensorId> {
        if let Some(tensor) = self.values.get(&id) {
            return Ok(*tensor);
        }
        let node = &self.graph[id];
        let ty = activation_type(node.ty.element, &node.ty.shape);
        let role = match node.constant() {
            None => Role::Internal,
            Some(_) if self.builder.is_validator() => {
                Role::Constant(vec![0; ty.bytes().unwrap_or(0) as usize])
            }
            Some(constant) => Role::Constant(constant_bytes(constant)?),
        };
        let tensor = self.builder.tensor(&format!("{}:0", node.name), ty, role)?;
        self.values.insert(id, tensor);
        Ok(tensor)
    }

    /// Adds a constant of one element, on the way to node `id`.
    pub(super) fn scalar(
        &mut self,
        id: NodeId,
        label: &str,
        value: f32,
        element: Element,
    ) -> Result<TensorId> {
        let tensor = Tensor::from_real(TensorType::new(element, [1]), vec![value])?;
        let role = Role::Constant(constant_bytes(&Constant::new(tensor))?);
        let name = format!("{}:{label}", self.graph[id].name);
        Ok(self
            .builder
            .tensor(&name, activation_type(element, &[1]), role)?)
    }
}

/// Cuts `range` out of one axis of `x`, whose other axes are those of `shape`.
pub(super) fn slice(x: TensorId, shape: &[usize], axis: usize, range: Range<usize>) -> Call {
    let bounds = |(index, &size)| match index == axis {
        true => [range.start, range.end, 1],
        false => [0, size, 1],
    };
    let ranges = Param::matrix(data_type::I32, 3, shape.iter().enumerate().flat_map(bounds));
    Call::new(c"StridedSlice", &[x]).with(c"ranges", ranges)
}

fn unary(op: UnaryOp) -> &'static CStr {
    match op {
        UnaryOp::Sigmoid => c"Sigmoid",
        UnaryOp::Relu => c"Relu",
        UnaryOp::Exp => c"ElementWiseExp",
        UnaryOp::Log => c"ElementWiseLog",
        UnaryOp::Sqrt => c"ElementWiseSquareRoot",
        UnaryOp::Rsqrt => c"ElementWiseRsqrt",
        UnaryOp::Sin => c"ElementWiseSin",
        UnaryOp::Cos => c"ElementWiseCos",
        UnaryOp::Abs => c"ElementWiseAbs",
        UnaryOp::Sign => c"ElementWiseSign",
        UnaryOp::Floor => c"ElementWiseFloor",
    }
}

fn conversion(from: Element, to: Element) -> &'static CStr {
    match (from, to) {
        _ if from == to => c"Reshape",
        (Element::F32, _) => c"Quantize",
        (_, Element::F32) => c"Dequantize",
        _ => c"Convert",
    }
}

pub fn refusal(graph: &Graph, id: NodeId, reason: String) -> Error {
    Error::Lowering {
        what: format!(
            "{} `{}` of `{}`",
            graph[id].op.name(),
            graph[id].name,
            graph.name()
        ),
        reason,
    }
}
