//! Operators that compute element by element, and matrix products.
//!
//! They round where ExecuTorch's portable kernels do. Speed is the delegates' business.

use std::cmp::Ordering;
use std::iter::repeat;

use ptero_program_schema::ScalarType;

use super::element::{is_float, load};
use super::layout::Layout;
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
    fn of(ty: ScalarType) -> Self {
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
    out.layout.expect_shape(&source.layout.shape)?;
    out.fill(source.iter().map(apply));
    Ok(())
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
    let a = args.tensor(0)?.broadcast(&out.layout.shape)?;
    let b = args
        .tensor_or_scalar(1, &mut room)?
        .broadcast(&out.layout.shape)?;
    out.fill(a.iter().zip(b.iter()).map(|(a, b)| apply(a, b)));
    Ok(())
}

/// `(self, other, alpha)`
pub(super) fn add(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let (precision, alpha) = (Precision::of(out.ty), args.scalar(2)?);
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
    binary(args, out, |a, b| precision.sub(a, precision.mul(alpha, b)))
}

/// `(self, other)`
pub(super) fn mul(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    if on_bytes(args, out, u8::wrapping_mul) {
        return Ok(());
    }
    let precision = Precision::of(out.ty);
    binary(args, out, |a, b| precision.mul(a, b))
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
        ty == ScalarType::U8
            && layout.dense_dims() == layout.rank()
            && *layout.shape == *out.layout.shape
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
    let shape = out.layout.shape;
    let operand = |position| args.tensor(position)?.broadcast(&shape).map(View::iter);
    let choices = operand(0)?.zip(operand(1)?.zip(operand(2)?));
    out.fill(choices.map(|(condition, (a, b))| if condition.is_true() { a } else { b }));
    Ok(())
}

/// `(size or like, value)`, or `(value)`: the argument at `position` everywhere.
pub(super) fn full(args: &Operands<'_>, out: &mut Output<'_>, position: usize) -> Result<()> {
    out.fill(repeat(args.scalar(position)?));
    Ok(())
}

/// `(start, end, step)`
pub(super) fn arange(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let [start, end, step] =
        [args.scalar(0)?, args.scalar(1)?, args.scalar(2)?].map(Scalar::to_f64);
    out.layout
        .expect_shape(&[((end - start) / step).ceil() as usize])?;
    out.fill((0_u64..).map(|index| Scalar::Double(start + index as f64 * step)));
    Ok(())
}

/// `(self, other)`
pub(super) fn mm(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let product = product(args.tensor(0)?, args.tensor(1)?, out)?;
    out.fill(product);
    Ok(())
}

/// `(bias, a, b, beta, alpha)`
pub(super) fn addmm(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let bias = args.tensor(0)?.broadcast(&out.layout.shape)?;
    let product = product(args.tensor(1)?, args.tensor(2)?, out)?;
    let (beta, alpha, precision) = (args.scalar(3)?, args.scalar(4)?, Precision::of(out.ty));
    let combine = |(dot, bias)| precision.add(precision.mul(alpha, dot), precision.mul(beta, bias));
    out.fill(product.zip(bias.iter()).map(combine));
    Ok(())
}

fn product<'a>(
    a: View<'a>,
    b: View<'a>,
    out: &Output<'_>,
) -> Result<impl Iterator<Item = Scalar> + use<'a>> {
    let (&[rows, depth], &[_, columns]) = (&*a.layout.shape, &*b.layout.shape) else {
        return Err(format!(
            "{:?} and {:?} are not both matrices",
            a.layout.shape, b.layout.shape
        ));
    };
    b.layout.expect_shape(&[depth, columns])?;
    out.layout.expect_shape(&[rows, columns])?;
    let precision = Precision::of(out.ty);
    Ok((0..rows * columns).map(move |index| {
        let row = a.with_layout(a.layout.select(0, index / columns)).iter();
        let column = b.with_layout(b.layout.select(1, index % columns)).iter();
        row.zip(column).fold(Scalar::Int(0), |sum, (a, b)| {
            precision.add(sum, precision.mul(a, b))
        })
    }))
}
