//! Replaces composites with their bodies.

use crate::{Builder, Composite, Element, Error, Graph, Node, NodeId, Op};

/// Replaces each composite that `expands` accepts with its body. The result keeps the node's name,
/// and the body's other nodes get that name in front of theirs.
///
/// A body computes in floats, so quantized inputs and outputs get a convert.
pub fn expand_composites(
    graph: &Graph,
    mut expands: impl FnMut(NodeId, Composite) -> Result<bool, Error>,
) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        match node.op {
            Op::Composite(composite) if expands(id, composite)? => {
                add_body(builder, node, composite, inputs)
            }
            _ => builder.copy(node, inputs),
        }
    })
}

fn add_body(
    builder: &mut Builder,
    node: &Node,
    composite: Composite,
    inputs: &[NodeId],
) -> Result<NodeId, Error> {
    let shapes: Vec<&[usize]> = inputs.iter().map(|&input| builder.shape(input)).collect();
    let body = composite.body(&shapes)?;
    let output = body.outputs()[0];
    let is_float = node.ty.element == Element::F32;
    // A body's inputs are its first nodes.
    let mut new_ids = Vec::with_capacity(body.len());
    for (id, step) in body.nodes() {
        let name = match id == output && is_float {
            true => node.name.clone(),
            false => format!("{}.{}", node.name, step.name),
        };
        let new_id = match inputs.get(id.index()) {
            Some(&input) if builder.graph()[input].ty.element == Element::F32 => input,
            Some(&input) => builder.apply_as(&name, Op::Convert, &[input], Element::F32)?,
            None => {
                let operands: Vec<_> = step.inputs.iter().map(|it| new_ids[it.index()]).collect();
                builder.typed(&name, step.op.clone(), &operands, step.ty.clone())?
            }
        };
        new_ids.push(new_id);
    }
    let result = new_ids[output.index()];
    if is_float {
        return Ok(result);
    }
    builder.apply_as(&node.name, Op::Convert, &[result], node.ty.element)
}
