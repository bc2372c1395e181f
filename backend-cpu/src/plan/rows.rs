//! Finds the axis of tokens in each tensor, so that steps can follow the runner's hints.
//!
//! Tokens enter as the last axis of an input of indices, or as `T` in an input `[1, T, n]`, and
//! the axis is followed through every operator that treats tokens one by one.

use std::ops::Range;

use ptero_runtime::Hints;

use crate::net::{Element, Net, Node, Op};

/// Which part of a step's output must be computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rows {
    /// The axis of tokens and its size.
    axis: Option<(usize, usize)>,
    /// Whether all axes before it have size one, so that a range of tokens is a range of memory.
    outermost: bool,
    /// Whether the only use is for the same rows of the logits.
    only_logits: bool,
}

impl Rows {
    /// The demand on a step that computes both.
    pub fn union(self, other: Rows) -> Rows {
        Rows {
            only_logits: self.only_logits && other.only_logits,
            ..self
        }
    }

    /// The same demand for a kernel that can skip only along `axis`, but wherever that lies.
    pub fn along(self, axis: usize) -> Rows {
        Rows {
            outermost: self.axis.is_some_and(|(own, _)| own == axis),
            ..self
        }
    }

    /// The part that is needed of `len` equal units, in which the output is counted.
    pub fn span(self, hints: &Hints, len: usize) -> Range<usize> {
        let Some((_, tokens)) = self.axis else {
            return 0..len;
        };
        let needed = match &hints.wanted_rows {
            Some(wanted) if self.only_logits => wanted.start..wanted.end.min(tokens),
            _ => 0..hints.valid_rows.unwrap_or(tokens).min(tokens),
        };
        match needed {
            Range { start, end } if start >= end => 0..0,
            Range { start, end } if self.outermost => start * (len / tokens)..end * (len / tokens),
            _ => 0..len,
        }
    }
}

/// The demand on each node.
pub fn analyze(net: &Net, logits: Option<usize>) -> Vec<Rows> {
    let mut sizes = net
        .inputs()
        .filter_map(|input| entry_axis(input).map(|axis| input.shape[axis]));
    let first = sizes.next();
    if sizes.any(|size| Some(size) != first) {
        return vec![Rows::default(); net.nodes.len()];
    }

    let mut axes: Vec<Option<usize>> = Vec::with_capacity(net.nodes.len());
    let follow_operand = |axes: &[Option<usize>], node: &Node, operand: usize| {
        let input = node.inputs[operand];
        follow(node, operand, &net.nodes[input].shape, axes[input]?)
    };
    for (node, needs_padding) in net.nodes.iter().zip(computed_with_padding(net)) {
        let inherited =
            (0..node.inputs.len()).find_map(|operand| follow_operand(&axes, node, operand));
        axes.push(if node.op == Op::Input {
            entry_axis(node)
        } else {
            inherited.filter(|_| !needs_padding)
        });
    }

    let mut only_logits = vec![true; net.nodes.len()];
    for (index, &id) in net.outputs.iter().enumerate() {
        only_logits[id] &= Some(index) == logits;
    }
    for (id, node) in net.nodes.iter().enumerate().rev() {
        for (operand, &input) in node.inputs.iter().enumerate() {
            let row_by_row = axes[id].is_some() && follow_operand(&axes, node, operand) == axes[id];
            only_logits[input] &= only_logits[id] && row_by_row;
        }
    }

    let rows = |(id, node): (usize, &Node)| Rows {
        axis: axes[id].map(|axis| (axis, node.shape[axis])),
        outermost: axes[id].is_some_and(|axis| node.shape[..axis].iter().all(|&size| size == 1)),
        only_logits: only_logits[id],
    };
    net.nodes.iter().enumerate().map(rows).collect()
}

/// The nodes whose rows of padding count. A graph that is told where its tokens end, by an index
/// that is no row of tokens, clears those rows itself before it sums over all. That ends at a norm.
fn computed_with_padding(net: &Net) -> Vec<bool> {
    let mut counts: Vec<bool> = Vec::with_capacity(net.nodes.len());
    for node in &net.nodes {
        counts.push(match node.op {
            Op::Input => node.element == Element::I32 && entry_axis(node).is_none(),
            Op::RmsNorm { .. } => false,
            _ => node.inputs.iter().any(|&input| counts[input]),
        });
    }
    counts
}

fn entry_axis(input: &Node) -> Option<usize> {
    match (input.element, input.shape.as_slice()) {
        (Element::I32, [_] | [1, _]) => Some(input.shape.len() - 1),
        (Element::I32, _) => None,
        (_, [1, _, _]) => Some(1),
        _ => None,
    }
}

/// The output axis whose index `i` depends only on index `i` of `axis` in this operand.
fn follow(node: &Node, operand: usize, shape: &[usize], axis: usize) -> Option<usize> {
    let followed = match node.op {
        Op::Sigmoid | Op::Relu | Op::Convert | Op::LookUp | Op::GatherCodes => {
            (operand == 0).then_some(axis)
        }
        Op::Gather => (operand == 1).then_some(axis),
        Op::Linear | Op::MatMul | Op::Softmax | Op::RmsNorm { .. } | Op::LayerNorm { .. } => {
            (operand == 0 && axis + 1 < shape.len()).then_some(axis)
        }
        Op::Reduce { ref axes, .. } => (!axes.contains(&axis)).then_some(axis),
        Op::Pad { ref widths, .. } => (widths[axis] == [0, 0]).then_some(axis),
        Op::Add | Op::Sub | Op::Mul | Op::Div => Some(axis + node.shape.len() - shape.len()),
        Op::Transpose { ref permutation } => permutation.iter().position(|&from| from == axis),
        Op::Slice { axis: cut, .. } | Op::Concat { axis: cut } => (cut != axis).then_some(axis),
        Op::Reshape => {
            let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
            (0..node.shape.len()).rfind(|&new| {
                node.shape[new] == shape[axis] && before(&node.shape, new) == before(shape, axis)
            })
        }
        Op::Input
        | Op::Constant { .. }
        | Op::Conv2d { .. }
        | Op::GroupedConv2d { .. }
        | Op::MaxPool { .. }
        | Op::AveragePool { .. } => None,
    };
    followed.filter(|&new| node.shape[new] == shape[axis])
}
