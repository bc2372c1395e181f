//! Finds the RMS and layer norms that a model spells out. As one operator they round once, and no
//! square has to fit into 16 bits.

use ptero_exir::{
    BinaryOp, Builder, Constant, Error, Graph, NodeId, Op, ReduceKind, Tensor, UnaryOp,
};

use super::scalar;

pub fn recognize_norms(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let Some((x, epsilon)) = rms_norm(builder.graph(), &node.op, inputs) else {
            return builder.copy(node, inputs);
        };
        let width = node.ty.shape[node.ty.shape.len() - 1];
        let row = |value| Tensor::from_f32([width], vec![value; width]).map(Constant::new);
        match uncentred(builder, x) {
            Some(x) => builder.layer_norm(&node.name, x, row(1.0)?, row(0.0)?, epsilon),
            None => builder.rms_norm(&node.name, x, row(1.0)?, epsilon),
        }
    })
}

fn operands<'a>(graph: &'a Graph, id: NodeId, op: &Op) -> Option<&'a [NodeId]> {
    (graph[id].op == *op).then_some(&graph[id].inputs)
}

/// The value of which `id` is the mean along the last axis.
fn averaged(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let mean = Op::Reduce {
        kind: ReduceKind::Mean,
        axes: vec![graph[id].ty.shape.len().checked_sub(1)?],
    };
    Some(operands(graph, id, &mean)?[0])
}

/// The `x` and the epsilon of `x / sqrt(mean(x²) + epsilon)`.
fn rms_norm(graph: &Graph, op: &Op, inputs: &[NodeId]) -> Option<(NodeId, f32)> {
    let (root, orders): (_, &[[usize; 2]]) = match op {
        Op::Binary(BinaryOp::Mul) => (UnaryOp::Rsqrt, &[[0, 1], [1, 0]]),
        Op::Binary(BinaryOp::Div) => (UnaryOp::Sqrt, &[[0, 1]]),
        _ => return None,
    };
    orders.iter().find_map(|order| {
        let [x, divisor] = order.map(|position| inputs[position]);
        let sum = operands(graph, divisor, &Op::Unary(root))?[0];
        let terms = operands(graph, sum, &Op::Binary(BinaryOp::Add))?;
        let epsilon = scalar(graph, terms[1]).filter(|it| (0.0..1.0).contains(it))?;
        let factors = operands(
            graph,
            averaged(graph, terms[0])?,
            &Op::Binary(BinaryOp::Mul),
        )?;
        (factors == [x, x]).then_some((x, epsilon))
    })
}

/// The `x` of `x - mean(x)`.
fn uncentred(builder: &Builder, id: NodeId) -> Option<NodeId> {
    let graph = builder.graph();
    let terms = operands(graph, id, &Op::Binary(BinaryOp::Sub))?;
    averaged(graph, terms[1]).filter(|&x| x == terms[0])
}
