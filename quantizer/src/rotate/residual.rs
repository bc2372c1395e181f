//! Rotates residual streams: sums that are written by projections and tables, and read by
//! projections through RMS norms. A norm with no gain commutes with any rotation.

use std::collections::BTreeSet;
use std::sync::Arc;

use ptero_exir::{BinaryOp, NodeId, Op};
use rand::Rng;

use super::orthogonal::Orthogonal;
use crate::Error;
use crate::edit::{Edits, scale_columns};

/// The constants that must turn with one stream.
#[derive(Default)]
struct Stream {
    /// Tables and biases, whose rows are vectors of the stream.
    vectors: Vec<NodeId>,
    /// Weights whose outputs are added to it.
    writers: Vec<NodeId>,
    /// Weights that read it, each with the gain of the norm in between.
    readers: Vec<(NodeId, Option<NodeId>)>,
}

pub(super) fn rotate_streams(edits: &mut Edits, random: &mut impl Rng) -> Result<usize, Error> {
    let graph = edits.graph;
    let (mut visited, mut rotated) = (BTreeSet::new(), 0);
    for (_, node) in graph
        .nodes()
        .filter(|(_, node)| matches!(node.op, Op::RmsNorm { .. }))
    {
        if visited.contains(&node.inputs[0]) {
            continue;
        }
        let members = members_around(edits, node.inputs[0]);
        let size = node.ty.shape.last().copied().filter(|&size| size > 0);
        if let Some((size, stream)) =
            size.and_then(|size| Some((size, classify(edits, &members, size)?)))
        {
            turn(edits, stream, Arc::new(Orthogonal::random(size, random)))?;
            rotated += 1;
        }
        visited.extend(members);
    }
    Ok(rotated)
}

pub(crate) fn is_linear_in_inputs(op: &Op) -> bool {
    matches!(op, Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Convert)
}

/// All values joined to `start` by additions and conversions.
pub(crate) fn members_around(edits: &Edits, start: NodeId) -> BTreeSet<NodeId> {
    let mut members = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(id) = pending.pop() {
        if members.insert(id) {
            if is_linear_in_inputs(&edits.graph[id].op) {
                pending.extend(&edits.graph[id].inputs);
            }
            pending.extend(
                edits
                    .users(id)
                    .iter()
                    .filter(|&&user| is_linear_in_inputs(&edits.graph[user].op)),
            );
        }
    }
    members
}

/// `None` if anything that touches the stream would notice a rotation.
fn classify(edits: &Edits, members: &BTreeSet<NodeId>, size: usize) -> Option<Stream> {
    let graph = edits.graph;
    let mut stream = Stream::default();
    for &id in members {
        if graph.outputs().contains(&id) || graph[id].ty.shape.last() != Some(&size) {
            return None;
        }
        match &graph[id].op {
            Op::Linear => stream.writers.push(edits.linear_weight(id)?),
            Op::Gather => stream.vectors.push(edits.own_constant(id, 0)?),
            Op::Constant(_) => stream.vectors.push(id),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Convert => {}
            Op::Input
            | Op::Conv2d { .. }
            | Op::Pool { .. }
            | Op::MatMul
            | Op::Binary(BinaryOp::Mul)
            | Op::Unary(_)
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Concat { .. } => return None,
        }
        for &user in edits
            .users(id)
            .iter()
            .filter(|&&user| !is_linear_in_inputs(&graph[user].op))
        {
            if matches!(graph[user].op, Op::RmsNorm { .. })
                && graph[user].inputs[0] == id
                && !graph.outputs().contains(&user)
            {
                let gain = edits.own_constant(user, 1)?;
                for &reader in edits.users(user) {
                    stream
                        .readers
                        .push((edits.linear_weight(reader)?, Some(gain)));
                }
            } else {
                stream.readers.push((
                    edits.linear_weight(user).filter(|&weight| weight != id)?,
                    None,
                ));
            }
        }
    }
    Some(stream)
}

fn turn(edits: &mut Edits, stream: Stream, rotation: Arc<Orthogonal>) -> Result<(), Error> {
    let graph = edits.graph;
    for &(weight, gain) in &stream.readers {
        if let Some((gain, constant)) = gain.and_then(|gain| Some((gain, graph[gain].constant()?)))
        {
            let factors = constant.load_real()?;
            edits.change(weight, move |values| scale_columns(values, &factors));
            edits.change(gain, |values| values.fill(1.0));
        }
    }
    for id in stream
        .readers
        .iter()
        .map(|&(weight, _)| weight)
        .chain(stream.vectors)
    {
        let rotation = rotation.clone();
        edits.change(id, move |values| rotation.rotate_rows(values));
    }
    for id in stream.writers {
        let (rotation, width) = (rotation.clone(), graph[id].ty.shape[1]);
        edits.change(id, move |values| rotation.rotate_columns(values, width));
    }
    Ok(())
}
