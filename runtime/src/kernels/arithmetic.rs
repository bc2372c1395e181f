//! Operators that compute element by element.
//!
//! They round where ExecuTorch's portable kernels do.

use std::cmp::Ordering;
use std::iter::repeat;

use ptero_cpu::float;
use ptero_program_schema::ScalarType;

use super::element::{is_float, load};
use super::layout::{Dims, Layout, common_shape};
use super::operands::View;
use super::{Operands, Output, Result};
use crate::values::Scalar;

/// The type that arithmetic is done in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    Int,
    Single,
    Double,
}

impl Precision {
    pub fn of(ty: ScalarType) -> Self {
        match ty {
            ScalarType::F64 => Self::Double,
            _ if is_float(ty) => Self::Single,
            _ => Self::Int,
        }
    }

    /// Rounding an `f64` sum, product or quotient of two `f32` gives the `f32` result.
    fn round(self, value: f64) -> f64 {
        if self == Self::Single {
            f64::from(value as f32)
        } else {
            value
        }
    }

    fn apply(
        self,
        a: Scalar,
        b: Scalar,
        int: fn(i64, i64) -> i64,
        float: fn(f64, f64) -> f64,
    ) -> Scalar {
        match self {
            Self::Int => Scalar::Int(int(a.to_i64(), b.to_i64())),
            _ => Scalar::Double(self.round(float(self.round(a.to_f64()), self.round(b.to_f64())))),
        }
    }

    pub fn add(self, a: Scalar, b: Scalar) -> Scalar {
        self.apply(a, b, i64::wrapping_add, |a, b| a + b)
    }

    pub fn sub(self, a: Scalar, b: Scalar) -> Scalar {
        self.apply(a, b, i64::wrapping_sub, |a, b| a - b)
    }

    pub fn mul(self, a: Scalar, b: Scalar) -> Scalar {
        self.apply(a, b, i64::wrapping_mul, |a, b| a * b)
    }

    /// Has the sign of `b`, as in Python.
    pub fn remainder(self, a: Scalar, b: Scalar) -> Scalar {
        let int = |a: i64, b: i64| match a.checked_rem(b).unwrap_or(0) {
            rest if rest != 0 && (rest < 0) != (b < 0) => rest + b,
            rest => rest,
        };
        self.apply(a, b, int, |a, b| match a % b {
            rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        })
    }

    pub fn compare(self, a: Scalar, b: Scalar) -> Option<Ordering> {
        match self {
            Self::Int => Some(a.to_i64().cmp(&b.to_i64())),
            _ => self.round(a.to_f64()).partial_cmp(&self.round(b.to_f64())),
        }
    }
}

/// `(self)`
pub(super) fn unary(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    apply: fn(Scalar) -> Scalar,
) -> Result<()> {
    let source = args.tensor(0)?;
    out.resize(&source.layout.shape)?;
    out.fill(source.iter().map(apply));
    Ok(())
}

/// `(self)`: a function of real numbers.
pub(super) fn real(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    apply: impl Fn(f64) -> f64,
) -> Result<()> {
    let source = args.tensor(0)?;
    out.resize(&source.layout.shape)?;
    out.fill(
        source
            .iter()
            .map(|value| Scalar::Double(apply(value.to_f64()))),
    );
    Ok(())
}

/// `(self)`
pub(super) fn rsqrt(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let precision = Precision::of(out.ty);
    real(args, out, |x| 1.0 / precision.round(x.sqrt()))
}

/// `(self)`
pub(super) fn sigmoid(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    out.resize(&source.layout.shape)?;
    match source.dense_floats().zip(out.dense_floats()) {
        Some((input, output)) => float::sigmoid(args.tools.processor.cpu(), input, output),
        None => real(args, out, |x| 1.0 / (1.0 + libm::exp(-x)))?,
    }
    Ok(())
}

/// `(self, exponent)`
pub(super) fn pow(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let exponent = args.scalar(1)?.to_f64();
    real(args, out, |x| libm::pow(x, exponent))
}

pub(super) fn negate(value: Scalar) -> Scalar {
    match value {
        Scalar::Double(value) => Scalar::Double(-value),
        other => Scalar::Int(other.to_i64().wrapping_neg()),
    }
}

pub(super) fn logical_not(value: Scalar) -> Scalar {
    Scalar::Bool(!value.is_true())
}

pub(super) fn bitwise_not(value: Scalar) -> Scalar {
    match value {
        Scalar::Bool(value) => Scalar::Bool(!value),
        other => Scalar::Int(!other.to_i64()),
    }
}

/// `(self, other)`, where `other` is a tensor or a number.
fn binary(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    apply: impl Fn(Scalar, Scalar) -> Scalar,
) -> Result<()> {
    let mut room = [0; 8];
    let [a, b] = broadcast([args.tensor(0)?, args.tensor_or_scalar(1, &mut room)?], out)?;
    out.fill(a.iter().zip(b.iter()).map(|(a, b)| apply(a, b)));
    Ok(())
}

/// Gives the output the shape that the views have in common, and gives it to them.
fn broadcast<'a, const N: usize>(
    mut views: [View<'a>; N],
    out: &mut Output<'_>,
) -> Result<[View<'a>; N]> {
    let shapes = views.iter().map(|view| view.layout.shape);
    out.resize_if_dynamic(|| Ok(shapes.fold(Dims::default(), common_shape)))?;
    for view in &mut views {
        *view = view.broadcast(&out.layout.shape)?;
    }
    Ok(views)
}

/// Does the work of [`binary`] if all is `f32`, as it is between a language model's delegates.
fn on_floats(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    apply: impl Fn(f32, f32) -> f32,
) -> Result<bool> {
    let mut room = [0; 8];
    let [a, b] = broadcast([args.tensor(0)?, args.tensor_or_scalar(1, &mut room)?], out)?;
    let number = args.number(1).map(|number| [number.to_f64() as f32]);
    let right = number.as_ref().map(|number| &number[..]).or(b.floats());
    let (Some(left), Some(right), Some(&len @ 1..)) = (a.floats(), right, a.layout.shape.last())
    else {
        return Ok(false);
    };
    let Some(output) = out.dense_floats() else {
        return Ok(false);
    };
    let last = a.layout.rank() - 1;
    let starts = a
        .layout
        .peel(1)
        .0
        .indices()
        .zip(b.layout.peel(1).0.indices());
    for (row, (left_start, right_start)) in output.chunks_exact_mut(len).zip(starts) {
        let left = &left[left_start..];
        let right = &right[right_start..];
        match (a.layout.strides[last], b.layout.strides[last]) {
            (1, 1) => {
                for (output, (&a, &b)) in row.iter_mut().zip(left.iter().zip(right)) {
                    *output = apply(a, b);
                }
            }
            (left_step, right_step) => {
                for (at, output) in row.iter_mut().enumerate() {
                    *output = apply(left[at * left_step], right[at * right_step]);
                }
            }
        }
    }
    Ok(true)
}

/// `(self, other, alpha)`
pub(super) fn add(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let (precision, alpha) = (Precision::of(out.ty), args.scalar(2)?);
    let factor = alpha.to_f64() as f32;
    let byte = alpha.to_i64() as u8;
    if on_floats(args, out, |a, b| a + factor * b)?
        || on_bytes(args, out, |a, b| a.wrapping_add(byte.wrapping_mul(b)))
    {
        return Ok(());
    }
    binary(args, out, |a, b| precision.add(a, precision.mul(alpha, b)))
}

/// Adds `source` to a part of the output that has its shape.
pub(super) fn add_to_part(out: &mut Output<'_>, part: Layout, source: View<'_>) -> Result<()> {
    part.expect_shape(&source.layout.shape)?;
    for (index, value) in part.indices().zip(source.iter()) {
        out.set(
            index,
            Precision::of(out.ty).add(load(out.ty, out.bytes, index), value),
        );
    }
    Ok(())
}

/// `(self, other, alpha)`
pub(super) fn sub(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let (precision, alpha) = (Precision::of(out.ty), args.scalar(2)?);
    let factor = alpha.to_f64() as f32;
    if on_floats(args, out, |a, b| a - factor * b)? {
        return Ok(());
    }
    binary(args, out, |a, b| precision.sub(a, precision.mul(alpha, b)))
}

/// `(self, other)`
pub(super) fn mul(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    if on_floats(args, out, |a, b| a * b)? || on_bytes(args, out, u8::wrapping_mul) {
        return Ok(());
    }
    let precision = Precision::of(out.ty);
    binary(args, out, |a, b| precision.mul(a, b))
}

/// `(self, other)`
pub(super) fn logical_and(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    binary(args, out, |a, b| Scalar::Bool(a.is_true() && b.is_true()))
}

/// `(self, other)`
pub(super) fn bitwise_and(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    ensure!(!is_float(out.ty), "bits cannot be {}", out.ty);
    if on_bytes(args, out, |a, b| a & b) {
        return Ok(());
    }
    binary(args, out, |a, b| Scalar::Int(a.to_i64() & b.to_i64()))
}

/// Does the work if all three are dense bytes of one shape. Every call of a model with a packed
/// embedding table comes this way.
fn on_bytes(args: &Operands<'_>, out: &mut Output<'_>, apply: impl Fn(u8, u8) -> u8) -> bool {
    let is_plain = |ty, layout: Layout| {
        ty == ScalarType::U8 && layout.is_dense() && *layout.shape == *out.layout.shape
    };
    let mut room = [0; 8];
    let (Ok(a), Ok(b)) = (args.tensor(0), args.tensor_or_scalar(1, &mut room)) else {
        return false;
    };
    let fits = is_plain(a.ty, a.layout) && is_plain(b.ty, b.layout) && is_plain(out.ty, out.layout);
    if fits {
        for (out, (&a, &b)) in out.bytes.iter_mut().zip(a.bytes.iter().zip(b.bytes)) {
            *out = apply(a, b);
        }
    }
    fits
}

/// `(self, other)`
pub(super) fn div(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    ensure!(is_float(out.ty), "a quotient cannot be {}", out.ty);
    let precision = Precision::of(out.ty);
    binary(args, out, |a, b| {
        Scalar::Double(precision.round(a.to_f64()) / precision.round(b.to_f64()))
    })
}

/// `(self, other)`: what is left of a division that rounds down.
pub(super) fn remainder(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let precision = Precision::of(out.ty);
    let mut room = [0; 8];
    let mut divisors = args.tensor_or_scalar(1, &mut room)?.iter();
    ensure!(
        precision != Precision::Int || divisors.all(|it| it.to_i64() != 0),
        "it divides an integer by zero"
    );
    binary(args, out, |a, b| precision.remainder(a, b))
}

/// Says from the order of two numbers, which NaN does not have, whether a comparison holds.
pub(super) type Comparison = fn(Option<Ordering>) -> bool;

pub(super) const EQ: Comparison = |order| order.is_some_and(Ordering::is_eq);
pub(super) const NE: Comparison = |order| order.is_none_or(Ordering::is_ne);
pub(super) const LT: Comparison = |order| order.is_some_and(Ordering::is_lt);
pub(super) const LE: Comparison = |order| order.is_some_and(Ordering::is_le);
pub(super) const GT: Comparison = |order| order.is_some_and(Ordering::is_gt);
pub(super) const GE: Comparison = |order| order.is_some_and(Ordering::is_ge);

/// `(self, other)`
pub(super) fn compare(args: &Operands<'_>, out: &mut Output<'_>, holds: Comparison) -> Result<()> {
    let mut room = [0; 8];
    let (a, b) = (args.tensor(0)?, args.tensor_or_scalar(1, &mut room)?);
    // As in PyTorch, a lone number does not raise the precision of a tensor.
    let raises = |view: View<'_>| view.ty == ScalarType::F64 && view.layout.rank() > 0;
    let precision = if a.ty == ScalarType::F64 || raises(b) {
        Precision::Double
    } else if is_float(a.ty) || is_float(b.ty) {
        Precision::Single
    } else {
        Precision::Int
    };
    binary(args, out, |a, b| {
        Scalar::Bool(holds(precision.compare(a, b)))
    })
}

/// `(condition, self, other)`
pub(super) fn choose(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let [condition, a, b] = broadcast([args.tensor(0)?, args.tensor(1)?, args.tensor(2)?], out)?;
    let choices = condition.iter().zip(a.iter().zip(b.iter()));
    out.fill(choices.map(|(condition, (a, b))| if condition.is_true() { a } else { b }));
    Ok(())
}

/// `(size or like, value)`, or `(value)`: the argument at `position` everywhere.
pub(super) fn full(args: &Operands<'_>, out: &mut Output<'_>, position: usize) -> Result<()> {
    out.resize_if_dynamic(|| match position {
        0 => Ok(Dims::default()),
        _ if args.is_list(0)? => args.sizes(0),
        _ => args.shape(0),
    })?;
    out.fill(repeat(args.scalar(position)?));
    Ok(())
}

/// `(start, end, step)`
pub(super) fn arange(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let [start, end, step] =
        [args.scalar(0)?, args.scalar(1)?, args.scalar(2)?].map(Scalar::to_f64);
    out.resize(&[((end - start) / step).ceil() as usize])?;
    out.fill((0_u64..).map(|index| Scalar::Double(start + index as f64 * step)));
    Ok(())
}
