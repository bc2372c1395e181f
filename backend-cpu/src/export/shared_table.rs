//! Finds a table whose rows are the codes of weights that the blob holds anyway.

use std::collections::BTreeMap;

use ptero_exir::{Data, Element, Error, Graph, NodeId, Op, WeightCodes, WeightFormat};

/// The weights of all the `Linear` nodes that read one value, if their rows in turn are those of
/// the constant `table`, in the form of [`Op::GatherCodes`](crate::net::Op::GatherCodes).
pub fn weights_behind(graph: &Graph, table: NodeId) -> Result<Option<Vec<NodeId>>, Error> {
    let (ty, Some(constant)) = (&graph[table].ty, graph[table].constant()) else {
        return Ok(None);
    };
    let mut by_input: BTreeMap<NodeId, Vec<NodeId>> = BTreeMap::new();
    for (_, node) in graph.nodes().filter(|(_, node)| node.op == Op::Linear) {
        by_input
            .entry(node.inputs[0])
            .or_default()
            .push(node.inputs[1]);
    }
    let has_its_shape = |weights: &Vec<NodeId>| {
        let shapes = weights.iter().map(|&id| &graph[id].ty.shape);
        matches!(ty.element, Element::U8(_))
            && shapes.clone().all(|shape| shape[1..] == ty.shape[1..])
            && shapes.map(|shape| shape[0]).sum::<usize>() == ty.shape[0]
    };
    for weights in by_input.into_values().filter(has_its_shape) {
        if let Data::U8(rows) = constant.load()?.data()
            && are_codes_of(graph, &weights, rows)?
        {
            return Ok(Some(weights));
        }
    }
    Ok(None)
}

fn are_codes_of(graph: &Graph, weights: &[NodeId], mut rows: &[u8]) -> Result<bool, Error> {
    for node in weights.iter().map(|&id| &graph[id]) {
        let (Element::Weight(format), Some(constant)) = (node.ty.element, node.constant()) else {
            return Ok(false);
        };
        let bits = format.code_bits();
        if bits > 8 || matches!(format, WeightFormat::Block { .. }) {
            return Ok(false);
        }
        let tensor = constant.load()?;
        let Data::Weight(ptero_exir::QuantizedWeight {
            codes: WeightCodes::I8(codes),
            ..
        }) = tensor.data()
        else {
            return Ok(false);
        };
        let own = rows.split_off(..codes.len()).unwrap_or_default();
        let agrees =
            |all, (&byte, &code): (&u8, &i8)| all & (byte == (code << (8 - bits)) as u8 ^ 0x80);
        if !own.iter().zip(codes).fold(true, agrees) {
            return Ok(false);
        }
    }
    Ok(true)
}
