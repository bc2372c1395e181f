//! An embedding table that is [stacked](Constant::stacked) from the weights of linear layers. It
//! is not rounded by itself: the gather reads those weights' own codes, and then their scales.

use std::ops::Range;

use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, Graph, Lattice, NodeId, Op, Tensor, TensorType,
    WeightCodes, WeightFormat,
};

use crate::observer::encoding_for;
use crate::{Error, Width};

/// The encoding of a tied table. A code of 4 bits stands in the high half of its byte.
pub(crate) const TABLE_ENCODING: Encoding = Encoding {
    scale: 1.0 / 128.0,
    zero_point: 128,
};

/// The formats whose codes a tied table can hold.
pub(crate) const TIED_FORMATS: [WeightFormat; 5] = [
    WeightFormat::PerChannel { bits: 8 },
    WeightFormat::PerChannel { bits: 4 },
    WeightFormat::Lattice(Lattice::Eights),
    WeightFormat::Lattice(Lattice::Fours),
    WeightFormat::Lattice(Lattice::Pairs),
];

#[derive(Clone, Debug)]
pub(crate) struct TiedTable {
    pub table: NodeId,
    pub gather: NodeId,
    /// The conversion that alone reads the gathered rows.
    pub rows: NodeId,
    /// The `Linear` nodes whose weights the table holds, in its order.
    pub pieces: Vec<NodeId>,
}

impl TiedTable {
    /// The first such table. A pass that changes the table or one of the weights unties it.
    pub fn find(graph: &Graph) -> Option<Self> {
        let users = graph.users();
        let reader_of = |part: &Constant| {
            let mut linears = graph.nodes().filter(|(_, node)| node.op == Op::Linear);
            let found = linears.find(|(_, node)| graph[node.inputs[1]].constant() == Some(part));
            found.map(|(id, _)| id)
        };
        let mut gathers = graph.nodes().filter(|(_, node)| node.op == Op::Gather);
        gathers.find_map(|(gather, node)| {
            let table = node.inputs[0];
            let parts = graph[table].constant()?.parts();
            let &[rows] = users[gather.index()].as_slice() else {
                return None;
            };
            let is_private = users[table.index()] == [gather] && !graph.outputs().contains(&gather);
            if parts.is_empty() || !is_private || graph[rows].op != Op::Convert {
                return None;
            }
            Some(Self {
                table,
                gather,
                rows,
                pieces: parts.iter().map(reader_of).collect::<Option<_>>()?,
            })
        })
    }
}

/// The table that holds the codes of `pieces`, which have 4 or 8 bits and a scale for each row.
pub(crate) fn table_of_codes(pieces: Vec<Constant>, shape: &[usize]) -> Constant {
    let ty = TensorType::new(Element::U8(TABLE_ENCODING), shape);
    Constant::lazy(ty.clone(), move || {
        let mut table = Vec::with_capacity(ty.element_count() as usize);
        for piece in &pieces {
            let shift = spare_bits(piece);
            if let Data::Weight(weight) = piece.load()?.data()
                && let WeightCodes::I8(codes) = &weight.codes
            {
                table.extend(codes.iter().map(|&code| (code << shift) as u8 ^ 0x80));
            }
        }
        Tensor::new(ty.clone(), Data::U8(table))
    })
}

fn spare_bits(piece: &Constant) -> u8 {
    match piece.ty().element {
        Element::Weight(format) => 8 - format.code_bits(),
        _ => 0,
    }
}

/// Adds the node `name`: the gathered `codes` of `tokens` times their rows' scales in `pieces`.
pub(crate) fn scale_rows(
    builder: &mut Builder,
    name: &str,
    [codes, tokens]: [NodeId; 2],
    pieces: &[Constant],
) -> Result<NodeId, Error> {
    let mut scales = Vec::new();
    for piece in pieces {
        let factor = f32::from(128_u8 >> spare_bits(piece));
        if let Data::Weight(weight) = piece.load()?.data() {
            scales.extend(weight.channel_scales.iter().map(|scale| scale * factor));
        }
    }
    let largest = scales.iter().copied().fold(0.0, f32::max);
    let wide =
        |range: Range<f32>| Element::U16(encoding_for((range.start, range.end), Width::U16, false));
    let ty = TensorType::new(wide(0.0..largest), [scales.len(), 1]);
    let scales = Constant::new(Tensor::from_real(ty, scales)?);
    let scales = builder.constant(&format!("{name}.scales"), scales)?;
    let scale = builder.apply(&format!("{name}.scale"), Op::Gather, &[scales, tokens])?;
    let widened = Element::U16(Encoding {
        scale: TABLE_ENCODING.scale / 256.0,
        zero_point: TABLE_ENCODING.zero_point * 256,
    });
    let codes = builder.apply_as(&format!("{name}.codes"), Op::Convert, &[codes], widened)?;
    let multiply = Op::Binary(ptero_exir::BinaryOp::Mul);
    Ok(builder.apply_as(name, multiply, &[codes, scale], wide(-largest..largest))?)
}
