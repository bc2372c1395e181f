//! Spells each exir operator with QNN's operators.

use std::collections::HashMap;
use std::ffi::CStr;

use ptero_exir::{BinaryOp, Element, Graph, NodeId, Op, PoolKind, UnaryOp};

use super::Options;
use super::composite::is_whole;
use super::masked_softmax::{self, MaskedSoftmax};
use super::tensors::{Filter, activation_type, constant_bytes};
use crate::api::builder::{GraphBuilder, Param, Role, TensorId, TensorType};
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
    options: &'a Options,
}

impl<'a, 'b> Lowering<'a, 'b> {
    pub fn new(graph: &'a Graph, builder: &'a mut GraphBuilder<'b>, options: &'a Options) -> Self {
        Self {
            graph,
            builder,
            values: HashMap::new(),
            options,
        }
    }

    /// Adds the inputs, and every node that an output needs.
    pub fn whole_graph(mut self) -> Result<()> {
        let (graph, fuse_masks) = (self.graph, self.options.masked_softmax);
        for (index, &id) in graph.inputs().iter().enumerate() {
            let name = format!("input_{index}_{}", plain_name(graph, id));
            let tensor = self.builder.tensor(
                &name,
                activation_type(graph[id].ty.element, &graph[id].ty.shape),
                Role::Input,
            )?;
            self.values.insert(id, tensor);
        }
        let softmaxes = masked_softmax::find(graph);
        let masked = |id| softmaxes.get(&id).copied().filter(|_| fuse_masks);
        let mut is_needed = vec![false; graph.len()];
        graph
            .outputs()
            .iter()
            .for_each(|id| is_needed[id.index()] = true);
        for (id, node) in graph.nodes().rev() {
            if is_needed[id.index()] {
                let reads = match masked(id) {
                    Some(found) => vec![found.scores, found.mask],
                    None if is_whole(graph, id) => graph.operands(id).to_vec(),
                    None => node.inputs.clone(),
                };
                reads
                    .iter()
                    .for_each(|input| is_needed[input.index()] = true);
            }
        }
        for (id, node) in graph.nodes() {
            if is_needed[id.index()] && !matches!(node.op, Op::Input | Op::Constant(_)) {
                self.node(id, masked(id)).map_err(|error| match error {
                    Error::Call(call) => refusal(graph, id, call.to_string()),
                    other => other,
                })?;
            }
        }
        Ok(())
    }

    pub fn node(&mut self, id: NodeId, masked: Option<MaskedSoftmax>) -> Result<()> {
        let node = &self.graph[id];
        let (element, shape) = (node.ty.element, &node.ty.shape);
        let last_axis = shape.len().max(1) - 1;
        let call = match &node.op {
            Op::Input | Op::Constant(_) => return Ok(()),
            Op::Linear => self.linear(id)?,
            Op::Conv2d { stride, padding } => {
                let x = self.value(node.inputs[0])?;
                self.convolution(id, x, *stride, *padding)?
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
            Op::MatMul => self.matmul(id)?,
            Op::Binary(BinaryOp::Add) => self.on_inputs(c"ElementWiseAdd", id)?,
            Op::Binary(BinaryOp::Sub) => self.on_inputs(c"ElementWiseSubtract", id)?,
            Op::Binary(BinaryOp::Mul) => self.on_inputs(c"ElementWiseMultiply", id)?,
            Op::Unary(UnaryOp::Sigmoid) => self.on_inputs(c"Sigmoid", id)?,
            Op::Unary(UnaryOp::Relu) => self.on_inputs(c"Relu", id)?,
            Op::Softmax => {
                let x = match masked {
                    Some(masked) => self.select_unmasked(id, masked)?,
                    None => self.value(node.inputs[0])?,
                };
                Call::new(c"Softmax", &[x]).with(c"axis", Param::U32(last_axis as u32))
            }
            Op::RmsNorm { epsilon } => self.rms_norm(id, *epsilon)?,
            Op::Gather => self.on_inputs(c"Gather", id)?.with(c"axis", Param::I32(0)),
            Op::Reshape => self.on_inputs(c"Reshape", id)?,
            Op::Transpose { permutation } => self
                .on_inputs(c"Transpose", id)?
                .with(c"perm", Param::list(permutation.clone())),
            Op::Slice { axis, start, end } => {
                let range = |(index, &size)| {
                    if index == *axis {
                        [*start, *end, 1]
                    } else {
                        [0, size, 1]
                    }
                };
                let ranges =
                    Param::matrix(data_type::I32, 3, shape.iter().enumerate().flat_map(range));
                self.on_inputs(c"StridedSlice", id)?.with(c"ranges", ranges)
            }
            Op::Concat { .. } if node.inputs.len() == 1 => self.on_inputs(c"Reshape", id)?,
            Op::Concat { axis } => self
                .on_inputs(c"Concat", id)?
                .with(c"axis", Param::U32(*axis as u32)),
            Op::Convert => match self.composite(id)? {
                Some(call) => call,
                None => self.on_inputs(
                    conversion(self.graph[node.inputs[0]].ty.element, element),
                    id,
                )?,
            },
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

    /// The HTP's fastest matrix product is its 1x1 convolution, with the rows along the width.
    fn linear(&mut self, id: NodeId) -> Result<Call> {
        let node = &self.graph[id];
        let (x, weight) = (node.inputs[0], &self.graph[node.inputs[1]].ty.shape);
        let rows = self.graph[x].ty.element_count() as usize / weight[1];
        let x = self.reshaped(id, x, &[1, 1, rows, weight[1]])?;
        let convolution = self.convolution(id, x, [1, 1], [0, 0])?;
        let y = self.step(
            id,
            "conv",
            convolution,
            node.ty.element,
            &[1, 1, rows, weight[0]],
        )?;
        Ok(Call::new(c"Reshape", &[y]))
    }

    /// The compiler can mix up the rows of a norm over heads, unless they lie on one axis.
    fn rms_norm(&mut self, id: NodeId, epsilon: f32) -> Result<Call> {
        let node = &self.graph[id];
        let (element, shape) = (node.ty.element, &node.ty.shape);
        let norm = |call: Call, axis: usize| {
            call.with(c"epsilon", Param::F32(epsilon))
                .with(c"axes", Param::list([axis]))
        };
        if shape.len() < 4 {
            return Ok(norm(
                self.on_inputs(c"RmsNorm", id)?,
                shape.len().max(1) - 1,
            ));
        }
        let width = shape[shape.len() - 1];
        let rows = [1, node.ty.element_count() as usize / width, width];
        let operands = [
            self.reshaped(id, node.inputs[0], &rows)?,
            self.value(node.inputs[1])?,
        ];
        let normed = self.step(
            id,
            "norm",
            norm(Call::new(c"RmsNorm", &operands), 2),
            element,
            &rows,
        )?;
        Ok(Call::new(c"Reshape", &[normed]))
    }

    fn convolution(
        &mut self,
        id: NodeId,
        x: TensorId,
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Result<Call> {
        let filter = self.filter(id)?;
        Ok(Call::new(c"Conv2d", &[x, filter])
            .with(c"stride", Param::list(stride))
            .with(
                c"pad_amount",
                Param::matrix(
                    data_type::U32,
                    2,
                    [padding[0], padding[0], padding[1], padding[1]],
                ),
            )
            .with(c"dilation", Param::list([1, 1]))
            .with(c"group", Param::U32(1)))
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

    fn on_inputs(&mut self, kind: &'static CStr, id: NodeId) -> Result<Call> {
        let inputs = self.graph[id].inputs.iter().map(|input| self.value(*input));
        Ok(Call::new(kind, &inputs.collect::<Result<Vec<_>>>()?))
    }

    fn reshaped(&mut self, user: NodeId, x: NodeId, shape: &[usize]) -> Result<TensorId> {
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
        self.typed_step(id, label, call, activation_type(element, shape))
    }

    pub(super) fn typed_step(
        &mut self,
        id: NodeId,
        label: &str,
        call: Call,
        ty: TensorType,
    ) -> Result<TensorId> {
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

    fn filter(&mut self, user: NodeId) -> Result<TensorId> {
        let node = &self.graph[user];
        let weight = self.graph[node.inputs[1]]
            .constant()
            .ok_or_else(|| refusal(self.graph, user, "its weight is not a constant".into()))?;
        let filter = Filter {
            weight,
            input: self.graph[node.inputs[0]].ty.element,
            output: node.ty.element,
            arch: self.options.soc.arch,
        };
        let (ty, bytes) = if self.builder.is_validator() {
            filter.placeholder()
        } else {
            filter.load()?
        };
        let name = format!("{}:filter", node.name);
        Ok(self.builder.tensor(&name, ty, Role::Constant(bytes))?)
    }
}

pub(super) fn conversion(from: Element, to: Element) -> &'static CStr {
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
