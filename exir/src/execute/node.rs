//! Evaluates one node.

use std::borrow::Cow;

use bytemuck::Pod;

use super::{execute_observed, movement, pointwise, products, reduction};
use crate::builder::{check_type, ill_typed};
use crate::linalg::Precision;
use crate::{Composite, Data, Element, Error, Node, Op, PoolKind, ReduceKind, Tensor};

/// Computes a node's output from the values of its inputs, float or quantized.
///
/// This is the reference meaning of every [`Op`]: dequantize, apply in `f32`, round to the node's
/// encoding. Operators that move data copy codes. A constant is loaded. Softmax and sigmoid give
/// zero for results below e⁻⁶⁰.
pub fn evaluate(node: &Node, inputs: &[&Tensor]) -> Result<Tensor, Error> {
    let inputs = inputs.iter().map(|&input| Cow::Borrowed(input));
    evaluate_with(node, inputs.collect(), Precision::Full)
}

/// Like [`evaluate`]. It may reuse the memory of an owned first input, and computes
/// [`Op::Linear`] and [`Op::MatMul`] in `precision`.
pub fn evaluate_with(
    node: &Node,
    mut inputs: Vec<Cow<Tensor>>,
    precision: Precision,
) -> Result<Tensor, Error> {
    let types: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    check_type(&node.op, &types, &node.ty)
        .map_err(|reason| ill_typed(&node.name, &node.op, &types, reason))?;
    let shape = node.ty.shape.as_slice();
    let zeros = || vec![0.0; shape.iter().product()];
    if node.op == Op::Gather {
        check_indices(node, indices(&inputs[1]), inputs[0].shape()[0])?;
    }
    let real = match &node.op {
        Op::Input => {
            return Err(ill_typed(
                &node.name,
                &node.op,
                &[],
                "an input has no value of its own",
            ));
        }
        Op::Constant(constant) => return constant.load().map(std::sync::Arc::unwrap_or_clone),
        _ if shape.contains(&0) && node.ty.element == Element::I32 => {
            return Tensor::from_i32(shape, Vec::new());
        }
        _ if shape.contains(&0) => Vec::new(),
        Op::Reshape | Op::Convert if inputs[0].ty().element == node.ty.element => {
            return Tensor::new(node.ty.clone(), inputs.remove(0).into_owned().into_data());
        }
        Op::Reshape | Op::Convert => take_real(inputs.remove(0)).into_owned(),
        Op::Gather
        | Op::Transpose { .. }
        | Op::Slice { .. }
        | Op::Concat { .. }
        | Op::Pad { .. }
        | Op::Reduce {
            kind: ReduceKind::Max | ReduceKind::Min,
            ..
        }
        | Op::Pool {
            kind: PoolKind::Max,
            ..
        } => {
            let data = match node.ty.element {
                Element::I32 => Data::I32(moved(node, &inputs, 0)),
                Element::U8(it) => Data::U8(moved(node, &inputs, it.zero_point as u8)),
                Element::U16(it) => Data::U16(moved(node, &inputs, it.zero_point as u16)),
                Element::F32 | Element::Weight(_) => Data::F32(moved(node, &inputs, 0.0)),
            };
            return Tensor::new(node.ty.clone(), data);
        }
        Op::Linear => {
            let mut out = zeros();
            products::linear(&mut out, &inputs[0].to_real(), &inputs[1], precision);
            out
        }
        Op::MatMul => {
            let mut out = zeros();
            products::matmul(
                &mut out,
                &inputs[0].to_real(),
                &inputs[1].to_real(),
                inputs[1].shape(),
                precision,
            );
            out
        }
        &Op::Conv2d { stride, padding } => products::conv2d(
            &inputs[0].to_real(),
            inputs[0].shape(),
            &inputs[1],
            shape,
            stride,
            padding,
        ),
        &Op::Pool {
            kind: PoolKind::Average,
            window,
            stride,
        } => {
            let x = &inputs[0];
            let sums = movement::pool(&x.to_real(), x.shape(), shape, window, stride, |a, b| a + b);
            sums.into_iter()
                .map(|sum| sum / (window[0] * window[1]) as f32)
                .collect()
        }
        Op::Reduce {
            kind: kind @ (ReduceKind::Sum | ReduceKind::Mean),
            axes,
        } => {
            let x = &inputs[0];
            reduction::reduce(&x.to_real(), x.shape(), axes, |row| {
                let sum: f64 = row.iter().copied().map(f64::from).sum();
                let divisor = if *kind == ReduceKind::Mean {
                    row.len()
                } else {
                    1
                };
                (sum / divisor as f64) as f32
            })
        }
        &Op::Binary(op) => {
            let a_shape = inputs[0].shape().to_vec();
            let a = take_real(inputs.remove(0));
            let b = &inputs[0];
            pointwise::binary(op, (a, &a_shape), (&b.to_real(), b.shape()), shape)
        }
        &Op::Unary(op) => pointwise::unary(op, &inputs[0].to_real()),
        Op::Softmax => pointwise::softmax(take_real(inputs.remove(0)), shape[shape.len() - 1]),
        &Op::RmsNorm { epsilon } => {
            let x = take_real(inputs.remove(0));
            pointwise::rms_norm(x, &inputs[0].to_real(), epsilon)
        }
        &Op::LayerNorm { epsilon } => {
            let x = take_real(inputs.remove(0));
            pointwise::layer_norm(x, &inputs[0].to_real(), &inputs[1].to_real(), epsilon)
        }
        &Op::Composite(composite) => run_body(composite, inputs)?,
    };
    Tensor::from_real(node.ty.clone(), real)
}

fn run_body(composite: Composite, inputs: Vec<Cow<Tensor>>) -> Result<Vec<f32>, Error> {
    let shapes: Vec<&[usize]> = inputs.iter().map(|input| input.shape()).collect();
    let body = composite.body(&shapes)?;
    let real = |input: Cow<Tensor>| {
        let shape = input.shape().to_vec();
        Tensor::from_f32(shape, take_real(input).into_owned())
    };
    let inputs = inputs.into_iter().map(real).collect::<Result<_, _>>()?;
    let mut outputs = execute_observed(&body, vec![inputs], &mut |_, _, _| Ok(()))?;
    Ok(outputs.remove(0).remove(0).into_real())
}

/// Applies an operator that moves data to elements of type `T`, of which `zero` stands for zero.
fn moved<T: Pod + Default + PartialOrd + Send + Sync>(
    node: &Node,
    inputs: &[Cow<Tensor>],
    zero: T,
) -> Vec<T> {
    let x = elements::<T>(&inputs[0]);
    let shape = inputs[0].shape();
    match node.op {
        Op::Gather => movement::gather(x, shape[1], indices(&inputs[1])),
        Op::Transpose { ref permutation } => movement::transpose(x, shape, permutation),
        Op::Slice { axis, start, end } => movement::slice(x, shape, axis, start, end),
        Op::Concat { axis } => {
            let parts: Vec<&[T]> = inputs.iter().map(|input| elements(input)).collect();
            movement::concat(&parts, shape[..axis].iter().product())
        }
        Op::Pool { window, stride, .. } => {
            movement::pool(x, shape, &node.ty.shape, window, stride, |a, b| {
                if b > a { b } else { a }
            })
        }
        Op::Pad { mode, ref widths } => movement::pad(x, shape, mode, widths, zero),
        Op::Reduce { kind, ref axes } => reduction::reduce(x, shape, axes, |row| {
            let wins = |a, b| {
                if kind == ReduceKind::Max {
                    a > b
                } else {
                    a < b
                }
            };
            (row.iter()).fold(row[0], |best, &x| if wins(x, best) { x } else { best })
        }),
        Op::Input
        | Op::Constant(_)
        | Op::LayerNorm { .. }
        | Op::Composite(_)
        | Op::Linear
        | Op::Conv2d { .. }
        | Op::MatMul
        | Op::Binary(_)
        | Op::Unary(_)
        | Op::Softmax
        | Op::RmsNorm { .. }
        | Op::Reshape
        | Op::Convert => unreachable!("{} does not move data", node.op.name()),
    }
}

fn elements<T: Pod>(tensor: &Tensor) -> &[T] {
    match tensor.data() {
        Data::F32(values) => bytemuck::cast_slice(values),
        Data::I32(values) => bytemuck::cast_slice(values),
        Data::U8(codes) => bytemuck::cast_slice(codes),
        Data::U16(codes) => bytemuck::cast_slice(codes),
        Data::Weight(_) => unreachable!("no operator moves a weight"),
    }
}

fn indices(tensor: &Tensor) -> &[i32] {
    elements(tensor)
}

/// The rows that the gather `node` picks from a table of so many `rows`.
pub(super) fn rows_picked(node: &Node, picks: &Tensor, rows: usize) -> Result<Vec<usize>, Error> {
    check_indices(node, indices(picks), rows)?;
    Ok(indices(picks).iter().map(|&it| it as usize).collect())
}

fn check_indices(node: &Node, indices: &[i32], rows: usize) -> Result<(), Error> {
    match indices
        .iter()
        .find(|&&index| !usize::try_from(index).is_ok_and(|index| index < rows))
    {
        Some(&index) => Err(Error::IndexOutOfRange {
            name: node.name.clone(),
            index,
            rows,
        }),
        None => Ok(()),
    }
}

fn take_real(tensor: Cow<'_, Tensor>) -> Cow<'_, [f32]> {
    match tensor {
        Cow::Borrowed(tensor) => tensor.to_real(),
        Cow::Owned(tensor) => tensor.into_real().into(),
    }
}
