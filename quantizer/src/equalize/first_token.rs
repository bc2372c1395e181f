//! Scales down the residual stream of a text's first token, where it is massive.
//!
//! Many models park attention on the first token, whichever it is, and mark it with values hundreds
//! of times the others'. That one row would set every range. The stream is read only through RMS
//! norms, so a factor on a whole row changes nothing but epsilon's effect. The factor is looked up
//! by position, inside the graph, so it works under any runner.

use std::collections::HashMap;

use ptero_exir::{BinaryOp, Constant, NodeId, Op, Tensor};

use crate::Error;
use crate::edit::{Edits, Insertion, Operand};

/// Up to this many times the other tokens' peak, the first costs them too few bits to matter.
const HARMLESS_PEAK: f32 = 16.0;
/// The divisors of 255, whose inverses are exact in 8 and in 16 bits.
const DIVISORS: [f32; 4] = [255.0, 85.0, 51.0, 15.0];

/// The largest magnitude in a value's rows at position 0, and in its others.
#[derive(Clone, Copy, Default)]
pub(super) struct Peaks {
    first: f32,
    others: f32,
}

impl Peaks {
    pub fn of(value: &Tensor, is_first: &[bool]) -> Self {
        let (real, mut peaks) = (value.to_real(), Self::default());
        for (row, &is_first) in real.chunks(real.len() / is_first.len()).zip(is_first) {
            let peak = if is_first {
                &mut peaks.first
            } else {
                &mut peaks.others
            };
            *peak = row.iter().fold(*peak, |peak, x| peak.max(x.abs()));
        }
        peaks
    }

    pub fn merge(&mut self, other: Self) {
        (self.first, self.others) = (self.first.max(other.first), self.others.max(other.others));
    }

    fn ratio(self) -> f32 {
        if self.others > 0.0 {
            self.first / self.others
        } else {
            0.0
        }
    }
}

/// A sum of the stream and a branch.
#[derive(Clone, Copy)]
pub(super) struct Addition {
    pub sum: NodeId,
    /// Which operand is the branch.
    branch: usize,
}

/// The additions that end a residual stream, in order, as far back as only norms read it.
pub(super) fn find_additions(edits: &Edits, rows: &[usize]) -> Vec<Addition> {
    let graph = edits.graph;
    let is_norm = |id: &NodeId| matches!(graph[*id].op, Op::RmsNorm { .. });
    let is_read_by_norm = |id: &NodeId| edits.users(*id).iter().any(is_norm);
    let last_norm = graph.nodes().rev().map(|(id, _)| id).find(is_norm);
    let (mut additions, mut next) = (Vec::new(), None);
    let mut stream = last_norm.map(|norm| graph[norm].inputs[0]);
    while let Some(sum) = stream.take() {
        let node = &graph[sum];
        let fits = node.op == Op::Binary(BinaryOp::Add)
            && node.ty.shape.split_last().is_some_and(|it| it.1 == rows)
            && node.ty.element_count() > 0
            && !graph.outputs().contains(&sum)
            && (edits.users(sum).iter()).all(|user| is_norm(user) || Some(*user) == next);
        if let Some(own) = node
            .inputs
            .iter()
            .position(is_read_by_norm)
            .filter(|_| fits)
        {
            let branch = 1 - own;
            additions.insert(0, Addition { sum, branch });
            (stream, next) = (Some(node.inputs[own]), Some(sum));
        }
    }
    additions
}

/// Shrinks the first token from the addition at which it becomes massive. Returns the number of
/// additions from there on.
pub(super) fn shrink(
    edits: &mut Edits,
    additions: &[Addition],
    peaks: &HashMap<NodeId, Peaks>,
    (positions, context): (NodeId, usize),
) -> Result<usize, Error> {
    let ratio = |it: &Addition| peaks[&it.sum].ratio();
    let Some(start) = additions.iter().position(|it| ratio(it) > HARMLESS_PEAK) else {
        return Ok(0);
    };
    let largest = additions.iter().map(ratio).fold(0.0, f32::max);
    let mut factors = vec![1.0; context];
    factors[0] /= DIVISORS.into_iter().find(|&it| it < largest).unwrap_or(1.0);
    let table = Constant::new(Tensor::from_f32([context, 1], factors)?);

    let stream = (additions[start].sum, 1 - additions[start].branch);
    let branches = additions[start..]
        .iter()
        .map(|&it| ahead_of_large_values(edits, it));
    for (user, operand) in branches.chain([stream]).collect::<Vec<_>>() {
        let insertion = Insertion {
            name: format!("{}.first_token{operand}", edits.graph[user].name),
            op: BinaryOp::Mul,
            operand: Operand::Rows {
                name: "first_token",
                table: table.clone(),
                indices: positions,
            },
        };
        edits.insert_at(user, operand, insertion);
    }
    Ok(additions.len() - start)
}

/// The earliest operand that a branch is proportional to, as its reader and its position there.
fn ahead_of_large_values(edits: &Edits, Addition { sum, branch }: Addition) -> (NodeId, usize) {
    let graph = edits.graph;
    let is_own = |id: NodeId, op: Op| graph[id].op == op && edits.only_user(id).is_some();
    let output = graph[sum].inputs[branch];
    if !is_own(output, Op::Linear) {
        return (sum, branch);
    }
    let hidden = graph[output].inputs[0];
    if is_own(hidden, Op::Binary(BinaryOp::Mul))
        && graph[graph[hidden].inputs[1]].ty == graph[hidden].ty
    {
        (hidden, 1)
    } else {
        (output, 0)
    }
}
