//! Operators that give one number, which conditions, loops and computed indices use.

use super::arithmetic::{Comparison, Precision};
use super::layout::wrap_index;
use super::{Operands, Result};
use crate::values::Scalar;

fn pair(args: &Operands<'_>) -> Result<(Precision, Scalar, Scalar)> {
    let (a, b) = (args.scalar(0)?, args.scalar(1)?);
    let is_float = matches!((a, b), (Scalar::Double(_), _) | (_, Scalar::Double(_)));
    Ok((
        if is_float {
            Precision::Double
        } else {
            Precision::Int
        },
        a,
        b,
    ))
}

/// `(a, b)`
pub(super) fn binary(
    args: &Operands<'_>,
    apply: fn(Precision, Scalar, Scalar) -> Scalar,
) -> Result<Scalar> {
    pair(args).map(|(precision, a, b)| apply(precision, a, b))
}

/// `(a, b)`
pub(super) fn compare(args: &Operands<'_>, holds: Comparison) -> Result<Scalar> {
    pair(args).map(|(precision, a, b)| Scalar::Bool(holds(precision.compare(a, b))))
}

/// `(tensor, dim)`
pub(super) fn size(args: &Operands<'_>) -> Result<Scalar> {
    let shape = args.shape(0)?;
    Ok(Scalar::Int(
        shape[wrap_index(args.int(1)?, shape.len())?] as i64,
    ))
}
