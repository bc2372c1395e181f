//! Lets a convolution with its bias and its ReLU round to 8 bits once, and not three times.

use ptero_exir::{BinaryOp, Composite, Error, Graph, NodeId, Op, UnaryOp};
use ptero_quantizer::{Override, Width};

/// Gives such steps 16 bits, and puts a conversion behind them. So does a sum with its ReLU. The
/// NPU's backend makes one 8-bit operator of each such run.
pub(crate) fn widen_inner_steps(graph: &Graph) -> Result<(Graph, Vec<Override>), Error> {
    let users = graph.users();
    let next = |id: NodeId, fits: &dyn Fn(NodeId) -> bool| match users[id.index()][..] {
        [only] if !graph.outputs().contains(&id) && fits(only) => Some(only),
        _ => None,
    };
    let is_sum = |id: NodeId| graph[id].op == Op::Binary(BinaryOp::Add);
    let is_bias = |id: NodeId| is_sum(id) && graph[graph[id].inputs[1]].constant().is_some();
    let is_activation = |id: NodeId| {
        matches!(
            graph[id].op,
            Op::Unary(UnaryOp::Relu) | Op::Composite(Composite::Clip { .. })
        )
    };
    // The conversion takes the last step's name, at which a block or a shard may end.
    let inner_name = |id: NodeId, is_last: bool| match is_last {
        true => format!("{}.wide", graph[id].name),
        false => graph[id].name.clone(),
    };
    let mut overrides = Vec::new();
    let mut is_end = vec![false; graph.len()];
    for (id, node) in graph.nodes() {
        let bias = match node.op {
            Op::Conv2d { .. } => next(id, &is_bias),
            _ if is_sum(id) && !is_bias(id) => None,
            _ => continue,
        };
        let activation = next(bias.unwrap_or(id), &is_activation);
        if let Some(end) = activation.or(bias) {
            is_end[end.index()] = true;
            let terms = bias.map(|it| graph[it].inputs[1]);
            let wide = [Some(id), terms, bias, activation].into_iter().flatten();
            overrides
                .extend(wide.map(|it| Override::width(&inner_name(it, it == end), Width::U16)));
        }
    }
    let narrowed = graph.rewrite(|builder, id, inputs| {
        let mut node = graph[id].clone();
        node.name = inner_name(id, is_end[id.index()]);
        let copy = builder.copy(&node, inputs)?;
        match is_end[id.index()] {
            true => builder.apply(&graph[id].name, Op::Convert, &[copy]),
            false => Ok(copy),
        }
    })?;
    Ok((narrowed, overrides))
}
