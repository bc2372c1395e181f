//! A pass that lets the pieces of a wide result, such as a head's logits, go straight to memory.
//! It changes no value.
//!
//! The compiler joins pieces on their last axis in VTCM, padded to 32 rows, and spills what does
//! not fit. Short runs that are joined on another axis are written one by one.

use ptero_exir::{Error, Graph, Op};

const LEAST_WIDTH: usize = 8192;
const RUN: usize = 4096;
const FOLD: usize = 64;

/// Cuts the inputs of each wide `Concat` into runs, folds those into rows, and joins the rows. A
/// wide `Linear` that is an output of the graph counts as a single such input.
pub fn fold_concats(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let (batch, rows) = match node.ty.shape[..] {
            [batch, rows, width] if width >= LEAST_WIDTH => (batch, rows),
            _ => return builder.copy(node, inputs),
        };
        let pieces = match node.op {
            Op::Concat { axis: 2 } => inputs.to_vec(),
            Op::Linear if graph.outputs().contains(&id) => {
                let name = format!("{}.unfolded", node.name);
                vec![builder.apply_as(&name, Op::Linear, inputs, node.ty.element)?]
            }
            _ => return builder.copy(node, inputs),
        };
        let widths = Vec::from_iter(pieces.iter().map(|&it| builder.shape(it)[2]));
        let is_even = widths.iter().all(|it| it.is_multiple_of(FOLD));
        let fold = if is_even { FOLD } else { 1 };
        let mut runs = Vec::new();
        for (&piece, width) in pieces.iter().zip(widths) {
            for start in (0..width).step_by(RUN) {
                let name = |step| format!("{}.{step}{}", node.name, runs.len());
                let end = width.min(start + RUN);
                let run = builder.slice(&name("run"), piece, 2, start..end)?;
                let folded = [batch, rows, (end - start) / fold, fold];
                runs.push(builder.reshape(&name("folded"), run, &folded)?);
            }
        }
        let joined = builder.concat(&format!("{}.joined", node.name), &runs, 2)?;
        builder.reshape(&node.name, joined, &node.ty.shape)
    })
}
