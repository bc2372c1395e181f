//! Evens out channels that one per-tensor encoding must cover, where a rotation cannot be folded.
//!
//! - Keys are centred and scaled channel by channel before they enter the cache, and queries are
//!   scaled back. Centring moves all scores of a row alike, which softmax ignores and a soft cap
//!   does not, so capped keys are only scaled.
//! - In a gated projection, each hidden channel is scaled in the weight that makes it and scaled
//!   back in the weight that reads it, so that this one's columns are about equally large.
//! - So are the channels of a residual stream that cannot be rotated.
//! - In a decoder, the row of a text's first token is scaled down where it is massive.

mod findings;
mod residual;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ptero_exir::{BinaryOp, Constant, Graph, NodeId, Op, Tensor};

use self::findings::{Channel, Findings};
use self::residual::Stream;
use crate::attention::{Readers, find_readers};
use crate::decoder::FirstToken;
use crate::decoder::first_token::{Peaks, Shrinking};
use crate::matrix::{median, scale_columns};
use crate::uses::Uses;
use crate::{Error, Monitor};

/// An element-wise operation with a constant, which the first operand of a node passes through.
struct Scaling {
    /// Added to that node's name.
    suffix: &'static str,
    op: BinaryOp,
    by: Tensor,
}

/// For each node, its scalings in order.
type Scalings = HashMap<NodeId, Vec<Scaling>>;

/// Equalizes attention keys, gated projections and residual streams that norms write to, from
/// their statistics on `batches`. A decoder also gives its [`FirstToken`].
///
/// The graph's function stays as it is, except for a cache of keys, which is changed alike where it
/// enters and leaves. Keys are only touched where they pass an [`Op::Convert`].
pub fn equalize(
    graph: &Graph,
    batches: &[Vec<Tensor>],
    first_token: Option<FirstToken>,
    monitor: &mut dyn Monitor,
) -> Result<Graph, Error> {
    let uses = Uses::new(graph);
    let keys: Vec<Keys> = find_readers(&uses, |it| it.keys)
        .iter()
        .filter_map(|readers| Keys::find(&uses, readers))
        .collect();
    let gates: Vec<Gate> = graph
        .nodes()
        .filter_map(|(id, _)| Gate::find(&uses, id))
        .collect();
    monitor.matched("equalize_keys", keys.len());
    monitor.matched("equalize_gates", gates.len());
    let residuals = Stream::find_all(&uses);
    // Most models have none, and lose nothing by that.
    if !residuals.is_empty() {
        monitor.matched("equalize_residual", residuals.len());
    }
    let additions = first_token.map(|it| it.find_additions(&uses));
    let additions = additions.transpose()?.unwrap_or_default();
    if batches.is_empty() {
        return Ok(graph.clone());
    }

    let mut found = Findings::default();
    let by_row = residuals.iter().flat_map(|stream| stream.watched(&uses));
    for id in by_row.chain(gates.iter().map(|gate| gate.hidden)) {
        found.watch(id, graph[id].ty.shape.last().copied().unwrap_or(1));
    }
    for keys in &keys {
        found.watch(keys.source, keys.heads * keys.head_size);
    }
    (found.peaks).extend(additions.iter().map(|it| (it.sum, Peaks::default())));
    found.gather(graph, first_token.map(|it| it.positions), batches, monitor)?;
    let statistics = found.channels;

    let shrinking = first_token.and_then(|it| Shrinking::plan(it, &uses, &additions, &found.peaks));
    if let Some(shrinking) = &shrinking {
        monitor.matched("shrink_first_token", shrinking.additions);
    }
    let mut equalized = graph.clone();
    let mut scalings = Scalings::new();
    for keys in &keys {
        keys.equalize(graph, &mut scalings, &statistics[&keys.source])?;
    }
    for gate in gates {
        gate.equalize(graph, &mut equalized, &statistics[&gate.hidden])?;
    }
    for stream in residuals {
        stream.equalize(graph, &mut equalized, &mut scalings, &statistics)?;
    }
    scale_operands(&equalized, shrinking, scalings)
}

fn scale_operands(
    graph: &Graph,
    mut shrinking: Option<Shrinking>,
    mut scalings: Scalings,
) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let mut inputs = inputs.to_vec();
        if let Some(shrinking) = &mut shrinking {
            shrinking.scale_operands(builder, graph, id, &mut inputs)?;
        }
        for Scaling { suffix, op, by } in scalings.remove(&id).into_iter().flatten() {
            let name = format!("{}.{suffix}", node.name);
            let by = builder.constant(&format!("{name}.by"), Constant::new(by))?;
            inputs[0] = builder.apply(&name, Op::Binary(op), &[inputs[0], by])?;
        }
        Ok(builder.copy(node, &inputs)?)
    })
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
    // A row's codes share one range, which columns of one size use best. The activations have many
    // more bits, so their size counts only a little.
    let balance = |(channel, size): (&Channel, &f32)| {
        (channel.squares / channel.count).powf(0.05) / size.powf(0.45)
    };
    let factors: Vec<f32> = channels.iter().zip(&weight_sizes).map(balance).collect();
    let typical = median(&factors);
    let limited = |factor: &f32| (factor / typical).clamp(*limits.start(), *limits.end());
    Ok(factors.iter().map(limited).collect())
}

/// Keys `[batch, heads, rows, head_size]` on their way to a product with queries.
struct Keys {
    source: NodeId,
    convert: NodeId,
    /// Several, if layers share the keys.
    scores: Vec<NodeId>,
    heads: usize,
    head_size: usize,
    is_capped: bool,
}

impl Keys {
    fn find(uses: &Uses, readers: &Readers) -> Option<Self> {
        let graph = uses.graph;
        let transposed = &graph[readers.new];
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
            && uses.only_user(convert).is_some();
        let attentions = || readers.attentions.iter();
        fits.then(|| Self {
            source: graph[convert].inputs[0],
            convert,
            scores: attentions().map(|it| it.scores).collect(),
            heads,
            head_size,
            is_capped: attentions()
                .flat_map(|it| &it.chain)
                .any(|&id| matches!(graph[id].op, Op::Composite(_))),
        })
    }

    fn equalize(
        &self,
        graph: &Graph,
        scalings: &mut Scalings,
        channels: &[Channel],
    ) -> Result<(), Error> {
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

        let of_queries = self.scores.iter().map(|&scores| {
            let group = graph[scores].ty.shape[1] / self.heads;
            let heads = spans.chunks(self.head_size);
            let factors = heads.flat_map(|head| head.repeat(group)).collect();
            (scores, "queries", BinaryOp::Mul, factors)
        });
        let of_keys = [
            (self.convert, "centred", BinaryOp::Sub, centres),
            (
                self.convert,
                "scaled",
                BinaryOp::Mul,
                spans.iter().map(|span| span.recip()).collect(),
            ),
        ];
        let steps = of_keys.into_iter().skip(self.is_capped.into());
        for (user, suffix, op, values) in steps.chain(of_queries) {
            let shape = [1, values.len() / self.head_size, 1, self.head_size];
            let by = Tensor::from_f32(shape, values)?;
            scalings
                .entry(user)
                .or_default()
                .push(Scaling { suffix, op, by });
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
    fn find(uses: &Uses, hidden: NodeId) -> Option<Self> {
        let node = Some(&uses.graph[hidden])
            .filter(|node| node.op == Op::Binary(BinaryOp::Mul) && node.ty.element_count() > 0)?;
        let reader = uses.linear_weight(uses.only_user(hidden)?)?;
        let is_factor = |&&input: &&NodeId| {
            uses.only_user(input).is_some()
                && uses.graph[input].ty == node.ty
                && node.inputs[0] != node.inputs[1]
        };
        let writer = node
            .inputs
            .iter()
            .filter(is_factor)
            .find_map(|&input| uses.linear_weight(input))?;
        Some(Self {
            hidden,
            writer,
            reader,
        })
    }

    fn equalize(
        &self,
        graph: &Graph,
        equalized: &mut Graph,
        channels: &[Channel],
    ) -> Result<(), Error> {
        let factors = balance(graph, channels, &[self.reader], 0.5..=4.0)?;
        let inverse = factors.clone();
        let width = graph[self.writer].ty.shape[1];
        equalized.map_constant(self.writer, move |values| {
            for (row, factor) in values.chunks_exact_mut(width).zip(inverse.iter()) {
                row.iter_mut().for_each(|value| *value /= factor);
            }
        });
        equalized.map_constant(self.reader, move |values| scale_columns(values, &factors));
        Ok(())
    }
}
