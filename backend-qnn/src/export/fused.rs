//! Convolutions and sums that are one 8-bit operator together with their bias and their ReLU.
//!
//! exir has a node for each of those steps. Where they run in 16 bits between two conversions, they
//! round as one operator does, which is what the NPU gets.

use ptero_exir::{BinaryOp, Composite, Element, Graph, NodeId, Op, UnaryOp};

use super::lower::{Call, Lowering};
use crate::Result;
use crate::api::builder::{Quantization, Role, TensorId, TensorType};
use crate::sys::data_type;

pub(super) struct Fused {
    /// A convolution, or a sum of two values.
    core: NodeId,
    /// Its operands, in 8 bits.
    pub inputs: Vec<NodeId>,
    bias: Option<NodeId>,
}

impl Fused {
    /// The steps that end in the node `id`, if that narrows their result.
    pub fn ending_at(graph: &Graph, id: NodeId) -> Option<Self> {
        let (Op::Convert, Element::U8(output)) = (&graph[id].op, graph[id].ty.element) else {
            return None;
        };
        let first = |id: NodeId| graph[id].inputs[0];
        let mut core = first(id);
        let Element::U16(_) = graph[core].ty.element else {
            return None;
        };
        let top = match graph[core].op {
            Op::Unary(UnaryOp::Relu) => Some(f32::INFINITY),
            Op::Composite(Composite::Clip { top }) => Some(top),
            _ => None,
        };
        // The codes' own bounds stand for the activation's.
        if top.is_some_and(|top| output.zero_point == 0 && output.dequantize(254) < top) {
            core = first(core);
        }
        let is_sum = |id: NodeId| graph[id].op == Op::Binary(BinaryOp::Add);
        let is_convolution = |id: NodeId| matches!(graph[id].op, Op::Conv2d { .. });
        let mut bias = None;
        if is_sum(core) && is_convolution(first(core)) {
            let term = &graph[graph[core].inputs[1]];
            let channels = graph[first(core)].ty.shape[3];
            let is_row = term.ty.element_count() == channels as u64;
            if term.constant().is_none() || !is_row || term.ty.shape.last() != Some(&channels) {
                return None;
            }
            bias = Some(graph[core].inputs[1]);
            core = first(core);
        }
        let widened = match &graph[core].inputs[..] {
            [x, _] if is_convolution(core) => std::slice::from_ref(x),
            terms if is_sum(core) => terms,
            _ => return None,
        };
        let narrow = |&wide: &NodeId| {
            let source = (graph[wide].op == Op::Convert).then(|| first(wide))?;
            matches!(graph[source].ty.element, Element::U8(_)).then_some(source)
        };
        let inputs = widened.iter().map(narrow).collect::<Option<_>>()?;
        let keeps_shape = graph[core].ty.shape == graph[id].ty.shape;
        keeps_shape.then_some(Self { core, inputs, bias })
    }
}

impl Lowering<'_, '_> {
    /// The operator for `fused`, which gives node `id`.
    pub(super) fn fused(&mut self, id: NodeId, fused: &Fused) -> Result<Call> {
        let graph = self.graph;
        let inputs = fused.inputs.iter().map(|&input| self.value(input));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let Op::Conv2d { stride, padding } = graph[fused.core].op else {
            return Ok(Call::new(c"ElementWiseAdd", &inputs));
        };
        let elements = [fused.inputs[0], id].map(|it| graph[it].ty.element);
        self.convolution(fused.core, inputs[0], elements, fused.bias, stride, padding)
    }

    /// The constant `id` as the bias of `user`. The NPU adds its codes to the sums as they are, so
    /// each channel's `steps` are the input's times the weight's.
    pub(super) fn bias(&mut self, user: NodeId, id: NodeId, steps: Vec<f32>) -> Result<TensorId> {
        let constant = self.graph[id].constant().expect("a bias is constant");
        let values = constant.load_real()?.into_iter().zip(&steps);
        let codes = Vec::from_iter(values.map(|(value, step)| (value / step).round() as i32));
        let ty = TensorType {
            data_type: data_type::SIGNED_FIXED_32,
            dims: vec![codes.len() as u32],
            quantization: Quantization::PerChannel { scales: steps },
        };
        let name = format!("{}:bias", self.graph[user].name);
        let role = Role::Constant(bytemuck::cast_slice(&codes).to_vec());
        Ok(self.builder.tensor(&name, ty, role)?)
    }
}
