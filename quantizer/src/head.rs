//! A language model's head, which has a row for each token and may be its embedding table too.
//!
//! Tokenizers number tokens roughly by falling frequency, and an error in a rare token's row costs
//! little. So the head is cut into pieces, each of which gets its own format.
//!
//! A table that equals the head is stored once: the look-up reads the head's own codes. For that
//! both use one basis of their own, with a square weight after the look-up and one before the head,
//! which also take in the rotation of the residual stream and the last norm's gain.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, s};
use ptero_exir::linalg::{Precision, Update, cholesky, solve_lower};
use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, Graph, NodeId, Op, Tensor, TensorType, WeightCodes,
};
use rand::SeedableRng;

use crate::matrix::{product, rows_of};
use crate::observer::encoding_for;
use crate::rotate::Orthogonal;
use crate::{Error, Monitor, Width};

/// The encoding of a shared table. A code of 4 bits stands in the high half of its byte.
pub(crate) const TABLE_ENCODING: Encoding = Encoding {
    scale: 1.0 / 128.0,
    zero_point: 128,
};
/// The rows that a table's statistics are taken from.
const SAMPLED_ROWS: usize = 8192;
/// Directions with more than this many times the mean energy are brought down to about that.
const FLATTENED_FROM: f64 = 8.0;

/// What [`split_head`] made of a head. It belongs in [`Config::head`](crate::Config::head).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Head {
    /// The `Linear` nodes that give the logits, in order. Unless an override says otherwise, each
    /// may have 4 or 8 bits.
    pub pieces: Vec<String>,
    /// The `Gather` that reads the same weights, if there is one.
    pub look_up: Option<String>,
}

/// Cuts the `Linear` called `name` before each row in `cuts`, which rise. The logits keep that name.
/// The graph's function stays as it is. Call it before [`rotate`](crate::rotate()).
///
/// With `share`, a table that is a multiple of the head will be quantized and stored with it. The
/// new weights go through [`Monitor::keep`].
///
/// # Panics
/// If there is no such `Linear` with a constant weight, or a piece would be empty.
pub fn split_head(
    graph: &Graph,
    name: &str,
    cuts: &[usize],
    share: bool,
    monitor: &mut dyn Monitor,
) -> Result<(Graph, Head), Error> {
    let head = graph.find(name).filter(|&id| graph[id].op == Op::Linear);
    let head = head.expect("a Linear of that name");
    let stored = graph[graph[head].inputs[1]].constant().expect("a weight");
    let (tokens, width) = (stored.ty().shape[0], stored.ty().shape[1]);
    let bounds = [&[0], cuts, &[tokens]].concat();
    assert!(bounds.is_sorted_by(|a, b| a < b), "a piece would be empty");

    let users = graph.users();
    let is_look_up = |&(id, node): &(NodeId, &ptero_exir::Node)| {
        node.op == Op::Gather
            && graph[node.inputs[0]].ty == *stored.ty()
            && users[node.inputs[0].index()].len() == 1
            && matches!(users[id.index()][..], [user] if graph[user].op == Op::Convert)
    };
    let look_up = graph.nodes().find(is_look_up).filter(|_| share);
    let table = look_up.and_then(|(_, node)| graph[node.inputs[0]].constant());
    let table = table.map(|it| Ok::<_, Error>(sample(rows_of(&it.load_real()?, width)).to_owned()));
    let (table, real) = (table.transpose()?, stored.load_real()?);
    let weight = rows_of(&real, width);
    let basis = table.and_then(|table| Basis::shared_by(table.view(), sample(weight)));
    let look_up = look_up.map(|(id, _)| id).filter(|_| basis.is_some());

    let piece_name = |index| match cuts {
        [] => name.to_owned(),
        _ => format!("{name}.{index}"),
    };
    let names: Vec<String> = (0..=cuts.len()).map(piece_name).collect();
    let mut pieces = Vec::new();
    for (name, ends) in names.iter().zip(bounds.windows(2)) {
        let rows = weight.slice(s![ends[0]..ends[1], ..]);
        let rows = basis
            .as_ref()
            .map_or_else(|| rows.to_owned(), |it| product(rows, it.into.view()));
        pieces.push(monitor.keep(&format!("{name}.float"), tensor(rows)?)?);
    }
    drop(real);

    let split = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let is_table = look_up.is_some_and(|it| graph[it].inputs[0] == id);
        Ok::<_, Error>(match &basis {
            _ if id == head => {
                let mut x = inputs[0];
                if let Some(basis) = &basis {
                    let weight = Constant::new(tensor(basis.back.clone())?);
                    x = builder.linear(&format!("{name}.basis"), x, weight)?;
                }
                let each = names.iter().zip(&pieces);
                let parts = each.map(|(name, piece)| builder.linear(name, x, piece.clone()));
                match &parts.collect::<Result<Vec<_>, _>>()?[..] {
                    &[whole] => whole,
                    parts => builder.concat(name, parts, node.ty.shape.len() - 1)?,
                }
            }
            // The old weight is left without a reader, and must not hold on to its name.
            _ if id == graph[head].inputs[1] && users[id.index()].len() == 1 => {
                builder.constant(&format!("{name}.whole"), stored.clone())?
            }
            Some(_) if is_table => builder.constant(&node.name, joined(&pieces, &node.ty))?,
            Some(basis) if look_up.is_some_and(|it| node.inputs == [it]) => {
                let rows = format!("{}.rows", graph[node.inputs[0]].name);
                let rows = builder.apply(&rows, Op::Convert, inputs)?;
                let weight = tensor(basis.back.t().mapv(|it| it * basis.table_factor))?;
                builder.linear(&node.name, rows, Constant::new(weight))?
            }
            _ => builder.copy(node, inputs)?,
        })
    })?;
    let head = Head {
        pieces: names,
        look_up: look_up.map(|id| graph[id].name.clone()),
    };
    Ok((ptero_exir::passes::remove_dead_code(&split)?, head))
}

fn sample(rows: ArrayView2<f32>) -> ArrayView2<f32> {
    let step = rows.nrows().div_ceil(SAMPLED_ROWS);
    rows.slice_move(s![..;step, ..])
}

fn tensor(matrix: Array2<f32>) -> Result<Tensor, ptero_exir::Error> {
    let shape = matrix.shape().to_vec();
    let values = match matrix.is_standard_layout() {
        true => matrix.into_raw_vec_and_offset().0,
        false => matrix.iter().copied().collect(),
    };
    Tensor::from_f32(shape, values)
}

fn joined(pieces: &[Constant], ty: &TensorType) -> Constant {
    let (pieces, shape) = (pieces.to_vec(), ty.shape.clone());
    Constant::lazy(ty.clone(), move || {
        let mut values = Vec::with_capacity(shape.iter().product());
        for piece in &pieces {
            values.extend_from_slice(&piece.load()?.to_real());
        }
        Tensor::from_f32(shape.clone(), values)
    })
}

/// The basis in which a shared table is stored: `stored = head · into`, and `head = stored · back`.
struct Basis {
    into: Array2<f32>,
    back: Array2<f32>,
    /// The table over the head.
    table_factor: f32,
}

impl Basis {
    /// Flattens the few directions that all rows share, such as their mean, so that they take no
    /// range from the rest, and then rotates. `None` unless `table` is a multiple of `head`.
    fn shared_by(table: ArrayView2<f32>, head: ArrayView2<f32>) -> Option<Self> {
        let dot = |a: ArrayView2<f32>, b: ArrayView2<f32>| -> f64 {
            a.iter()
                .zip(b)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum()
        };
        let (both, size) = (dot(table, head), dot(head, head));
        let is_multiple = both * both > (1.0 - 1e-9) * size * dot(table, table);
        if !is_multiple {
            return None;
        }
        let width = head.ncols();
        let floor = FLATTENED_FROM * size / width as f64;
        let mut lower = Array2::eye(width);
        Precision::Full.gram_lower(
            lower.view_mut(),
            head,
            floor.recip() as f32,
            Update::Accumulate,
        );
        cholesky(lower.view_mut()).ok()?;

        let mut rotation = Array2::eye(width);
        // Were it the residual stream's rotation, the square weights would be nearly diagonal, which
        // a scale for each row holds badly.
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        random.set_stream(1);
        Orthogonal::random(width, &mut random).rotate_rows(rotation.as_slice_mut()?);
        let mut inverse = Array2::eye(width);
        solve_lower(lower.view(), inverse.view_mut());
        Some(Self {
            into: product(inverse.t(), rotation.view()),
            back: product(rotation.t(), lower.t()),
            table_factor: (both / size) as f32,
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

/// Adds the node `name`: the looked-up `codes` of `tokens` times their rows' scales in `pieces`.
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
