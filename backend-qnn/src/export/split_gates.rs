//! A pass that computes a wide MLP's gate in runs of channels. It changes no value.
//!
//! Left whole, the gate, the up projection and their product do not fit on-chip memory together,
//! and the compiler then picks an order that spills attention as well.

use std::ops::Range;

use ptero_exir::{Builder, Error, Graph, NodeId, Op};

/// A hidden value is split if it takes more than this share of VTCM, into runs of half that.
const VTCM_PER_HIDDEN: u64 = 8;
const CHANNEL_TILE: usize = 64;

/// Rewrites the elementwise steps before each narrowing `Linear` as a concatenation of runs. The
/// nodes that it replaces stay behind, unread.
pub fn split_gates(graph: &Graph, vtcm_bytes: u64) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let (node, most_bytes) = (&graph[id], vtcm_bytes / VTCM_PER_HIDDEN);
        let is_wide_product = |&&hidden: &&NodeId| {
            node.op == Op::Linear
                && matches!(graph[hidden].op, Op::Binary(_))
                && width(graph, hidden) > width(graph, id)
                && graph[hidden].ty.byte_size() > most_bytes
        };
        let Some(&hidden) = node.inputs.first().filter(is_wide_product) else {
            return builder.copy(node, inputs);
        };
        let (ty, channels) = (&graph[hidden].ty, width(graph, hidden));
        let count = (2 * ty.byte_size()).div_ceil(most_bytes) as usize;
        let step = channels.div_ceil(count).next_multiple_of(CHANNEL_TILE);
        let run = |start| {
            again(
                graph,
                builder,
                hidden,
                channels,
                start..channels.min(start + step),
            )
        };
        let runs = (0..channels).step_by(step).map(run);
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        let joined = builder.concat(&format!("{}.runs", node.name), &runs, ty.shape.len() - 1)?;
        builder.copy(node, &[&[joined], &inputs[1..]].concat())
    })
}

fn width(graph: &Graph, id: NodeId) -> usize {
    graph[id].ty.shape.last().copied().unwrap_or(1)
}

/// The `run` of channels of the old node `id`, unless that is broadcast along all `channels`.
fn again(
    graph: &Graph,
    builder: &mut Builder,
    id: NodeId,
    channels: usize,
    run: Range<usize>,
) -> Result<NodeId, Error> {
    let node = &graph[id];
    let name = format!("{}.channels{}to{}", node.name, run.start, run.end);
    let whole = (builder.graph().find(&node.name)).expect("a rewrite keeps every name");
    if width(graph, id) != channels {
        return Ok(whole);
    }
    if let Some(known) = builder.graph().find(&name) {
        return Ok(known);
    }
    if !node.op.is_elementwise() {
        return builder.slice(&name, whole, node.ty.shape.len() - 1, run);
    }
    let operand = |&id| again(graph, builder, id, channels, run.clone());
    let operands = node.inputs.iter().map(operand);
    let operands = operands.collect::<Result<Vec<_>, _>>()?;
    builder.apply_as(&name, node.op.clone(), &operands, node.ty.element)
}

#[cfg(test)]
mod tests {
    use ptero_exir::passes::remove_dead_code;

    use super::*;
    use crate::export::sample::Sample;

    #[test]
    fn runs_of_any_size_give_the_same_values() {
        let source = "graph forward {
          gate = input : f32[1, 3, 200]
          up = input : f32[1, 3, 200]
          factor = input : f32[1, 3, 1]
          weight = input : f32[8, 200]
          capped = soft_cap(gate) cap=2 : f32[1, 3, 200]
          open = sigmoid(capped) : f32[1, 3, 200]
          silu = mul(capped, open) : f32[1, 3, 200]
          scaled = mul(up, factor) : f32[1, 3, 200]
          hidden = mul(silu, scaled) : f32[1, 3, 200]
          down = linear(hidden, weight) : f32[1, 3, 8]
          return down
        }";
        let sample = Sample::parse(source, |id, at| ((at + id.index() as u64) as f32).sin());
        let expected = sample.output_of(&sample.graph);
        for (most_bytes, runs) in [(2400, 1), (2000, 2), (10, 4)] {
            let split = split_gates(&sample.graph, most_bytes * VTCM_PER_HIDDEN).unwrap();
            let split = remove_dead_code(&split).unwrap();
            let products = split
                .nodes()
                .filter(|(_, it)| it.name.starts_with("hidden"));
            assert_eq!(products.count(), runs);
            assert_eq!(sample.output_of(&split), expected);
        }
    }
}
