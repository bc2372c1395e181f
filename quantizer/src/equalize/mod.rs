//! Evens out channels that one per-tensor encoding must cover, where a rotation cannot be folded.
//!
//! - Keys are centred and scaled channel by channel before they enter the cache, and queries are
//!   scaled back. Centring moves all scores of a row alike, which softmax ignores and a soft cap
//!   does not, so capped keys are only scaled.
//! - In a gated projection, each hidden channel is scaled in the weight that makes it and scaled
//!   back in the weight that reads it, so that the large ones keep their precision.
//! - So are the channels of a residual stream that cannot be rotated.
//! - The row of a text's first token is scaled down where it is massive.

mod findings;
mod first_token;
mod residual;

use std::ops::RangeInclusive;
use std::sync::Arc;

use ptero_exir::{Attention, BinaryOp, Constant, Graph, NodeId, Op, Tensor};

use self::findings::{Channel, Findings};
use self::first_token::Peaks;
use self::residual::Stream;
use crate::attention::{find_attention, new_entries};
use crate::edit::{Edits, Insertion, Operand, scale_columns};
use crate::matrix::median;
use crate::{Error, Monitor};

/// Equalizes attention keys, gated projections and residual streams that norms write to, from
/// their statistics on `batches`.
///
/// The graph's function stays as it is, except for a cache of keys, which is changed alike where it
/// enters and leaves. Keys are only touched where they pass an [`Op::Convert`].
pub fn equalize(
    graph: &Graph,
    batches: &[Vec<Tensor>],
    monitor: &mut dyn Monitor,
) -> Result<Graph, Error> {
    equalize_rows(graph, None, batches, monitor)
}

/// Like [`equalize`], for a decoder whose input `positions` gives each token a position below
/// `context`. Where `batches` show massive activations at position 0, that row is scaled down. So
/// each text in these batches, and in those of calibration, must start there.
pub fn equalize_decoder(
    graph: &Graph,
    positions: NodeId,
    context: usize,
    batches: &[Vec<Tensor>],
    monitor: &mut dyn Monitor,
) -> Result<Graph, Error> {
    equalize_rows(graph, Some((positions, context)), batches, monitor)
}

fn equalize_rows(
    graph: &Graph,
    positions: Option<(NodeId, usize)>,
    batches: &[Vec<Tensor>],
    monitor: &mut dyn Monitor,
) -> Result<Graph, Error> {
    let mut edits = Edits::new(graph);
    let keys: Vec<Keys> = find_attention(&edits)
        .iter()
        .filter_map(|attention| Keys::find(&edits, attention))
        .collect();
    let gates: Vec<Gate> = graph
        .nodes()
        .filter_map(|(id, _)| Gate::find(&edits, id))
        .collect();
    monitor.matched("equalize_keys", keys.len());
    monitor.matched("equalize_gates", gates.len());
    let residuals = Stream::find_all(&edits);
    // Most models have none, and lose nothing by that.
    if !residuals.is_empty() {
        monitor.matched("equalize_residual", residuals.len());
    }
    let additions = positions.map_or_else(Vec::new, |(id, _)| {
        first_token::find_additions(&edits, &graph[id].ty.shape)
    });
    let mut found = Findings::default();
    let by_row = residuals.iter().flat_map(|stream| stream.watched(&edits));
    for id in by_row.chain(gates.iter().map(|gate| gate.hidden)) {
        found.watch(id, graph[id].ty.shape.last().copied().unwrap_or(1));
    }
    for keys in &keys {
        found.watch(keys.source, keys.heads * keys.head_size);
    }
    (found.peaks).extend(additions.iter().map(|it| (it.sum, Peaks::default())));
    if batches.is_empty() {
        return Ok(graph.clone());
    }
    found.gather(graph, positions.map(|it| it.0), batches, monitor)?;
    let statistics = found.channels;

    if let Some(positions) = positions {
        let count = first_token::shrink(&mut edits, &additions, &found.peaks, positions)?;
        // A model without massive activations loses nothing by that.
        if count > 0 {
            monitor.matched("shrink_first_token", count);
        }
    }
    for keys in keys {
        keys.equalize(&mut edits, &statistics[&keys.source])?;
    }
    for gate in gates {
        gate.equalize(&mut edits, &statistics[&gate.hidden])?;
    }
    for stream in residuals {
        stream.equalize(&mut edits, &statistics)?;
    }
    edits.apply()
}

/// What to divide each channel by, and to multiply its column in the weights `readers` with.
fn balance(
    graph: &Graph,
    channels: &[Channel],
    readers: &[NodeId],
    limits: RangeInclusive<f32>,
) -> Result<Arc<[f32]>, Error> {
    let mut weight_sizes = vec![1e-20; channels.len()];
    for reader in readers.iter().filter_map(|&id| graph[id].constant()) {
        for row in reader.load_real()?.chunks_exact(channels.len()) {
            weight_sizes
                .iter_mut()
                .zip(row)
                .for_each(|(size, weight)| *size += weight * weight);
        }
    }
    // With equal steps along a row, the output's error is least when a channel's weights are
    // as large as its activations.
    let balance =
        |(channel, size): (&Channel, &f32)| (channel.squares / channel.count / size).powf(0.25);
    let factors: Vec<f32> = channels.iter().zip(&weight_sizes).map(balance).collect();
    let typical = median(&factors);
    let limited = |factor: &f32| (factor / typical).clamp(*limits.start(), *limits.end());
    Ok(factors.iter().map(limited).collect())
}

/// Keys `[batch, heads, rows, head_size]` on their way to a product with queries.
#[derive(Clone, Copy)]
struct Keys {
    source: NodeId,
    convert: NodeId,
    scores: NodeId,
    heads: usize,
    head_size: usize,
    is_capped: bool,
}

impl Keys {
    fn find(edits: &Edits, attention: &Attention) -> Option<Self> {
        let graph = edits.graph;
        let transposed = &graph[new_entries(edits, attention.keys)?];
        let convert = *transposed.inputs.first()?;
        let &[_, heads, _, head_size] = graph[convert].ty.shape.as_slice() else {
            return None;
        };
        let fits = transposed.op
            == Op::Transpose {
                permutation: vec![0, 1, 3, 2],
            }
            && graph[convert].op == Op::Convert
            && graph[convert].ty.element_count() > 0
            && edits.only_user(convert).is_some();
        fits.then(|| Self {
            source: graph[convert].inputs[0],
            convert,
            scores: attention.scores,
            heads,
            head_size,
            is_capped: attention
                .chain
                .iter()
                .any(|&id| graph.composite(id).is_some()),
        })
    }

    fn equalize(self, edits: &mut Edits, channels: &[Channel]) -> Result<(), Error> {
        let graph = edits.graph;
        let centres: Vec<f32> = channels
            .iter()
            .map(|channel| (channel.low + channel.high) / 2.0)
            .collect();
        let spans: Vec<f32> = channels
            .iter()
            .map(|channel| channel.high - channel.low)
            .collect();
        // The limits keep both factors precise in 16 bits, and guard against a channel that
        // calibration hardly moved.
        let typical = median(&spans);
        let spans: Vec<f32> = spans
            .iter()
            .map(|span| (span / typical).clamp(0.5, 16.0))
            .collect();

        let query_heads = graph[self.scores].ty.shape[1];
        let for_queries = spans
            .chunks(self.head_size)
            .flat_map(|head| head.repeat(query_heads / self.heads))
            .collect();
        let steps = [
            (self.convert, "centred", BinaryOp::Sub, centres),
            (
                self.convert,
                "scaled",
                BinaryOp::Mul,
                spans.iter().map(|span| span.recip()).collect(),
            ),
            (self.scores, "queries", BinaryOp::Mul, for_queries),
        ];
        for (user, suffix, op, values) in steps.into_iter().skip(self.is_capped.into()) {
            let shape = [1, values.len() / self.head_size, 1, self.head_size];
            let constant = Constant::new(Tensor::from_f32(shape, values)?);
            edits.insert_before(
                user,
                Insertion {
                    name: format!("{}.{suffix}", graph[user].name),
                    op,
                    operand: Operand::Constant(constant),
                },
            );
        }
        Ok(())
    }
}

/// `reader · (gate * (writer · x))`
struct Gate {
    hidden: NodeId,
    writer: NodeId,
    reader: NodeId,
}

impl Gate {
    fn find(edits: &Edits, hidden: NodeId) -> Option<Self> {
        let node = Some(&edits.graph[hidden])
            .filter(|node| node.op == Op::Binary(BinaryOp::Mul) && node.ty.element_count() > 0)?;
        let reader = edits.linear_weight(edits.only_user(hidden)?)?;
        let is_factor = |&&input: &&NodeId| {
            edits.only_user(input).is_some()
                && edits.graph[input].ty == node.ty
                && node.inputs[0] != node.inputs[1]
        };
        let writer = node
            .inputs
            .iter()
            .filter(is_factor)
            .find_map(|&input| edits.linear_weight(input))?;
        Some(Self {
            hidden,
            writer,
            reader,
        })
    }

    fn equalize(&self, edits: &mut Edits, channels: &[Channel]) -> Result<(), Error> {
        let graph = edits.graph;
        let factors = balance(graph, channels, &[self.reader], 0.5..=4.0)?;
        let (inverse, width) = (factors.clone(), graph[self.writer].ty.shape[1]);
        edits.change(self.writer, move |values| {
            for (row, factor) in values.chunks_exact_mut(width).zip(inverse.iter()) {
                row.iter_mut().for_each(|value| *value /= factor);
            }
        });
        edits.change(self.reader, move |values| scale_columns(values, &factors));
        Ok(())
    }
}
