//! The passes that make an imported graph as plain as one that was written for the NPU.

mod activations;
mod fold_scales;
mod norms;
mod ranges;
mod ranks;

use ptero_exir::passes::{Pass, remove_dead_code, simplify};
use ptero_exir::{Error, Graph, Node, NodeId};
pub use ranges::exact_encodings;

const PASSES: [Pass; 8] = [
    simplify,
    activations::recognize_activations,
    norms::recognize_norms,
    remove_dead_code,
    fold_scales::fold_scales,
    simplify,
    ranks::lower_ranks,
    simplify,
];

pub fn run(graph: &Graph) -> Result<Graph, Error> {
    let mut passes = PASSES.iter();
    passes.try_fold(remove_dead_code(graph)?, |graph, pass| pass(&graph))
}

/// The value of a constant that has one element.
fn scalar(graph: &Graph, id: NodeId) -> Option<f32> {
    let constant = graph[id]
        .constant()
        .filter(|it| it.ty().element_count() == 1)?;
    constant.load_real().ok()?.first().copied()
}

/// A name for a node that a pass adds on the way to `node`.
fn step_name(node: &Node, step: &str) -> String {
    format!("{}.{step}", node.name)
}
