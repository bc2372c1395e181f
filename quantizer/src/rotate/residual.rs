//! Rotates residual streams: sums that are written by projections and tables, and read by
//! projections through RMS norms. A norm with no weight commutes with any rotation.

use std::collections::BTreeSet;
use std::sync::Arc;

use ptero_exir::{BinaryOp, Graph, NodeId, Op};
use rand::Rng;

use super::orthogonal::Orthogonal;
use crate::Error;
use crate::matrix::scale_columns;
use crate::uses::Uses;

/// The constants that must be rotated with one stream.
#[derive(Default)]
struct Stream {
    /// Tables and biases, whose rows are vectors of the stream.
    vectors: Vec<NodeId>,
    /// Weights whose outputs are added to it.
    writers: Vec<NodeId>,
    /// Weights that read it, each with the weight of the norm in between.
    readers: Vec<(NodeId, Option<NodeId>)>,
}

pub(super) fn rotate_streams(
    uses: &Uses,
    rotated: &mut Graph,
    random: &mut impl Rng,
) -> Result<usize, Error> {
    let graph = uses.graph;
    let mut visited = BTreeSet::new();
    let mut count = 0;
    for (_, node) in graph
        .nodes()
        .filter(|(_, node)| matches!(node.op, Op::RmsNorm { .. }))
    {
        if visited.contains(&node.inputs[0]) {
            continue;
        }
        let members = members_around(uses, node.inputs[0]);
        let size = node.ty.shape.last().copied().filter(|&size| size > 0);
        if let Some((size, stream)) =
            size.and_then(|size| Some((size, classify(uses, &members, size)?)))
        {
            rotate_stream(
                graph,
                rotated,
                stream,
                Arc::new(Orthogonal::random(size, random)),
            )?;
            count += 1;
        }
        visited.extend(members);
    }
    Ok(count)
}

/// The operands that `id` sums, converts or multiplies by one number. It has none of them if it does
/// anything else.
pub(crate) fn terms(graph: &Graph, id: NodeId) -> &[NodeId] {
    let node = &graph[id];
    let is_number =
        |id: NodeId| graph[id].constant().is_some() && graph[id].ty.element_count() == 1;
    if matches!(
        node.op,
        Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Convert
    ) {
        &node.inputs
    } else if node.op == Op::Binary(BinaryOp::Mul) && is_number(node.inputs[1]) {
        &node.inputs[..1]
    } else {
        &[]
    }
}

/// All values joined to `start` as [`terms`].
pub(crate) fn members_around(uses: &Uses, start: NodeId) -> BTreeSet<NodeId> {
    let mut members = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(id) = pending.pop() {
        if members.insert(id) {
            pending.extend(terms(uses.graph, id));
            pending.extend(
                uses.users(id)
                    .iter()
                    .filter(|&&user| terms(uses.graph, user).contains(&id)),
            );
        }
    }
    members
}

/// `None` if anything that touches the stream would notice a rotation.
fn classify(uses: &Uses, members: &BTreeSet<NodeId>, size: usize) -> Option<Stream> {
    let graph = uses.graph;
    let mut stream = Stream::default();
    for &id in members {
        if graph.outputs().contains(&id) || graph[id].ty.shape.last() != Some(&size) {
            return None;
        }
        match &graph[id].op {
            Op::Linear => stream.writers.push(uses.linear_weight(id)?),
            Op::Gather => stream.vectors.push(uses.own_constant(id, 0)?),
            Op::Constant(_) => stream.vectors.push(id),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Convert => {}
            Op::Binary(BinaryOp::Mul) if !terms(graph, id).is_empty() => {}
            Op::Input
            | Op::Conv2d { .. }
            | Op::Pool { .. }
            | Op::MatMul
            | Op::Binary(BinaryOp::Mul | BinaryOp::Div)
            | Op::Reduce { .. }
            | Op::LayerNorm { .. }
            | Op::Pad { .. }
            | Op::Composite(_)
            | Op::Unary(_)
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Concat { .. } => return None,
        }
        for &user in uses
            .users(id)
            .iter()
            .filter(|&&user| !terms(graph, user).contains(&id))
        {
            if matches!(graph[user].op, Op::RmsNorm { .. })
                && graph[user].inputs[0] == id
                && !graph.outputs().contains(&user)
            {
                let norm_weight = uses.own_constant(user, 1)?;
                for &reader in uses.users(user) {
                    stream
                        .readers
                        .push((uses.linear_weight(reader)?, Some(norm_weight)));
                }
            } else {
                stream.readers.push((
                    uses.linear_weight(user).filter(|&weight| weight != id)?,
                    None,
                ));
            }
        }
    }
    Some(stream)
}

fn rotate_stream(
    graph: &Graph,
    rotated: &mut Graph,
    stream: Stream,
    rotation: Arc<Orthogonal>,
) -> Result<(), Error> {
    for &(weight, norm_weight) in &stream.readers {
        if let Some((norm_weight, constant)) =
            norm_weight.and_then(|norm_weight| Some((norm_weight, graph[norm_weight].constant()?)))
        {
            let factors = constant.load_real()?;
            rotated.map_constant(weight, move |values| scale_columns(values, &factors));
            rotated.map_constant(norm_weight, |values| values.fill(1.0));
        }
    }
    for id in stream
        .readers
        .iter()
        .map(|&(weight, _)| weight)
        .chain(stream.vectors)
    {
        let rotation = rotation.clone();
        rotated.map_constant(id, move |values| rotation.rotate_rows(values));
    }
    for id in stream.writers {
        let rotation = rotation.clone();
        let width = graph[id].ty.shape[1];
        rotated.map_constant(id, move |values| rotation.rotate_columns(values, width));
    }
    Ok(())
}
