//! Puts a composite's body into a graph, and finds it there again.

use super::Composite;
use crate::builder::ill_typed;
use crate::{BinaryOp, Builder, Constant, Element, Error, Graph, NodeId, Op, Tensor, UnaryOp};

/// A step of a body, by its position.
#[derive(Clone, Copy)]
pub(super) struct Value(usize);

enum Step {
    Scalar(f32),
    Apply(Op, Vec<Value>),
}

/// The steps of a composite, between the convert of its input and that of its output.
pub(super) struct Body(Vec<Step>);

impl Body {
    fn of(composite: Composite) -> Self {
        let mut body = Self(vec![Step::Apply(Op::Convert, Vec::new())]);
        composite.define(&mut body, Value(0));
        body
    }

    fn push(&mut self, step: Step) -> Value {
        self.0.push(step);
        Value(self.0.len() - 1)
    }

    pub fn scalar(&mut self, value: f32) -> Value {
        self.push(Step::Scalar(value))
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.push(Step::Apply(Op::Binary(BinaryOp::Add), vec![a, b]))
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.push(Step::Apply(Op::Binary(BinaryOp::Mul), vec![a, b]))
    }

    pub fn sigmoid(&mut self, x: Value) -> Value {
        self.push(Step::Apply(Op::Unary(UnaryOp::Sigmoid), vec![x]))
    }
}

/// One use of a composite in a graph.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CompositeCall {
    /// The function.
    pub composite: Composite,
    /// The node that it reads.
    pub input: NodeId,
    /// The node that holds its result. The body lies just before it.
    pub output: NodeId,
    first: NodeId,
}

fn step_name(output: &str, index: usize) -> String {
    format!("{output}.step{index}")
}

impl Builder {
    /// Adds `composite` of `x`, with a result of type `element`. Its body is named `<name>.step<N>`.
    pub fn composite(
        &mut self,
        name: &str,
        mut composite: Composite,
        x: NodeId,
        element: Element,
    ) -> Result<NodeId, Error> {
        if (composite.parameter()).is_some_and(|(_, value)| !value.is_normal() || *value < 0.0) {
            let reason = "the composite's parameter is not a positive number";
            return Err(ill_typed(name, &Op::Convert, &[], reason));
        }
        let mut ids: Vec<NodeId> = Vec::new();
        for (index, step) in Body::of(composite).0.into_iter().enumerate() {
            let name = step_name(name, index);
            ids.push(match step {
                Step::Scalar(value) => {
                    self.constant(&name, Constant::new(Tensor::from_f32([], vec![value])?))?
                }
                Step::Apply(op, _) if index == 0 => self.apply_as(&name, op, &[x], Element::F32)?,
                Step::Apply(op, inputs) => {
                    let inputs: Vec<NodeId> = inputs.iter().map(|input| ids[input.0]).collect();
                    self.apply(&name, op, &inputs)?
                }
            });
        }
        let output = self.apply_as(name, Op::Convert, &ids[ids.len() - 1..], element)?;
        self.graph.name_composite(output, composite);
        Ok(output)
    }
}

impl Graph {
    /// The composite that `id` is the output or a step of.
    pub fn composite_call(&self, id: NodeId) -> Option<&CompositeCall> {
        let next = self.composites.partition_point(|call| call.output < id);
        self.composites.get(next).filter(|call| call.first <= id)
    }

    /// The composite whose output is `id`.
    pub fn composite(&self, id: NodeId) -> Option<Composite> {
        self[id].composite
    }

    /// What `id` reads if composites are taken whole.
    pub fn operands(&self, id: NodeId) -> &[NodeId] {
        match self.composite_call(id) {
            Some(call) if call.output == id => std::slice::from_ref(&call.input),
            _ => &self[id].inputs,
        }
    }

    /// Whether `id` is a step of a composite's body, which a backend that takes it whole skips.
    pub fn is_in_body(&self, id: NodeId) -> bool {
        self.composite_call(id).is_some_and(|it| it.output != id)
    }

    /// Makes the last node, `output`, that of `composite`, if the nodes before it are its body. So
    /// a body that a pass has changed loses its name, and means what its nodes say.
    pub(crate) fn name_composite(&mut self, output: NodeId, composite: Composite) {
        let (steps, last) = (Body::of(composite).0, &self[output]);
        let Some(first) = output.index().checked_sub(steps.len()) else {
            return;
        };
        let id = |index: usize| NodeId((first + index) as u32);
        let is_there = |(index, step): (usize, &Step)| {
            let node = &self[id(index)];
            let is_same = match step {
                Step::Scalar(value) => (node.constant().filter(|_| node.ty.shape.is_empty()))
                    .is_some_and(|it| it.load_real().is_ok_and(|real| real == [*value])),
                Step::Apply(op, inputs) => {
                    let inputs = inputs.iter().map(|input| id(input.0));
                    node.op == *op && (index == 0 || inputs.eq(node.inputs.iter().copied()))
                }
            };
            is_same && node.ty.element == Element::F32 && node.name == step_name(&last.name, index)
        };
        if (&last.op, &last.inputs[..]) == (&Op::Convert, &[id(steps.len() - 1)][..])
            && steps.iter().enumerate().all(is_there)
        {
            self.composites.push(CompositeCall {
                composite,
                input: self[id(0)].inputs[0],
                output,
                first: id(0),
            });
            self.nodes[output.index()].composite = Some(composite);
        }
    }
}
