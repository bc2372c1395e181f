//! Finds attention in a graph, by its structure.

use ptero_exir::{BinaryOp, NodeId, Op};

use crate::edit::Edits;

/// `softmax(queries · keys + mask) · values`
pub(crate) struct Attention {
    /// The product of queries and keys.
    pub scores: NodeId,
    /// The product of probabilities and values.
    pub mixed: NodeId,
}

pub(crate) fn find_attention(edits: &Edits) -> Vec<Attention> {
    let graph = edits.graph;
    let from_scores = |scores: NodeId| {
        let mut next = edits.only_user(scores)?;
        if graph[next].op == Op::Binary(BinaryOp::Add) {
            next = edits.only_user(next)?;
        }
        let mixed = edits
            .only_user(next)
            .filter(|_| graph[next].op == Op::Softmax)?;
        (graph[mixed].op == Op::MatMul && graph[mixed].inputs[0] == next)
            .then_some(Attention { scores, mixed })
    };
    graph
        .nodes()
        .filter(|(_, node)| node.op == Op::MatMul)
        .filter_map(|(id, _)| from_scores(id))
        .collect()
}

/// Looks through a concatenation along `axis` of a cache input and new entries, to the new entries.
pub(crate) fn behind_cache(edits: &Edits, id: NodeId, axis: usize) -> Option<NodeId> {
    let graph = edits.graph;
    edits.only_user(id)?;
    match (&graph[id].op, graph[id].inputs.as_slice()) {
        (Op::Concat { axis: joined }, &[cache, new]) => {
            let is_cache =
                *joined == axis && graph[cache].op == Op::Input && edits.only_user(cache).is_some();
            // The new entries are an output too, which the caller feeds back as the cache.
            (is_cache && edits.users(new) == [id]).then_some(new)
        }
        _ => Some(id),
    }
}
