//! The softmax form in which hidden scores are replaced, where the plain form adds a mask to them.

use std::collections::HashMap;

use ptero_exir::{Attention, Constant, Element, Graph, NodeId, Op, Tensor, TensorType};

use super::lower::{Call, Lowering, conversion};
use super::tensors::{activation_type, constant_bytes};
use crate::Result;
use crate::api::builder::{self, Param, Quantization, Role, TensorId};
use crate::sys::data_type;

/// How far below a row's lowest score the hidden ones are put. The HTP's fusion looks for this.
const MARGIN: f32 = -20.0;

#[derive(Clone, Copy)]
pub struct MaskedSoftmax {
    pub scores: NodeId,
    pub mask: NodeId,
}

/// The softmaxes that read their scores plus an input of the graph.
pub fn find(graph: &Graph) -> HashMap<NodeId, MaskedSoftmax> {
    let masked = |attention: Attention| {
        let found = attention.mask?;
        let fits = graph[attention.softmax].inputs == [found.sum]
            && graph[found.mask].op == Op::Input
            && graph[found.scores].ty.shape == graph[found.sum].ty.shape;
        let (scores, mask) = (found.scores, found.mask);
        fits.then_some((attention.softmax, MaskedSoftmax { scores, mask }))
    };
    graph.attentions().filter_map(masked).collect()
}

impl Lowering<'_, '_> {
    /// The input of softmax `id`: the scores where the mask is zero, and a low value elsewhere.
    pub(super) fn select_unmasked(&mut self, id: NodeId, found: MaskedSoftmax) -> Result<TensorId> {
        let graph = self.graph;
        // The sum's encoding has room below the scores, and keeps the graph's own rounding.
        let TensorType { element, shape } = &graph[graph[id].inputs[0]].ty;
        let (element, last_axis) = (*element, shape.len() - 1);
        let row_shape = [&shape[..last_axis], &[1]].concat();

        let convert = Call::new(
            conversion(graph[found.scores].ty.element, element),
            &[self.value(found.scores)?],
        );
        let scores = self.step(id, "scores", convert, element, shape)?;
        let lowest = Call::new(c"ReduceMin", &[scores])
            .with(c"axes", Param::list([last_axis]))
            .with(c"keep_dims", Param::Bool(true));
        let lowest = self.step(id, "lowest", lowest, element, &row_shape)?;
        let margin = self.scalar(id, "margin", MARGIN, element)?;
        let hidden = self.step(
            id,
            "hidden",
            Call::new(c"ElementWiseAdd", &[lowest, margin]),
            element,
            &row_shape,
        )?;

        let mask = self.value(found.mask)?;
        let zero = self.scalar(id, "zero", 0.0, graph[found.mask].ty.element)?;
        let dims = self.builder.type_of(mask).dims.clone();
        let flags = builder::TensorType {
            data_type: data_type::BOOL,
            dims,
            quantization: Quantization::None,
        };
        let is_open = self.typed_step(
            id,
            "is_open",
            Call::new(c"ElementWiseEqual", &[mask, zero]),
            flags,
        )?;
        self.step(
            id,
            "select",
            Call::new(c"ElementWiseSelect", &[is_open, scores, hidden]),
            element,
            shape,
        )
    }

    pub(super) fn scalar(
        &mut self,
        id: NodeId,
        label: &str,
        value: f32,
        element: Element,
    ) -> Result<TensorId> {
        let bytes = constant_bytes(&Constant::new(Tensor::from_real(
            TensorType::new(element, [1]),
            vec![value],
        )?))?;
        let name = format!("{}:{label}", self.graph[id].name);
        Ok(self
            .builder
            .tensor(&name, activation_type(element, &[1]), Role::Constant(bytes))?)
    }
}
