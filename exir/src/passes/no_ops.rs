//! Removes nodes that change nothing.

use super::{is_float_convert, output_table};
use crate::{Builder, Error, Graph, Node, NodeId, Op};

/// Removes reshapes, transposes, slices, pads, reductions and quantized converts that give their
/// input unchanged, and the empty parts of concatenations. A reshape of a reshape reads the first one's input.
///
/// An output that changes nothing becomes a reshape, which is the graph's plain copy.
pub fn remove_no_ops(graph: &Graph) -> Result<Graph, Error> {
    let is_output = output_table(graph);
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let inputs = needed_inputs(builder.graph(), node, inputs);
        let copies_one_input = match &node.op {
            Op::Reshape | Op::Slice { .. } | Op::Concat { .. } => inputs.len() == 1,
            Op::Pad { .. } | Op::Reduce { .. } => true,
            Op::Transpose { permutation } => permutation.is_sorted(),
            Op::Convert => !is_float_convert(graph, id),
            Op::Input
            | Op::Constant(_)
            | Op::Linear
            | Op::Conv2d { .. }
            | Op::Pool { .. }
            | Op::MatMul
            | Op::Binary(_)
            | Op::Unary(_)
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::LayerNorm { .. }
            | Op::Composite(_)
            | Op::Gather => false,
        };
        if copies_one_input && builder.graph()[inputs[0]].ty == node.ty {
            bypass(builder, node, inputs[0], is_output[id.index()])
        } else {
            builder.copy(node, &inputs)
        }
    })
}

/// Removes the converts from float to float, for a graph that will not be quantized.
pub fn remove_float_converts(graph: &Graph) -> Result<Graph, Error> {
    let is_output = output_table(graph);
    graph.rewrite(|builder, id, inputs| {
        if is_float_convert(graph, id) {
            bypass(builder, &graph[id], inputs[0], is_output[id.index()])
        } else {
            builder.copy(&graph[id], inputs)
        }
    })
}

fn needed_inputs(graph: &Graph, node: &Node, inputs: &[NodeId]) -> Vec<NodeId> {
    if let Op::Concat { axis } = node.op {
        let filled = |part: &NodeId| graph[*part].ty.shape[axis] > 0;
        let parts: Vec<NodeId> = inputs.iter().copied().filter(filled).collect();
        return if parts.is_empty() {
            vec![inputs[0]]
        } else {
            parts
        };
    }
    if node.op == Op::Reshape && graph[inputs[0]].op == Op::Reshape {
        return graph[inputs[0]].inputs.clone();
    }
    inputs.to_vec()
}

fn bypass(
    builder: &mut Builder,
    node: &Node,
    input: NodeId,
    is_output: bool,
) -> Result<NodeId, Error> {
    if is_output {
        builder.reshape(&node.name, input, &node.ty.shape)
    } else {
        Ok(input)
    }
}
