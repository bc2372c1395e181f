//! A pass that gives every matrix product whole tiles of rows. It changes no value.

use ptero_exir::{Error, Graph, Op};

use super::schedule::ROW_TILE;

/// Repeats the rows of each product's first operand up to whole tiles, and cuts the result back.
pub fn pad_rows(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let axis = node.ty.shape.len().saturating_sub(2);
        if node.op != Op::MatMul || node.ty.shape[axis].is_multiple_of(ROW_TILE) {
            return builder.copy(node, inputs);
        }
        let (rows, name) = (node.ty.shape[axis], |step| format!("{}.{step}", node.name));
        let padded = rows.next_multiple_of(ROW_TILE);
        let mut parts = vec![inputs[0]; padded / rows];
        if !padded.is_multiple_of(rows) {
            parts.push(builder.slice(&name("spare"), inputs[0], axis, 0..padded % rows)?);
        }
        let operands = [builder.concat(&name("padded"), &parts, axis)?, inputs[1]];
        let product = builder.apply_as(&name("tiles"), Op::MatMul, &operands, node.ty.element)?;
        builder.slice(&node.name, product, axis, 0..rows)
    })
}
