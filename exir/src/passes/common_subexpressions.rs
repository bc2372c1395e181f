//! Computes each value once.

use std::collections::HashMap;

use super::{is_float_convert, output_table};
use crate::{Error, Graph, NodeId, Op};

/// Replaces a node with an earlier one of the same operator, inputs and type.
///
/// Constants keep their own names, because the quantizer may treat equal data in different ways.
/// Each reader of a cache keeps its own concatenation, whose parts a backend reads where they lie.
pub fn merge_common_subexpressions(graph: &Graph) -> Result<Graph, Error> {
    let is_output = output_table(graph);
    let mut readers: HashMap<Vec<NodeId>, Vec<NodeId>> = HashMap::new();
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let joins_input =
            matches!(node.op, Op::Concat { .. }) && graph[node.inputs[0]].op == Op::Input;
        if inputs.is_empty() || is_float_convert(graph, id) || joins_input {
            return builder.copy(node, inputs);
        }
        let readers = readers.entry(inputs.to_vec()).or_default();
        let same = readers.iter().find(|&&earlier| {
            let earlier = &builder.graph()[earlier];
            earlier.op == node.op && earlier.ty == node.ty
        });
        match same {
            Some(&same) if !is_output[id.index()] => Ok(same),
            _ => builder.copy(node, inputs).inspect(|&new| readers.push(new)),
        }
    })
}
