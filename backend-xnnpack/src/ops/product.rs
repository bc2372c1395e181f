//! Products of float matrices. Weights are read where the file has them.

use std::ops::Range;

use ptero_cpu::Processor;
use ptero_cpu::float::{self, Factor, Rows};

use super::Tensor;
use crate::shape::Shape;

/// The depth and the columns of the matrices in the last two dimensions.
fn sides(shape: &[usize], transposed: bool) -> Option<[usize; 2]> {
    let &[rows, len] = shape.last_chunk()?;
    Some(if transposed { [len, rows] } else { [rows, len] })
}

fn factor<'a>(shape: &[usize], data: &'a [f32], transposed: bool) -> Factor<'a> {
    let rows = Rows::dense(data, shape[shape.len() - 2], shape[shape.len() - 1]);
    if transposed {
        Factor::Transposed(rows)
    } else {
        Factor::Plain(rows)
    }
}

pub fn linear_shape(inputs: &[Shape], by_input: bool) -> Option<Shape> {
    let [depth, columns] = sides(&inputs[1], !by_input)?;
    let mut shape = inputs[0];
    let fits = inputs[1].len() == 2
        && std::mem::replace(shape.last_mut()?, columns) == depth
        && inputs.get(2).is_none_or(|bias| bias.count() == columns);
    fits.then_some(shape)
}

pub fn linear(
    processor: &Processor,
    inputs: &[Tensor],
    by_input: bool,
    rows: Range<usize>,
    output: &mut [f32],
) {
    let depth = inputs[0].shape.row_len();
    let columns = inputs[1].shape[usize::from(by_input)];
    let left = Rows::dense(&inputs[0].data[rows.start * depth..], rows.len(), depth);
    let output = &mut output[rows.start * columns..rows.end * columns];
    float::multiply(
        processor,
        left,
        factor(&inputs[1].shape, inputs[1].data, !by_input),
        output,
    );
    if let Some(bias) = inputs.get(2) {
        for row in output.chunks_exact_mut(columns) {
            row.iter_mut()
                .zip(bias.data)
                .for_each(|(sum, bias)| *sum += bias);
        }
    }
}

/// All but the last two dimensions.
fn stack(shape: Shape) -> Shape {
    shape.truncated(shape.len() - 2)
}

pub fn matmul_shape(left: Shape, right: Shape, transposed: bool) -> Option<Shape> {
    let [rows, len] = sides(&left, false)?;
    let [depth, columns] = sides(&right, transposed)?;
    let stack = stack(left)
        .broadcast(stack(right))
        .filter(|_| len == depth)?;
    Shape::new(stack.iter().copied().chain([rows, columns]))
}

pub fn matmul(
    processor: &Processor,
    inputs: &[Tensor],
    transposed: bool,
    shape: Shape,
    output: &mut [f32],
) {
    let stacked = stack(shape);
    let rows = shape[shape.len() - 2];
    let depth = inputs[0].shape.row_len();
    for (index, output) in output.chunks_exact_mut(rows * shape.row_len()).enumerate() {
        let [left, right] = [inputs[0], inputs[1]].map(|input| {
            let own = stack(input.shape);
            let mut rest = index;
            let mut matrix = 0;
            for (size, stride) in stacked.iter().zip(own.strides_within(stacked).iter()).rev() {
                matrix += rest % size * stride;
                rest /= size;
            }
            &input.data[matrix * (input.data.len() / own.count())..]
        });
        let right = factor(&inputs[1].shape, right, transposed);
        float::multiply(processor, Rows::dense(left, rows, depth), right, output);
    }
}
