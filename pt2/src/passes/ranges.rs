//! The encodings of masks and whole numbers, which follow from the graph and need no samples.

use ptero_exir::{
    BinaryOp, Composite, Element, Encoding, Error, Graph, Node, NodeId, Op, ReduceKind, UnaryOp,
};

/// The least and the greatest value.
type Range = [f32; 2];

/// A 16-bit encoding for each node whose range follows from the `ranges` of some inputs, and from
/// constants. Calibration would miss that a mask can be 0 if no sample has padding. The steps are
/// powers of two, so that whole numbers stay exact.
pub fn exact_encodings(
    graph: &Graph,
    ranges: &[(NodeId, Range)],
) -> Result<Vec<(String, Encoding)>, Error> {
    let mut known: Vec<Option<Range>> = vec![None; graph.len()];
    for &(id, range) in ranges {
        known[id.index()] = Some(range).filter(|_| graph[id].ty.element == Element::F32);
    }
    for (id, node) in graph.nodes().filter(|(_, node)| !node.inputs.is_empty()) {
        known[id.index()] = range_of(graph, node, &known)?.filter(|&it| encoding(it).is_some());
    }
    // The values that only move data share an encoding, so all of them must have a range.
    let mut group = Vec::from_iter(0..graph.len());
    for (id, node) in graph.nodes().filter(|(_, node)| node.op.moves_data()) {
        for input in node
            .inputs
            .iter()
            .filter(|&&it| graph[it].ty.element == Element::F32)
        {
            let [a, b] = [id, *input].map(|it| root(&mut group, it.index()));
            group[a] = b;
        }
    }
    let mut shared = vec![Some([0.0; 2]); graph.len()];
    let computed = || graph.nodes().filter(|(_, node)| node.constant().is_none());
    for (id, _) in computed() {
        let of_group = &mut shared[root(&mut group, id.index())];
        *of_group = of_group
            .zip(known[id.index()])
            .map(|(a, b)| hull(a.into_iter().chain(b)));
    }
    let mut encodings = Vec::new();
    for (id, node) in computed() {
        let range = shared[root(&mut group, id.index())].take();
        // A backend may need a clip's codes to end at its bound.
        let range = range.filter(|_| !matches!(node.op, Op::Composite(Composite::Clip { .. })));
        encodings.extend(range.and_then(encoding).map(|it| (node.name.clone(), it)));
    }
    Ok(encodings)
}

fn root(group: &mut [usize], mut member: usize) -> usize {
    while group[member] != member {
        group[member] = group[group[member]];
        member = group[member];
    }
    member
}

fn hull(values: impl IntoIterator<Item = f32>) -> Range {
    let widen = |[low, high]: Range, value: f32| [low.min(value), high.max(value)];
    values
        .into_iter()
        .fold([f32::INFINITY, f32::NEG_INFINITY], widen)
}

/// `None` if the range is too wide for a step of 1.
fn encoding([low, high]: Range) -> Option<Encoding> {
    let low = low.min(0.0);
    let span = (high.max(0.0) - low).max(1e-3);
    let scale = (span / 65_533.0).log2().ceil().exp2();
    let zero_point = (-low / scale).ceil() as i32;
    (scale <= 1.0).then_some(Encoding { scale, zero_point })
}

fn range_of(graph: &Graph, node: &Node, known: &[Option<Range>]) -> Result<Option<Range>, Error> {
    let is_constant = |id: &NodeId| graph[*id].constant().is_some();
    let operands = match node.op {
        Op::Unary(UnaryOp::Sign) => return Ok(Some([-1.0, 1.0])),
        // A function of token ids, such as whether one is padding.
        Op::Gather if node.ty.shape.last() == Some(&1) || !is_constant(&node.inputs[0]) => {
            &node.inputs[..1]
        }
        Op::Gather | Op::Linear | Op::Conv2d { .. } => return Ok(None),
        _ => &node.inputs[..],
    };
    if !operands
        .iter()
        .all(|it| is_constant(it) || known[it.index()].is_some())
    {
        return Ok(None);
    }
    let mut ranges = Vec::new();
    for &operand in operands {
        let values = graph[operand]
            .constant()
            .map(|it| it.load_real())
            .transpose()?;
        ranges.extend(values.map(hull).or(known[operand.index()]));
    }
    Ok(match (&node.op, &ranges[..]) {
        (Op::Binary(BinaryOp::Add), [a, b]) => Some([a[0] + b[0], a[1] + b[1]]),
        (Op::Binary(BinaryOp::Sub), [a, b]) => Some([a[0] - b[1], a[1] - b[0]]),
        (Op::Binary(BinaryOp::Mul), [a, b]) => Some(hull(a.iter().flat_map(|x| b.map(|y| x * y)))),
        (Op::Unary(UnaryOp::Relu), [x]) => Some(x.map(|it| it.max(0.0))),
        (Op::Unary(UnaryOp::Floor), [x]) => Some(x.map(f32::floor)),
        (Op::Unary(UnaryOp::Abs), [x]) => Some([0.0, x[1].max(-x[0])]),
        (&Op::Composite(Composite::Clip { top }), _) => Some([0.0, top]),
        (
            Op::Reduce {
                kind: ReduceKind::Sum,
                ..
            },
            [x],
        ) => {
            let count = graph[node.inputs[0]].ty.element_count() / node.ty.element_count().max(1);
            Some(x.map(|it| it * count as f32))
        }
        (Op::Pad { .. }, [x]) => Some(hull([x[0], x[1], 0.0])),
        (op, all) if op.moves_data() => Some(hull(all.iter().flatten().copied())),
        _ => None,
    })
}
