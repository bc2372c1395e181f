//! Passes that suit every backend.
//!
//! A pass is a function from a graph to a new graph. Each one here keeps the results, the inputs,
//! the names of the outputs, and the name of every node that survives, and loads no constant.
//!
//! A float [`Op::Convert`] marks a place where the quantizer may change the encoding, so only
//! [`remove_float_converts`] touches one.

mod common_subexpressions;
mod composites;
mod constant_folding;
mod no_ops;

pub use common_subexpressions::merge_common_subexpressions;
pub use composites::expand_composites;
pub use constant_folding::fold_constants;
pub use no_ops::{remove_float_converts, remove_no_ops};

use crate::{Element, Error, Graph, NodeId, Op};

/// The signature of a pass.
pub type Pass = fn(&Graph) -> Result<Graph, Error>;

/// The passes of [`simplify`], in order, with their names.
pub const SIMPLIFY: &[(&str, Pass)] = &[
    ("remove_no_ops", remove_no_ops),
    ("fold_constants", fold_constants),
    ("merge_common_subexpressions", merge_common_subexpressions),
    ("remove_dead_code", remove_dead_code),
];

/// Runs the passes of [`SIMPLIFY`].
pub fn simplify(graph: &Graph) -> Result<Graph, Error> {
    SIMPLIFY
        .iter()
        .try_fold(graph.clone(), |graph, (_, pass)| pass(&graph))
}

/// Removes the nodes that no output depends on. Inputs stay, because callers pass them.
pub fn remove_dead_code(graph: &Graph) -> Result<Graph, Error> {
    let live = graph.ancestors(&[graph.inputs(), graph.outputs()].concat());
    graph.subgraph(&live, graph.outputs())
}

fn is_float_convert(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    node.op == Op::Convert
        && node.ty.element == Element::F32
        && graph[node.inputs[0]].ty.element == Element::F32
}

/// Whether each node is an output.
fn output_table(graph: &Graph) -> Vec<bool> {
    let mut is_output = vec![false; graph.len()];
    for output in graph.outputs() {
        is_output[output.index()] = true;
    }
    is_output
}
