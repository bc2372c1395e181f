//! Convolutions and linear layers, in QNN's operators.

use ptero_exir::{Element, NodeId};

use super::lower::{Call, Lowering, refusal};
use super::tensors::Filter;
use crate::Result;
use crate::api::builder::{Param, Quantization, Role, TensorId};
use crate::sys::data_type;

impl Lowering<'_, '_> {
    /// The HTP's fastest matrix product is its 1x1 convolution, with the rows along the width.
    pub(super) fn linear(&mut self, id: NodeId) -> Result<Call> {
        let node = &self.graph[id];
        let x = node.inputs[0];
        let weight = &self.graph[node.inputs[1]].ty.shape;
        let rows = self.graph[x].ty.element_count() as usize / weight[1];
        let x = self.reshaped(id, x, &[1, 1, rows, weight[1]])?;
        let convolution = self.convolution(id, x, self.elements(id), None, [1, 1], [0, 0])?;
        let y = self.step(
            id,
            "conv",
            convolution,
            node.ty.element,
            &[1, 1, rows, weight[0]],
        )?;
        Ok(Call::new(c"Reshape", &[y]))
    }

    /// The elements of a node's first operand, and of its result.
    pub(super) fn elements(&self, id: NodeId) -> [Element; 2] {
        [self.graph[id].inputs[0], id].map(|it| self.graph[it].ty.element)
    }

    pub(super) fn convolution(
        &mut self,
        id: NodeId,
        x: TensorId,
        elements: [Element; 2],
        bias: Option<NodeId>,
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Result<Call> {
        let graph = self.graph;
        let [channels, group_inputs] = [0, 1].map(|position| {
            let shape = &graph[graph[id].inputs[position]].ty.shape;
            shape[shape.len() - 1]
        });
        let groups = channels / group_inputs;
        let is_depthwise = groups > 1 && group_inputs == 1;
        let kind = if is_depthwise {
            c"DepthWiseConv2d"
        } else {
            c"Conv2d"
        };
        let sides = [padding[0], padding[0], padding[1], padding[1]];
        let (filter, scales) = self.filter(id, elements)?;
        let mut operands = vec![x, filter];
        if let Some((bias, input)) = bias.zip(elements[0].encoding()) {
            let steps = scales.iter().map(|scale| scale * input.scale).collect();
            operands.push(self.bias(id, bias, steps)?);
        }
        let call = Call::new(kind, &operands)
            .with(c"stride", Param::list(stride))
            .with(c"pad_amount", Param::matrix(data_type::U32, 2, sides))
            .with(c"dilation", Param::list([1, 1]));
        if is_depthwise {
            return Ok(call);
        }
        Ok(call.with(c"group", Param::U32(groups as u32)))
    }

    /// The weight, and the scale of each of its channels.
    fn filter(
        &mut self,
        user: NodeId,
        [input, output]: [Element; 2],
    ) -> Result<(TensorId, Vec<f32>)> {
        let node = &self.graph[user];
        let weight = self.graph[node.inputs[1]]
            .constant()
            .ok_or_else(|| refusal(self.graph, user, "its weight is not a constant".into()))?;
        let filter = Filter {
            weight,
            input,
            output,
            arch: self.options.soc.arch,
        };
        let (ty, bytes) = if self.builder.is_validator() {
            filter.placeholder()
        } else {
            filter.load()?
        };
        let name = format!("{}:filter", node.name);
        let scales = match &ty.quantization {
            Quantization::PerChannel { scales } | Quantization::PerChannel4Bit { scales } => {
                scales.clone()
            }
            _ => Vec::new(),
        };
        Ok((
            self.builder.tensor(&name, ty, Role::Constant(bytes))?,
            scales,
        ))
    }
}
