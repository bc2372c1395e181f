//! Evens out a residual stream that norms write to, as in Gemma. Their weights stand between the
//! projections and the stream, where no projection can take them in, so the stream cannot be rotated.
//!
//! - Those norm weights make a few channels thousands of times as large as the rest, which one encoding
//!   then rounds coarsely at every addition. So the stream holds these channels scaled down, and
//!   they are scaled up again before each norm that reads it: that one coarse rounding stays in its
//!   branch, and does not pile up from layer to layer.
//! - What a reading norm gives is balanced against the weights after it, through its own weight.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ptero_exir::{BinaryOp, Graph, NodeId, Op, Tensor};

use super::{Channel, Scaling, Scalings, balance, median};
use crate::Error;
use crate::matrix::scale_columns;
use crate::rotate::{members_around, terms};
use crate::uses::Uses;

/// A channel up to this many times the typical one leaves that 12 of 16 bits, and stays as it is.
const HARMLESS_PEAK: f32 = 16.0;
/// Keeps the factors of the other channels, which are 1, precise in 16 bits.
const MAX_SHRINK: f32 = 255.0;
const MAX_BALANCE: f32 = 32.0;

#[derive(Default)]
pub(super) struct Stream {
    /// The weights of the norms that are added to it.
    writers: Vec<NodeId>,
    /// The sums whose first operand is rows of a table. A table may have too few bits to hold a
    /// channel scaled down, so its rows are scaled only here.
    entries: Vec<NodeId>,
    readers: Vec<Reader>,
    /// The weights that read the stream with no norm in between.
    direct_readers: Vec<NodeId>,
}

/// A norm of the stream, and the weights that read that.
struct Reader {
    norm: NodeId,
    norm_weight: NodeId,
    weights: Vec<NodeId>,
}

impl Stream {
    pub fn find_all(uses: &Uses) -> Vec<Self> {
        let (mut visited, mut streams) = (BTreeSet::new(), Vec::new());
        for (_, node) in uses.graph.nodes() {
            if matches!(node.op, Op::RmsNorm { .. }) && !visited.contains(&node.inputs[0]) {
                let members = members_around(uses, node.inputs[0]);
                streams.extend(Self::of(uses, &members));
                visited.extend(members);
            }
        }
        streams
    }

    /// `None` unless a norm writes to the stream, and only projections read it, most through norms.
    fn of(uses: &Uses, members: &BTreeSet<NodeId>) -> Option<Self> {
        let graph = uses.graph;
        let is_norm = |id: NodeId| matches!(graph[id].op, Op::RmsNorm { .. });
        let is_hidden = |id: NodeId| !graph.outputs().contains(&id);
        let (mut stream, ty) = (Self::default(), &graph[*members.first()?].ty);
        for &id in members {
            if !is_hidden(id) || graph[id].ty != *ty || ty.element_count() == 0 {
                return None;
            } else if is_norm(id) {
                stream.writers.push(uses.own_constant(id, 1)?);
            } else if !is_embedding(graph, id) {
                let (&first, others) = terms(graph, id).split_first()?;
                let is_mixed = others.iter().any(|&it| is_embedding(graph, it));
                if is_mixed {
                    return None;
                }
                stream
                    .entries
                    .extend(is_embedding(graph, first).then_some(id));
            }
            for &norm in uses.users(id) {
                if terms(graph, norm).contains(&id) {
                    continue;
                }
                if let Some(weight) = uses.linear_weight(norm) {
                    let is_shrunk = !is_embedding(graph, id);
                    stream.direct_readers.extend(is_shrunk.then_some(weight));
                    continue;
                }
                let norm_weight = uses.own_constant(norm, 1);
                let weights = uses.users(norm).iter().map(|&it| uses.linear_weight(it));
                stream.readers.push(Reader {
                    norm,
                    norm_weight: norm_weight.filter(|_| is_norm(norm) && is_hidden(norm))?,
                    weights: weights.collect::<Option<_>>()?,
                });
            }
        }
        members.iter().any(|&id| is_norm(id)).then_some(stream)
    }

    /// The values whose statistics [`equalize`](Self::equalize) needs.
    pub fn watched<'a>(&'a self, uses: &'a Uses) -> impl Iterator<Item = NodeId> + 'a {
        let both = |it: &Reader| [uses.graph[it.norm].inputs[0], it.norm];
        self.readers.iter().flat_map(both)
    }

    pub fn equalize(
        &self,
        graph: &Graph,
        equalized: &mut Graph,
        scalings: &mut Scalings,
        statistics: &HashMap<NodeId, Vec<Channel>>,
    ) -> Result<(), Error> {
        let mut shrink: Vec<f32> = Vec::new();
        for Reader {
            norm,
            norm_weight,
            weights,
        } in &self.readers
        {
            let channels = &statistics[&graph[*norm].inputs[0]];
            let peaks: Vec<f32> = channels.iter().map(|it| it.high.max(-it.low)).collect();
            let harmless = HARMLESS_PEAK * median(&peaks);
            shrink.resize(peaks.len(), 1.0);
            for (factor, peak) in shrink.iter_mut().zip(peaks) {
                *factor = factor.max(peak / harmless).min(MAX_SHRINK);
            }

            let limits = MAX_BALANCE.recip()..=MAX_BALANCE;
            let factors = balance(graph, &statistics[norm], weights, limits)?;
            divide_columns(equalized, *norm_weight, &factors);
            for &weight in weights {
                let factors = factors.clone();
                equalized.map_constant(weight, move |values| scale_columns(values, &factors));
            }
        }
        if shrink.iter().all(|&factor| factor == 1.0) {
            return Ok(());
        }
        for &writer in &self.writers {
            divide_columns(equalized, writer, &shrink);
        }
        for &weight in &self.direct_readers {
            let factors = shrink.clone();
            equalized.map_constant(weight, move |values| scale_columns(values, &factors));
        }
        let mut multiply_before = |user: NodeId, suffix, factors: Vec<f32>| {
            let op = BinaryOp::Mul;
            let by = Tensor::from_f32([factors.len()], factors)?;
            scalings
                .entry(user)
                .or_default()
                .push(Scaling { suffix, op, by });
            Ok::<_, Error>(())
        };
        for &sum in &self.entries {
            multiply_before(sum, "shrunk", shrink.iter().map(|it| it.recip()).collect())?;
        }
        for &Reader { norm, .. } in &self.readers {
            if !is_embedding(graph, graph[norm].inputs[0]) {
                multiply_before(norm, "restored", shrink.clone())?;
            }
        }
        Ok(())
    }
}

fn is_embedding(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let passes_on = matches!(node.op, Op::Convert | Op::Linear);
    node.op == Op::Gather || passes_on && is_embedding(graph, node.inputs[0])
}

fn divide_columns(graph: &mut Graph, id: NodeId, divisors: &[f32]) {
    let factors: Arc<[f32]> = divisors.iter().map(|it| it.recip()).collect();
    graph.map_constant(id, move |values| scale_columns(values, &factors));
}
