//! Convolutions and linear layers, in QNN's operators.

use ptero_exir::{Constant, Element, NodeId, WeightFormat};
use ptero_quantizer::UNBIASED_SUFFIX;

use super::lattice::in_nibbles;
use super::lower::{Call, Lowering, refusal};
use super::tensors::Filter;
use crate::api::builder::{Param, Quantization, Role, TensorId};
use crate::sys::data_type;
use crate::{Arch, Result};

impl Call {
    /// A 1x1 convolution.
    pub(super) fn pointwise(x: TensorId, filter: TensorId) -> Self {
        let call = Self::new(c"Conv2d", &[x, filter]).with_window([1, 1], [0, 0]);
        call.with(c"group", Param::U32(1))
    }

    fn with_window(self, stride: [usize; 2], padding: [usize; 2]) -> Self {
        let sides = [padding[0], padding[0], padding[1], padding[1]];
        self.with(c"stride", Param::list(stride))
            .with(c"pad_amount", Param::matrix(data_type::U32, 2, sides))
            .with(c"dilation", Param::list([1, 1]))
    }
}

impl Lowering<'_, '_> {
    /// The HTP's fastest matrix product is its 1x1 convolution, with the rows along the width.
    pub(super) fn linear(&mut self, id: NodeId) -> Result<Call> {
        let node = &self.graph[id];
        let x = node.inputs[0];
        let weight = &self.graph[node.inputs[1]].ty.shape;
        let rows = self.graph[x].ty.element_count() as usize / weight[1];
        let stored = self.weight_of(id)?;
        let (x, stored) = match (stored.ty().element, node.ty.element) {
            (Element::Weight(WeightFormat::Lattice(lattice)), Element::U16(_)) => (
                self.with_group_sums(id, rows, lattice)?,
                in_nibbles(&stored, lattice),
            ),
            _ => (self.reshaped(id, x, &[1, 1, rows, weight[1]])?, stored),
        };
        let (filter, _) = self.filter(id, "filter", &stored, self.elements(id))?;
        let convolution = Call::pointwise(x, filter);
        let y = self.step(
            id,
            "conv",
            convolution,
            node.ty.element,
            &[1, 1, rows, weight[0]],
        )?;
        Ok(Call::new(c"Reshape", &[y]))
    }

    /// Whether `id` adds what the twin's sum loses, though this chip's loses nothing.
    pub(super) fn corrects_an_exact_sum(&self, id: NodeId) -> bool {
        // A pass may have cut the addition into runs, whose names go on.
        let linear = self.graph[id].name.split_once(UNBIASED_SUFFIX);
        let linear = linear.and_then(|(name, _)| self.graph.find(name));
        let weight = linear.and_then(|it| self.graph[it].inputs.get(1));
        let is_exact = |&weight: &NodeId| {
            use WeightFormat::{Lattice, PerChannel};
            matches!(
                self.graph[weight].ty.element,
                Element::Weight(PerChannel { bits: 4 } | Lattice(_))
            )
        };
        self.options.soc.arch >= Arch::V85 && weight.is_some_and(is_exact)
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
        let (filter, scales) = self.filter(id, "filter", &self.weight_of(id)?, elements)?;
        let mut operands = vec![x, filter];
        if let Some((bias, input)) = bias.zip(elements[0].encoding()) {
            let steps = scales.iter().map(|scale| scale * input.scale).collect();
            operands.push(self.bias(id, bias, steps)?);
        }
        let call = Call::new(kind, &operands).with_window(stride, padding);
        if is_depthwise {
            return Ok(call);
        }
        Ok(call.with(c"group", Param::U32(groups as u32)))
    }

    fn weight_of(&self, user: NodeId) -> Result<Constant> {
        let weight = self.graph[self.graph[user].inputs[1]].constant().cloned();
        weight.ok_or_else(|| refusal(self.graph, user, "its weight is not a constant".into()))
    }

    /// Adds `weight` on the way to node `user`. Also gives the scale of each of its channels.
    pub(super) fn filter(
        &mut self,
        user: NodeId,
        label: &str,
        weight: &Constant,
        [input, output]: [Element; 2],
    ) -> Result<(TensorId, Vec<f32>)> {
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
        let name = format!("{}:{label}", self.graph[user].name);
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
