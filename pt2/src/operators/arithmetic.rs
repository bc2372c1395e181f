//! Arithmetic, comparisons and logic, element by element.

use ptero_exir::UnaryOp::{Abs, Cos, Exp, Floor, Log, Rsqrt, Sign, Sin, Sqrt};

use super::Row;
use super::Rule::One;
use crate::archive::Kind;
use crate::emit::Comparison::{self, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NotEqual};
use crate::emit::{Emitter, Tensor};
use crate::error::{Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    ("add", One(add)),
    ("sub", One(|g, c| with_alpha(g, c, [0, 1], Emitter::sub))),
    ("rsub", One(|g, c| with_alpha(g, c, [1, 0], Emitter::sub))),
    ("mul", One(|g, c| binary(g, c, Emitter::mul))),
    ("div true_divide", One(divide)),
    ("floor_divide", One(|g, c| binary(g, c, floor_divide))),
    ("remainder", One(|g, c| binary(g, c, remainder))),
    ("fmod", One(|g, c| binary(g, c, signed_remainder))),
    ("maximum", One(|g, c| binary(g, c, Emitter::maximum))),
    ("minimum", One(|g, c| binary(g, c, Emitter::minimum))),
    ("clamp clip clamp_min clamp_max", One(clamp)),
    ("pow", One(power)),
    ("addcmul", One(addcmul)),
    ("lerp", One(lerp)),
    ("neg", One(|g, c| g.affine(c.input()?, -1.0, 0.0))),
    ("square", One(|g, c| g.power(c.input()?, 2.0))),
    ("reciprocal", One(|g, c| g.reciprocal(c.input()?))),
    ("abs", One(|g, c| g.unary(Abs, c.input()?))),
    ("sign", One(|g, c| g.unary(Sign, c.input()?))),
    ("sqrt", One(|g, c| g.unary(Sqrt, c.input()?))),
    ("rsqrt", One(|g, c| g.unary(Rsqrt, c.input()?))),
    ("sin", One(|g, c| g.unary(Sin, c.input()?))),
    ("cos", One(|g, c| g.unary(Cos, c.input()?))),
    ("exp", One(|g, c| g.unary(Exp, c.input()?))),
    (
        "expm1",
        One(|g, c| {
            g.unary(Exp, c.input()?)
                .and_then(|it| g.affine(&it, 1.0, -1.0))
        }),
    ),
    ("log", One(|g, c| g.unary(Log, c.input()?))),
    (
        "log1p",
        One(|g, c| {
            g.affine(c.input()?, 1.0, 1.0)
                .and_then(|it| g.unary(Log, &it))
        }),
    ),
    ("log2", One(|g, c| logarithm(g, c, 2.0))),
    ("log10", One(|g, c| logarithm(g, c, 10.0))),
    ("floor", One(|g, c| g.unary(Floor, c.input()?))),
    ("ceil", One(ceil)),
    ("trunc", One(|g, c| g.cast(c.input()?, Kind::Integer))),
    ("round", One(round)),
    ("eq", One(|g, c| compare(g, c, Equal))),
    ("ne", One(|g, c| compare(g, c, NotEqual))),
    ("gt", One(|g, c| compare(g, c, Greater))),
    ("ge", One(|g, c| compare(g, c, GreaterOrEqual))),
    ("lt", One(|g, c| compare(g, c, Less))),
    ("le", One(|g, c| compare(g, c, LessOrEqual))),
    ("isinf", One(|g, c| never(g, c, f32::is_infinite))),
    ("isnan", One(|g, c| never(g, c, f32::is_nan))),
    (
        "logical_not bitwise_not",
        One(|g, c| truth(g, c, 0).and_then(|it| g.not(&it))),
    ),
    (
        "logical_and bitwise_and __and__",
        One(|g, c| logic(g, c, Emitter::mul)),
    ),
    (
        "logical_or bitwise_or __or__",
        One(|g, c| logic(g, c, Emitter::maximum)),
    ),
    (
        "logical_xor bitwise_xor __xor__",
        One(|g, c| logic(g, c, |g, a, b| g.compare(NotEqual, a, b))),
    ),
    ("where", One(|g, c| choose(g, c, [0, 1, 2]))),
    ("masked_fill", One(|g, c| choose(g, c, [1, 2, 0]))),
];

type Binary = fn(&mut Emitter, &Tensor, &Tensor) -> Result<Tensor>;

pub(super) fn binary(g: &mut Emitter, c: &Call, combine: Binary) -> Result<Tensor> {
    let [a, b] = [c.operand(g, 0)?, c.operand(g, 1)?];
    combine(g, &a, &b)
}

/// Combines the operands at two positions, of which the second is scaled by `alpha`.
fn with_alpha(
    g: &mut Emitter,
    c: &Call,
    [first, second]: [usize; 2],
    combine: Binary,
) -> Result<Tensor> {
    let [a, b] = [c.operand(g, first)?, c.operand(g, second)?];
    let alpha = c.optional_operand(g, "alpha")?;
    let b = g.scale_and_shift(&b, alpha.as_ref(), None)?;
    combine(g, &a, &b)
}

fn add(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    match c.results[0].kind {
        Kind::Boolean => logic(g, c, Emitter::maximum),
        Kind::Integer | Kind::Real => with_alpha(g, c, [0, 1], Emitter::add),
    }
}

fn divide(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    match c.text("rounding_mode") {
        None => binary(g, c, Emitter::div),
        Some("floor") => binary(g, c, floor_divide),
        Some(_) => {
            let quotient = binary(g, c, quotient_to_round)?;
            g.cast(&quotient, Kind::Integer)
        }
    }
}

/// A whole quotient that falls short by a rounding error would lose 1, so it gets a margin.
fn quotient_to_round(g: &mut Emitter, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.kind == Kind::Real || b.kind == Kind::Real || g.is_constant(a) && g.is_constant(b) {
        return g.div(a, b);
    }
    let sign = g.unary(Sign, a)?;
    let margin = g.affine(&sign, 0.5, 0.0)?;
    let raised = g.add(a, &margin)?;
    g.div(&raised, b)
}

fn floor_divide(g: &mut Emitter, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if let Some(known) = g.known(&[a, b], |it| (it[0] / it[1]).floor())? {
        return Ok(known.with_kind(Kind::Integer));
    }
    let mut dividend = a.clone();
    if a.kind != Kind::Real && b.kind != Kind::Real {
        let sign = g.unary(Sign, b)?;
        let margin = g.affine(&sign, 0.5, 0.0)?;
        dividend = g.add(a, &margin)?;
    }
    let quotient = g.div(&dividend, b)?;
    g.unary(Floor, &quotient)
}

fn remainder(g: &mut Emitter, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let quotient = floor_divide(g, a, b)?;
    let whole = g.mul(&quotient, b)?;
    g.sub(a, &whole)
}

/// It has the sign of the dividend, where [`remainder`] has that of the divisor.
fn signed_remainder(g: &mut Emitter, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let quotient = quotient_to_round(g, a, b)?;
    let quotient = g.cast(&quotient, Kind::Integer)?;
    let whole = g.mul(&quotient, b)?;
    g.sub(a, &whole)
}

fn clamp(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let mut x = c.input()?.clone();
    if c.optional_tensor("min")
        .or(c.optional_tensor("max"))
        .is_none()
    {
        return g.clamp(
            &x,
            c.float("min", f32::NEG_INFINITY)?,
            c.float("max", f32::INFINITY)?,
        );
    }
    if let Some(low) = c.optional_operand(g, "min")? {
        x = g.maximum(&x, &low)?;
    }
    if let Some(high) = c.optional_operand(g, "max")? {
        x = g.minimum(&x, &high)?;
    }
    Ok(x)
}

fn power(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let [base, exponent] = [c.operand(g, 0)?, c.operand(g, 1)?];
    if let Some(known) = g.known(&[&base, &exponent], |it| it[0].powf(it[1]))? {
        return Ok(known);
    } else if let Some(exponent) = g.uniform(&exponent)? {
        let power = g.power(&base, exponent)?;
        return g.expand(&power, c.shape());
    }
    let bases = g.values(&base, "base, unless the exponent is one number,")?;
    require(
        bases.iter().all(|&it| it > 0.0),
        "its base must be positive",
    )?;
    let logarithm = g.unary(Log, &base)?;
    let product = g.mul(&exponent, &logarithm)?;
    g.unary(Exp, &product)
}

fn addcmul(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let product = g.mul(c.tensor("tensor1")?, c.tensor("tensor2")?)?;
    let value = c.optional_operand(g, "value")?;
    g.scale_and_shift(&product, value.as_ref(), Some(c.input()?))
}

fn lerp(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let way = g.sub(c.tensor("end")?, c.input()?)?;
    let weight = c.operand(g, 2)?;
    g.scale_and_shift(&way, Some(&weight), Some(c.input()?))
}

fn logarithm(g: &mut Emitter, c: &Call, base: f32) -> Result<Tensor> {
    if let Some(known) = g.known(&[c.input()?], |it| f64::from(it[0]).log(base.into()) as f32)? {
        return Ok(known);
    }
    let natural = g.unary(Log, c.input()?)?;
    g.affine(&natural, base.ln().recip(), 0.0)
}

fn ceil(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let negated = g.affine(c.input()?, -1.0, 0.0)?;
    let floor = g.unary(Floor, &negated)?;
    g.affine(&floor, -1.0, 0.0)
}

/// A half goes to the even neighbour, so it is taken back where it led to an odd one.
fn round(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    require(
        c.integer("decimals", 0)? == 0,
        "ptero rounds only to whole numbers",
    )?;
    let raised = g.affine(c.input()?, 1.0, 0.5)?;
    let nearest = g.unary(Floor, &raised)?;
    let is_half = g.equal(&raised, &nearest)?;
    let two = g.scalar(2.0)?;
    let is_odd = remainder(g, &nearest, &two)?;
    let excess = g.mul(&is_half, &is_odd)?;
    g.sub(&nearest, &excess)
}

fn compare(g: &mut Emitter, c: &Call, comparison: Comparison) -> Result<Tensor> {
    let [a, b] = [c.operand(g, 0)?, c.operand(g, 1)?];
    g.compare(comparison, &a, &b)
}

/// A test that no quantized value meets.
fn never(g: &mut Emitter, c: &Call, test: fn(f32) -> bool) -> Result<Tensor> {
    let known = g.known(&[c.input()?], |it| f32::from(test(it[0])))?;
    known.map_or_else(|| g.filled(c.shape(), 0.0), Ok)
}

/// The operand at `position`, as 0 or 1.
fn truth(g: &mut Emitter, c: &Call, position: usize) -> Result<Tensor> {
    let x = c.operand(g, position)?;
    let is_logic = c.results[0].kind == Kind::Boolean || c.name.starts_with("logical");
    // On 0 and 1, `&`, `|` and `^` do the same to integers as to booleans.
    let is_flag = x.kind == Kind::Boolean && c.name != "bitwise_not";
    require(is_logic || is_flag, "ptero has it only for booleans")?;
    g.cast(&x, Kind::Boolean)
}

fn logic(g: &mut Emitter, c: &Call, combine: Binary) -> Result<Tensor> {
    let [a, b] = [truth(g, c, 0)?, truth(g, c, 1)?];
    combine(g, &a, &b)
}

/// The operands at `positions` are the condition, and the values for where it holds and fails.
fn choose(g: &mut Emitter, c: &Call, positions: [usize; 3]) -> Result<Tensor> {
    let [condition, a, b] = positions.map(|position| c.operand(g, position));
    g.choose(&condition?, &a?, &b?)
}
