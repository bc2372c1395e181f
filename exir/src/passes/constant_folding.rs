//! Moves work on constants from run time to export time.

use super::{is_float_convert, output_table, remove_dead_code};
use crate::{Constant, Error, Graph, execute};

/// Replaces each node that depends only on constants with a lazy constant of the same name, and
/// removes dead code. Nothing is computed until that constant is loaded.
///
/// A node with more elements than its inputs together stays, so that the program does not grow.
pub fn fold_constants(graph: &Graph) -> Result<Graph, Error> {
    let is_output = output_table(graph);
    let mut is_known = vec![false; graph.len()];
    // Only the end of a chain of known nodes needs a constant.
    let mut is_needed = vec![false; graph.len()];
    for (id, node) in graph.nodes() {
        let input_elements = node
            .inputs
            .iter()
            .map(|&input| graph[input].ty.element_count());
        let folds = !node.inputs.is_empty()
            && node.inputs.iter().all(|input| is_known[input.index()])
            && node.ty.element_count() <= input_elements.sum()
            && !is_output[id.index()]
            && !is_float_convert(graph, id);
        is_known[id.index()] = folds || node.constant().is_some();
        for input in &node.inputs {
            is_needed[input.index()] |= !folds;
        }
    }
    let folded = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        if inputs.is_empty() || !is_known[id.index()] || !is_needed[id.index()] {
            return builder.copy(node, inputs);
        }
        let recipe = graph.subgraph(&graph.ancestors(&[id]), &[id])?;
        let load = move || Ok(execute(&recipe, Vec::new())?.remove(0));
        builder.constant(&node.name, Constant::lazy(node.ty.clone(), load))
    })?;
    remove_dead_code(&folded)
}
