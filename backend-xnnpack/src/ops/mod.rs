//! The nodes that work on floats: the shapes of their results, and the results.

mod elementwise;
mod product;
mod walk;

use std::ops::Range;

use ptero_cpu::pool::Grid;
use ptero_cpu::{Processor, float};
use ptero_runtime::schema::limits::MAX_TENSOR_BYTES;

use self::walk::Walk;
use crate::graph::Op;
use crate::shape::Shape;

/// The floats that are worth waking another thread for.
const PIECE: usize = 16 << 10;

#[derive(Clone, Copy, Default)]
pub struct Tensor<'a> {
    pub shape: Shape,
    pub data: &'a [f32],
}

/// The shape of a node's result, if it can take such operands.
pub fn infer(op: &Op, inputs: &[Shape]) -> Option<Shape> {
    let is_sane = |shape: &Shape| shape.extent() as u64 <= MAX_TENSOR_BYTES / 4;
    let first = inputs[0];
    let rank = first.len();
    if !inputs.iter().all(is_sane) {
        return None;
    }
    match *op {
        Op::Unary(_) | Op::Softmax => Some(first),
        Op::Binary(_) => first.broadcast(inputs[1]),
        Op::Linear { by_input } => product::linear_shape(inputs, by_input),
        Op::MatMul { transposed } => product::matmul_shape(first, inputs[1], transposed),
        Op::Reshape(mut shape) => {
            let known = shape.extent();
            if let Some(open) = shape.iter_mut().find(|size| **size == 0) {
                *open = first.count() / known;
            }
            (shape.count() == first.count()).then_some(shape)
        }
        Op::Transpose(order) => {
            let is_permutation = order.len() == rank && (0..rank).all(|dim| order.contains(&dim));
            Shape::new(
                is_permutation
                    .then_some(&order)?
                    .iter()
                    .map(|&dim| first[dim]),
            )
        }
        Op::Slice { starts, sizes } => {
            let fits = |dim: usize| starts[dim].saturating_add(sizes[dim]) <= first[dim];
            (starts.len() == rank && sizes.len() == rank && (0..rank).all(fits)).then_some(sizes)
        }
        Op::Concatenate { axis } => {
            let mut joined = first;
            *joined.get_mut(axis)? = 0;
            for part in inputs {
                let agrees = |dim: usize| dim == axis || part[dim] == first[dim];
                (part.len() == rank && (0..rank).all(agrees)).then_some(())?;
                joined[axis] += part[axis];
            }
            Some(joined)
        }
    }
    .filter(is_sane)
}

/// Computes a result that is not empty. A linear layer leaves out all but `rows` of it.
pub fn run(
    processor: &Processor,
    op: &Op,
    inputs: &[Tensor],
    rows: Range<usize>,
    shape: Shape,
    output: &mut [f32],
) {
    let first = inputs[0];
    let strides = first.shape.strides();
    match *op {
        Op::Unary(op) => in_pieces(processor, output, 1, |start, output| {
            elementwise::unary(processor.cpu(), op, &first.data[start..], output);
        }),
        Op::Binary(op) => {
            let second = inputs[1];
            let walk = Walk::new(
                shape,
                [first, second].map(|it| it.shape.strides_within(shape)),
            );
            in_pieces(processor, output, 1, |start, output| {
                elementwise::binary(op, &walk, [first.data, second.data], start, output);
            });
        }
        Op::Softmax => in_pieces(processor, output, shape.row_len(), |start, output| {
            let rows = first.data[start..].chunks(shape.row_len());
            for (input, output) in rows.zip(output.chunks_mut(shape.row_len())) {
                float::softmax(processor.cpu(), input, output);
            }
        }),
        Op::Linear { by_input } => product::linear(processor, inputs, by_input, rows, output),
        Op::MatMul { transposed } => product::matmul(processor, inputs, transposed, shape, output),
        Op::Reshape(_) => output.copy_from_slice(first.data),
        Op::Transpose(mut order) => {
            order.iter_mut().for_each(|dim| *dim = strides[*dim]);
            gather(processor, Walk::new(shape, [order]), first.data, output);
        }
        Op::Slice { starts, .. } => {
            let start: usize = starts
                .iter()
                .zip(strides.iter())
                .map(|(at, stride)| at * stride)
                .sum();
            gather(
                processor,
                Walk::new(shape, [strides]),
                &first.data[start..],
                output,
            );
        }
        Op::Concatenate { axis } => concatenate(inputs, shape.truncated(axis).count(), output),
    }
}

/// Shares out pieces of `output` that are whole multiples of `unit`, each with its start.
fn in_pieces(
    processor: &Processor,
    output: &mut [f32],
    unit: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let len = output.len();
    if len <= PIECE {
        return work(0, output);
    }
    let pieces = Grid::flat(output, 0..len, PIECE.next_multiple_of(unit));
    processor
        .pool()
        .crew()
        .for_each(pieces, |mut piece| work(piece.columns.start, piece.row(0)));
}

fn gather(processor: &Processor, walk: Walk<1>, input: &[f32], output: &mut [f32]) {
    let [step] = walk.steps();
    in_pieces(processor, output, 1, |start, output| {
        walk.for_each_run(start, output, |[from], run| match step {
            1 => run.copy_from_slice(&input[from..][..run.len()]),
            _ => (run.iter_mut().enumerate()).for_each(|(at, x)| *x = input[from + at * step]),
        });
    });
}

/// Each of the result's `rows` has one row of each input.
fn concatenate(inputs: &[Tensor], rows: usize, output: &mut [f32]) {
    let row_len = output.len() / rows;
    let mut start = 0;
    for input in inputs.iter().filter(|input| !input.data.is_empty()) {
        let len = input.data.len() / rows;
        let pairs = output
            .chunks_exact_mut(row_len)
            .zip(input.data.chunks_exact(len));
        match len {
            1 => pairs.for_each(|(row, part)| row[start] = part[0]),
            _ => pairs.for_each(|(row, part)| row[start..][..len].copy_from_slice(part)),
        }
        start += len;
    }
}
