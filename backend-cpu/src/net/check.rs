//! What a graph must satisfy, so that planning and running it cannot go wrong.

use super::{ALIGNMENT, Element, MAX_RANK, Net, Node, Op, PadMode, ReduceKind};
use crate::Error;
use crate::simd::dot::{DEPTH_STEP, MAX_DEPTH};
use crate::weights::{Lattice, Packing};

/// Small enough that no size derived from a tensor's can overflow.
const MAX_ELEMENTS: u64 = 1 << 36;

type Checked = Result<(), &'static str>;

fn require(condition: bool, otherwise: &'static str) -> Checked {
    condition.then_some(()).ok_or(otherwise)
}

impl Net {
    pub(super) fn check(&self, constants_len: usize) -> Result<(), Error> {
        for (id, node) in self.nodes.iter().enumerate() {
            self.check_in_place(id, node, constants_len)
                .map_err(|reason| Error::damaged(format!("node {id}: {reason}")))?;
        }
        let is_tensor = |node: &Node| !matches!(node.element, Element::Weight(_));
        if !self
            .outputs
            .iter()
            .all(|&id| self.nodes.get(id).is_some_and(is_tensor))
        {
            return Err(Error::damaged("an output is no tensor of the graph"));
        }
        Ok(())
    }

    fn check_in_place(&self, id: usize, node: &Node, constants_len: usize) -> Checked {
        let inputs: Option<Vec<_>> = node
            .inputs
            .iter()
            .map(|&input| self.nodes[..id].get(input))
            .collect();
        check_node(node, &inputs.ok_or("it reads a later node")?)?;
        let Op::Constant { offset } = node.op else {
            return Ok(());
        };
        require(
            offset.is_multiple_of(ALIGNMENT)
                && offset.saturating_add(node.bytes()) <= constants_len,
            "its data lies outside the blob",
        )
    }
}

/// Whether the kernels can compute `node` from `inputs`, and if not, why.
pub fn check_node(node: &Node, inputs: &[&Node]) -> Checked {
    check_type(node)?;
    require(
        elements_fit(node, inputs),
        "the CPU backend computes only on 8-bit and 16-bit codes",
    )?;
    require(shapes_fit(node, inputs), "its shapes do not fit together")?;
    let depth = match inputs {
        [_, weight] if matches!(weight.element, Element::Weight(_)) => {
            weight.shape[1..].iter().product()
        }
        [left, _] if node.op == Op::MatMul => left.width(),
        _ => 0,
    };
    require(depth <= MAX_DEPTH, "it sums more than 64,000 products")
}

fn check_type(node: &Node) -> Checked {
    let extent = node.shape.iter().fold(1_u64, |extent, &size| {
        extent.saturating_mul(size.max(1) as u64)
    });
    require(
        node.shape.len() <= MAX_RANK && extent <= MAX_ELEMENTS.min(usize::MAX as u64 >> 8),
        "it has more than 8 axes or 2^36 elements",
    )?;
    match node.element {
        Element::F32 | Element::I32 => Ok(()),
        Element::Code(encoding) => require(
            (encoding.scale > 0.0 && encoding.scale.is_finite())
                && matches!(encoding.max, 0xff | 0xffff)
                && encoding.zero <= encoding.max,
            "its encoding is not valid",
        ),
        Element::Weight(packing) => {
            let whole_blocks = match packing {
                Packing::Nibbles { block } => {
                    let inputs: usize = node.shape.iter().skip(1).product();
                    block > 0
                        && block.is_multiple_of(DEPTH_STEP)
                        && inputs.next_multiple_of(DEPTH_STEP).is_multiple_of(block)
                }
                Packing::Lattice(Lattice { group, generator }) => {
                    let inputs: usize = node.shape.iter().skip(1).product();
                    matches!(group, 2 | 4 | 8)
                        && (0..DEPTH_STEP).all(|i| generator[i] == generator[i % group].min(8))
                        && inputs.is_multiple_of(Lattice::TILE)
                }
                Packing::Bytes | Packing::Words => true,
            };
            let is_matrix = node.shape.len() >= 2 && node.len() > 0;
            require(
                whole_blocks && is_matrix && matches!(node.op, Op::Constant { .. }),
                "it is no valid weight",
            )
        }
    }
}

fn elements_fit(node: &Node, inputs: &[&Node]) -> bool {
    use Element::{Code, F32, I32, Weight};
    let elements: Vec<Element> = inputs.iter().map(|input| input.element).collect();
    let unchanged = || elements.iter().all(|&element| element == node.element);
    let gives_codes = matches!(node.element, Code(_));
    match node.op {
        Op::Input | Op::Constant { .. } => elements.is_empty(),
        Op::Convert => matches!(
            (&elements[..], node.element),
            ([F32 | Code(_)], F32 | Code(_))
        ),
        Op::Linear | Op::Conv2d { .. } | Op::GroupedConv2d { .. } => {
            gives_codes && matches!(elements[..], [Code(_), Weight(_)])
        }
        Op::Sigmoid
        | Op::Relu
        | Op::Softmax
        | Op::AveragePool { .. }
        | Op::Reduce {
            kind: ReduceKind::Sum | ReduceKind::Mean,
            ..
        } => gives_codes && matches!(elements[..], [Code(_)]),
        Op::Add | Op::Sub | Op::Mul | Op::Div | Op::MatMul | Op::RmsNorm { .. } => {
            gives_codes && matches!(elements[..], [Code(_), Code(_)])
        }
        Op::LayerNorm { .. } => gives_codes && matches!(elements[..], [Code(_), Code(_), Code(_)]),
        Op::LookUp => {
            gives_codes && matches!(elements[..], [Code(_), Code(table)] if table.is_wide())
        }
        Op::Gather => elements == [node.element, I32],
        Op::GatherCodes => {
            let fits_a_byte = |it: &Element| matches!(it, Weight(it) if *it != Packing::Words);
            gives_codes
                && node.element.size() == 1
                && matches!(&elements[..], [I32, weights @ ..] if weights.iter().all(fits_a_byte))
        }
        Op::MaxPool { .. }
        | Op::Reduce {
            kind: ReduceKind::Max | ReduceKind::Min,
            ..
        } => gives_codes && elements == [node.element],
        Op::Reshape | Op::Transpose { .. } | Op::Slice { .. } | Op::Pad { .. } => {
            elements == [node.element]
        }
        Op::Concat { .. } => !elements.is_empty() && unchanged(),
    }
}

fn shapes_fit(node: &Node, inputs: &[&Node]) -> bool {
    let shapes: Vec<&[usize]> = inputs.iter().map(|input| input.shape.as_slice()).collect();
    let out = node.shape.as_slice();
    match (&node.op, shapes.as_slice()) {
        (Op::Input | Op::Constant { .. }, []) => true,
        (Op::Linear, [[rows @ .., width], [channels, columns]]) => {
            width == columns && out.split_last() == Some((channels, rows))
        }
        (
            &Op::Conv2d { stride, padding },
            &[image @ &[.., inputs], &[channels, down, across, columns]],
        ) => {
            inputs == columns && windows_fit(image, [down, across], stride, padding, channels, out)
        }
        (
            &Op::GroupedConv2d { stride, padding },
            &[image @ &[.., inputs], &[channels, down, across, columns]],
        ) => {
            inputs > 0
                && inputs.is_multiple_of(columns)
                && channels.is_multiple_of(inputs / columns)
                && windows_fit(image, [down, across], stride, padding, channels, out)
        }
        (Op::Reduce { axes, .. }, &[x]) => {
            let fits = |axis: usize| match axes.contains(&axis) {
                true => x[axis] > 0 && out[axis] == 1,
                false => x[axis] == out[axis],
            };
            axes.is_sorted_by(|a, b| a < b)
                && axes.last().is_some_and(|&last| last < x.len())
                && x.len() == out.len()
                && (0..x.len()).all(fits)
        }
        (Op::Pad { mode, widths }, &[x]) => {
            let fits = |axis: usize| {
                let [before, after] = widths[axis];
                let has_sources = match mode {
                    PadMode::Zero => true,
                    PadMode::Edge => x[axis] > 0,
                    PadMode::Reflect => x[axis] > before.max(after),
                };
                (has_sources || x[axis] == out[axis])
                    && x[axis].saturating_add(before).saturating_add(after) == out[axis]
            };
            x.len() == out.len() && x.len() == widths.len() && (0..x.len()).all(fits)
        }
        (
            &(Op::MaxPool { window, stride } | Op::AveragePool { window, stride }),
            &[image @ &[.., channels]],
        ) => windows_fit(image, window, stride, [0, 0], channels, out),
        (
            Op::MatMul,
            [
                [batch @ .., rows, depth],
                [other_batch @ .., other_depth, columns],
            ],
        ) => {
            let grouped = match (batch, other_batch) {
                ([outer @ .., heads], [other_outer @ .., groups]) => {
                    outer == other_outer && heads.checked_rem(*groups) == Some(0)
                }
                _ => batch == other_batch,
            };
            grouped && depth == other_depth && out == [batch, &[*rows, *columns]].concat()
        }
        (Op::Add | Op::Sub | Op::Mul | Op::Div, &[a, b]) => {
            let size =
                |shape: &[usize], from_end| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
            out.len() == a.len().max(b.len())
                && (0..out.len()).all(|axis| match (size(a, axis), size(b, axis)) {
                    (1, other) | (other, 1) => other == size(out, axis),
                    (a, b) => a == b && a == size(out, axis),
                })
        }
        (Op::Sigmoid | Op::Relu | Op::Convert, &[x]) | (Op::Softmax, &[x @ [_, ..]]) => x == out,
        (
            Op::RmsNorm { epsilon } | Op::LayerNorm { epsilon },
            [x @ [.., width], parameters @ ..],
        ) => {
            *x == out
                && parameters.iter().all(|shape| *shape == [*width])
                && *epsilon >= 0.0
                && epsilon.is_finite()
        }
        (Op::LookUp, &[x, &[entries]]) => x == out && entries > inputs[0].encoding().max.into(),
        (Op::Gather, &[[_, width], indices]) => out.split_last() == Some((width, indices)),
        (Op::GatherCodes, [indices, weights @ ..]) if !weights.is_empty() => {
            let fits = |weight: &&[usize]| matches!(weight, [_, width] if out.split_last() == Some((width, indices)));
            weights.iter().all(fits)
        }
        (Op::Reshape, [_]) => inputs[0].len() == node.len(),
        (Op::Transpose { permutation }, [x]) => {
            permutation.len() == x.len()
                && (0..x.len()).all(|axis| permutation.contains(&axis))
                && permutation.iter().map(|&axis| &x[axis]).eq(out)
        }
        (&Op::Slice { axis, start }, [x]) => {
            agree_beside(axis, x, out) && start.saturating_add(out[axis]) <= x[axis]
        }
        (&Op::Concat { axis }, parts @ [_, ..]) => {
            parts.iter().all(|part| agree_beside(axis, part, out))
                && parts
                    .iter()
                    .fold(0, |sum: usize, part| sum.saturating_add(part[axis]))
                    == out[axis]
        }
        (
            Op::Input
            | Op::Constant { .. }
            | Op::Linear
            | Op::Conv2d { .. }
            | Op::MaxPool { .. }
            | Op::AveragePool { .. }
            | Op::MatMul
            | Op::Add
            | Op::Sub
            | Op::Mul
            | Op::Sigmoid
            | Op::Relu
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::Gather
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Convert
            | Op::LookUp
            | Op::GatherCodes
            | Op::GroupedConv2d { .. }
            | Op::Div
            | Op::LayerNorm { .. }
            | Op::Reduce { .. }
            | Op::Pad { .. },
            _,
        ) => false,
    }
}

fn agree_beside(axis: usize, a: &[usize], b: &[usize]) -> bool {
    axis < a.len() && a.len() == b.len() && (0..a.len()).all(|i| i == axis || a[i] == b[i])
}

fn windows_fit(
    image: &[usize],
    window: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    channels: usize,
    out: &[usize],
) -> bool {
    let positions = |axis: usize| {
        let padded = image[axis + 1].saturating_add(padding[axis].saturating_mul(2));
        let steps = padded
            .checked_sub(window[axis])?
            .checked_div(stride[axis])?;
        (padding[axis] < window[axis]).then(|| steps + 1)
    };
    image.len() == 4
        && (positions(0).zip(positions(1)))
            .is_some_and(|(down, across)| out == [image[0], down, across, channels])
}
