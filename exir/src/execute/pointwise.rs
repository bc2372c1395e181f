//! Operators that work element by element, or along the last axis.

use std::borrow::Cow;

use super::walk;
use crate::simd::{self, exp, for_pieces, reduce, vectorized};
use crate::{BinaryOp, UnaryOp};

pub(super) fn unary(op: UnaryOp, x: &[f32]) -> Vec<f32> {
    match op {
        UnaryOp::Relu => simd::map(x, |x| if x < 0.0 { 0.0 } else { x }),
        UnaryOp::Log => simd::map(x, f32::ln),
        UnaryOp::Sqrt => simd::map(x, f32::sqrt),
        UnaryOp::Rsqrt => simd::map(x, |x: f32| x.sqrt().recip()),
        UnaryOp::Sin => simd::map(x, f32::sin),
        UnaryOp::Cos => simd::map(x, f32::cos),
        UnaryOp::Abs => simd::map(x, f32::abs),
        UnaryOp::Sign => simd::map(x, |x: f32| f32::from(x > 0.0) - f32::from(x < 0.0)),
        UnaryOp::Floor => simd::map(x, f32::floor),
        // The square reaches beyond the range of `f32` on both sides, which `exp` does not.
        UnaryOp::Exp => simd::map(
            x,
            #[inline(always)]
            |x: f32| {
                let root = exp(0.5 * x);
                root * root
            },
        ),
        UnaryOp::Sigmoid => simd::map(
            x,
            #[inline(always)]
            |x: f32| {
                let small = exp(-x.abs());
                (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
            },
        ),
    }
}

/// Values and their shape.
pub(super) type Operand<'a, T = &'a [f32]> = (T, &'a [usize]);

pub(super) fn binary(
    op: BinaryOp,
    a: Operand<Cow<[f32]>>,
    b: Operand,
    shape: &[usize],
) -> Vec<f32> {
    match op {
        BinaryOp::Add => broadcast(a, b, shape, |a, b| a + b),
        BinaryOp::Sub => broadcast(a, b, shape, |a, b| a - b),
        BinaryOp::Mul => broadcast(a, b, shape, |a, b| a * b),
        BinaryOp::Div => broadcast(a, b, shape, |a, b| a / b),
    }
}

/// Works in the memory of `a`, if that is owned and has the result's size.
fn broadcast(
    (a, a_shape): Operand<Cow<[f32]>>,
    (b, b_shape): Operand,
    shape: &[usize],
    combine: impl Fn(f32, f32) -> f32 + Sync,
) -> Vec<f32> {
    let stretched = |own: &[usize]| {
        let mut strides = vec![0; shape.len() - own.len()];
        let own_strides = walk::strides(own).into_iter().zip(own);
        strides.extend(own_strides.map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        strides
    };
    let steps = walk::merge(shape, [&stretched(a_shape), &stretched(b_shape)]);
    let inner = steps[0];
    let count = shape.iter().product();
    let (mut out, a) = match a {
        Cow::Owned(values) if values.len() == count => (values, None),
        a => (vec![0.0; count], Some(a)),
    };
    for_pieces(&mut out, 1, &|mut position, mut piece| {
        vectorized(
            #[inline(always)]
            || {
                while !piece.is_empty() {
                    let length = piece.len().min(inner.size - position % inner.size);
                    let (run, rest) = std::mem::take(&mut piece).split_at_mut(length);
                    let [a_start, b_start] = walk::offsets(&steps, position);
                    let b = &b[b_start..];
                    match &a {
                        Some(a) => combine_run(run, &a[a_start..], b, inner.strides, &combine),
                        None => update_run(run, b, inner.strides[1], &combine),
                    }
                    (position, piece) = (position + length, rest);
                }
            },
        )
    });
    out
}

#[inline(always)]
fn update_run(run: &mut [f32], b: &[f32], stride: usize, combine: impl Fn(f32, f32) -> f32) {
    let first = b[0];
    if stride == 0 {
        for a in run {
            *a = combine(*a, first);
        }
    } else {
        for (a, &b) in run.iter_mut().zip(b) {
            *a = combine(*a, b);
        }
    }
}

#[inline(always)]
fn combine_run(
    run: &mut [f32],
    a: &[f32],
    b: &[f32],
    strides: [usize; 2],
    combine: impl Fn(f32, f32) -> f32,
) {
    let (first_a, first_b) = (a[0], b[0]);
    match strides {
        [0, _] => {
            for (out, &b) in run.iter_mut().zip(b) {
                *out = combine(first_a, b);
            }
        }
        [_, 0] => {
            for (out, &a) in run.iter_mut().zip(a) {
                *out = combine(a, first_b);
            }
        }
        _ => {
            for ((out, &a), &b) in run.iter_mut().zip(a).zip(b) {
                *out = combine(a, b);
            }
        }
    }
}

pub(super) fn softmax(x: Cow<[f32]>, width: usize) -> Vec<f32> {
    edit_rows(
        x,
        width,
        #[inline(always)]
        |row| {
            let largest = reduce(
                row,
                f32::NEG_INFINITY,
                |x| x,
                |a, b| if b > a { b } else { a },
            );
            for x in row.iter_mut() {
                *x = exp(*x - largest);
            }
            let scale = 1.0 / reduce(row, 0.0, |x| x, |a, b| a + b);
            for x in row {
                *x *= scale;
            }
        },
    )
}

pub(super) fn rms_norm(x: Cow<[f32]>, weight: &[f32], epsilon: f32) -> Vec<f32> {
    edit_rows(
        x,
        weight.len(),
        #[inline(always)]
        |row| {
            let mean_square = reduce(row, 0.0, |x| x * x, |a, b| a + b) / row.len() as f32;
            let scale = 1.0 / (mean_square + epsilon).sqrt();
            for (x, weight) in row.iter_mut().zip(weight) {
                *x = *x * scale * weight;
            }
        },
    )
}

pub(super) fn layer_norm(x: Cow<[f32]>, weight: &[f32], bias: &[f32], epsilon: f32) -> Vec<f32> {
    edit_rows(
        x,
        weight.len(),
        #[inline(always)]
        |row| {
            let count = row.len() as f32;
            // Measured from the first element, a large common offset costs no precision.
            let first = row[0];
            let offset = reduce(row, 0.0, |x| x - first, |a, b| a + b) / count;
            let centred = |x: f32| x - first - offset;
            let squares = reduce(row, 0.0, |x| centred(x) * centred(x), |a, b| a + b);
            let scale = 1.0 / (squares / count + epsilon).sqrt();
            for ((x, weight), bias) in row.iter_mut().zip(weight).zip(bias) {
                *x = centred(*x) * scale * weight + bias;
            }
        },
    )
}

/// Edits owned values in place. Borrowed ones are copied piece by piece, while in cache.
fn edit_rows(x: Cow<[f32]>, width: usize, edit: impl Fn(&mut [f32]) + Sync) -> Vec<f32> {
    let (mut out, source) = match x {
        Cow::Owned(values) => (values, None),
        Cow::Borrowed(values) => (vec![0.0; values.len()], Some(values)),
    };
    for_pieces(&mut out, width, &|offset, piece| {
        if let Some(source) = source {
            piece.copy_from_slice(&source[offset..][..piece.len()]);
        }
        vectorized(
            #[inline(always)]
            || {
                for row in piece.chunks_exact_mut(width) {
                    edit(row);
                }
            },
        )
    });
    out
}
