//! Rotates each head's values, and undoes it in the output projection. Attention only averages
//! values, so it commutes with the rotation.

use std::sync::Arc;

use ptero_exir::{BinaryOp, Graph, NodeId, Op};
use rand::Rng;

use super::orthogonal::Orthogonal;
use crate::attention::{Readers, find_readers};
use crate::uses::Uses;

pub(super) fn rotate_values(uses: &Uses, rotated: &mut Graph, random: &mut impl Rng) -> usize {
    let graph = uses.graph;
    let mut count = 0;
    for Readers { new, attentions } in find_readers(uses, |it| it.values) {
        let shape = &graph[attentions[0].mixed].ty.shape;
        let head_size = shape[shape.len() - 1];
        let values = Some(new).filter(|_| head_size > 0);
        let Some((weight, bias)) =
            values.and_then(|values| projection_before(uses, values, head_size))
        else {
            continue;
        };
        let outputs = attentions.iter();
        let outputs = outputs.map(|it| projection_after(uses, it.mixed, head_size));
        let Some(outputs) = outputs.collect::<Option<Vec<_>>>() else {
            continue;
        };

        let rotation = Arc::new(Orthogonal::random(head_size, random));
        for id in outputs.into_iter().chain(bias) {
            let rotation = rotation.clone();
            rotated.map_constant(id, move |values| rotation.rotate_rows(values));
        }
        let width = graph[weight].ty.shape[1];
        rotated.map_constant(weight, move |values| rotation.rotate_columns(values, width));
        count += 1;
    }
    count
}

/// Whether `id` moves or scales runs of `head_size` elements as wholes.
fn keeps_heads(uses: &Uses, id: NodeId, head_size: usize) -> bool {
    let node = &uses.graph[id];
    let whole_heads = node
        .ty
        .shape
        .last()
        .is_some_and(|size| size % head_size == 0);
    match &node.op {
        Op::Convert | Op::Reshape => whole_heads,
        Op::Transpose { permutation } => {
            whole_heads && permutation.last() == Some(&(permutation.len() - 1))
        }
        Op::RmsNorm { .. } => node.ty.shape.last() == Some(&head_size) && has_no_weight(uses, id),
        Op::Input
        | Op::Constant(_)
        | Op::Linear
        | Op::Conv2d { .. }
        | Op::Pool { .. }
        | Op::MatMul
        | Op::Binary(_)
        | Op::Unary(_)
        | Op::Softmax
        | Op::Reduce { .. }
        | Op::LayerNorm { .. }
        | Op::Pad { .. }
        | Op::Composite(_)
        | Op::Gather
        | Op::Slice { .. }
        | Op::Concat { .. } => false,
    }
}

/// Whether the weight of `norm` is all ones, so that a rotation passes through it.
fn has_no_weight(uses: &Uses, norm: NodeId) -> bool {
    let weight = uses.graph[uses.graph[norm].inputs[1]].constant();
    // A weight that cannot be read is reported when the graph runs.
    let values = weight.and_then(|it| it.load_real().ok());
    values.is_some_and(|values| values.iter().all(|&it| it == 1.0))
}

/// The weight and the bias that make `values`.
fn projection_before(
    uses: &Uses,
    values: NodeId,
    head_size: usize,
) -> Option<(NodeId, Option<NodeId>)> {
    let graph = uses.graph;
    let step_back =
        |id: NodeId| Some(graph[id].inputs[0]).filter(|&input| uses.only_user(input).is_some());
    let mut id = values;
    while keeps_heads(uses, id, head_size) {
        id = step_back(id)?;
    }
    let width = *graph[id]
        .ty
        .shape
        .last()
        .filter(|&width| width % head_size == 0)?;
    if graph[id].op == Op::Binary(BinaryOp::Add) {
        let bias = uses
            .own_constant(id, 1)
            .filter(|&bias| graph[bias].ty.shape.last() == Some(&width))?;
        return Some((uses.linear_weight(step_back(id)?)?, Some(bias)));
    }
    Some((uses.linear_weight(id)?, None))
}

/// The weight that reads `mixed`.
fn projection_after(uses: &Uses, mixed: NodeId, head_size: usize) -> Option<NodeId> {
    let mut id = uses.only_user(mixed)?;
    while keeps_heads(uses, id, head_size) {
        id = uses.only_user(id)?;
    }
    uses.linear_weight(id)
}
