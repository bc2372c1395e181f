//! Gives each operator at most four axes where it can, as the NPU takes few with more.

use ptero_exir::{Builder, Error, Graph, Node, NodeId, Op};

use super::step_name;

const MAX_RANK: usize = 4;

pub fn lower_ranks(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        if inputs.is_empty() || node.ty.shape.len() <= MAX_RANK || node.ty.element_count() == 0 {
            return builder.copy(node, inputs);
        }
        let result = match &node.op {
            Op::Reshape | Op::Conv2d { .. } | Op::Pool { .. } | Op::MatMul => {
                return builder.copy(node, inputs);
            }
            Op::Transpose { permutation } => transpose(builder, node, inputs[0], permutation)?,
            _ => on_merged_axes(builder, node, inputs)?,
        };
        builder.reshape(&node.name, result, &node.ty.shape)
    })
}

/// Applies the node's operator with those neighbouring axes joined that it treats alike.
fn on_merged_axes(builder: &mut Builder, node: &Node, inputs: &[NodeId]) -> Result<NodeId, Error> {
    if node.op == Op::Gather {
        let count = builder.shape(inputs[1]).iter().product();
        let indices = builder.reshape(&step_name(node, "indices"), inputs[1], &[count])?;
        return builder.apply(
            &step_name(node, "merged"),
            Op::Gather,
            &[inputs[0], indices],
        );
    }
    let rank = node.ty.shape.len();
    let shaped = if matches!(node.op, Op::Binary(_) | Op::Concat { .. }) {
        inputs.len()
    } else {
        1
    };
    let with_rank = |id: &NodeId| {
        [
            &vec![1; rank - builder.shape(*id).len()],
            builder.shape(*id),
        ]
        .concat()
    };
    let shapes = Vec::from_iter(inputs[..shaped].iter().map(with_rank));
    let stands_alone = |at: usize| match &node.op {
        Op::Slice { axis, .. } | Op::Concat { axis } => *axis == at,
        Op::Pad { widths, .. } => widths[at] != [0, 0],
        Op::Reduce { .. } | Op::Binary(_) => false,
        _ => at == rank - 1,
    };
    // Which operands and results have only one element along an axis.
    let pattern =
        |at: usize| Vec::from_iter(shapes.iter().chain([&node.ty.shape]).map(|it| it[at] == 1));
    let axes =
        Vec::from_iter((0..rank).filter(|&at| stands_alone(at) || pattern(at).contains(&false)));
    let are_alike =
        |&a: &usize, &b: &usize| !stands_alone(a) && !stands_alone(b) && pattern(a) == pattern(b);
    let runs = Vec::from_iter(axes.chunk_by(are_alike));
    let run_of = |axis: &usize| runs.iter().position(|run| run.contains(axis));

    let mut op = node.op.clone();
    match &mut op {
        Op::Slice { axis, .. } | Op::Concat { axis } => {
            *axis = run_of(axis).expect("it stands alone")
        }
        Op::Pad { widths, .. } => *widths = runs.iter().map(|run| widths[run[0]]).collect(),
        Op::Reduce { axes, .. } => {
            *axes = axes.iter().filter_map(run_of).collect();
            axes.dedup();
        }
        _ => {}
    }
    let mut operands = inputs.to_vec();
    for (position, shape) in shapes.iter().enumerate() {
        let merged = Vec::from_iter(
            runs.iter()
                .map(|run| run.iter().map(|&at| shape[at]).product()),
        );
        let name = step_name(node, &format!("merged{position}"));
        operands[position] = builder.reshape(&name, inputs[position], &merged)?;
    }
    builder.apply(&step_name(node, "merged"), op, &operands)
}

/// Brings one run of axes at a time to its place, which takes four axes.
fn transpose(
    builder: &mut Builder,
    node: &Node,
    mut x: NodeId,
    permutation: &[usize],
) -> Result<NodeId, Error> {
    let sizes = builder.shape(x).to_vec();
    let count = |axes: &[usize]| axes.iter().map(|&axis| sizes[axis]).product::<usize>();
    let wanted = Vec::from_iter(permutation.iter().copied().filter(|&axis| sizes[axis] > 1));
    let mut order = wanted.clone();
    order.sort_unstable();
    while let Some(place) = order.iter().zip(&wanted).position(|(a, b)| a != b) {
        let start = order
            .iter()
            .position(|&axis| axis == wanted[place])
            .expect("it has each axis");
        let length = order[start..]
            .iter()
            .zip(&wanted[place..])
            .take_while(|(a, b)| a == b)
            .count();
        let end = start + length;
        let shape = [
            &order[..place],
            &order[place..start],
            &order[start..end],
            &order[end..],
        ]
        .map(count);
        let parts = builder.reshape(&step_name(node, &format!("parts{place}")), x, &shape)?;
        x = builder.transpose(
            &step_name(node, &format!("moved{place}")),
            parts,
            &[0, 2, 1, 3],
        )?;
        order[place..end].rotate_right(length);
    }
    Ok(x)
}
