//! How much a mask must take from the scores that it rules out.

use ptero_exir::{
    BinaryOp, Encoding, Error, Graph, NodeId, Op, ReduceKind, Tensor, execute_observed,
};
use ptero_quantizer::{Override, Width};

const SAMPLES: usize = 3;
/// A score this far below the best has no weight in 16 bits.
const NEGLIGIBLE: f32 = 32.0;
/// Scores lie on both sides of zero, and other inputs may have larger ones than these samples.
const ROOM: f32 = 3.0;

/// The least that serves, as the masked scores share their 16 bits with it. `graph` has masks of
/// the `great` depth.
pub(super) fn depth(graph: &Graph, great: f32, samples: &[Vec<Tensor>]) -> Result<f32, Error> {
    let mut is_watched = vec![false; graph.len()];
    for (_, node) in graph.nodes() {
        if let Op::Softmax
        | Op::Reduce {
            kind: ReduceKind::Max,
            ..
        } = node.op
        {
            is_watched[node.inputs[0].index()] = true;
        }
    }
    let mut largest = 0.0_f32;
    let mut observe = |id: NodeId, _, value: &Tensor| {
        if is_watched[id.index()] {
            let unmasked = |score: &f32| (score - great * (score / great).round()).abs();
            largest = value.to_real().iter().map(unmasked).fold(largest, f32::max);
        }
        Ok(())
    };
    let few = samples.iter().take(SAMPLES).cloned().collect();
    execute_observed(graph, few, &mut observe)?;
    Ok((ROOM * largest + NEGLIGIBLE).ceil())
}

/// Masked scores get room for the `depth`, which calibration misses if no sample has padding.
pub(super) fn overrides(graph: &Graph, depth: f32) -> Vec<Override> {
    const MIDDLE: i32 = 1 << 15;
    let encoding = Encoding {
        scale: depth / MIDDLE as f32,
        zero_point: MIDDLE,
    };
    let mut overrides = Vec::new();
    for (_, node) in graph.nodes().filter(|(_, node)| node.op == Op::Softmax) {
        let mut scores = &graph[node.inputs[0]];
        while let Op::Reshape | Op::Transpose { .. } = scores.op {
            scores = &graph[scores.inputs[0]];
        }
        if scores.op == Op::Binary(BinaryOp::Add) {
            overrides.push(Override::encoding(&scores.name, Width::U16, encoding));
        }
    }
    overrides
}
