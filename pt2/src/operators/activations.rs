//! Activation functions.

use ptero_exir::{Composite, Op, ReduceKind, UnaryOp};

use super::Row;
use super::Rule::One;
use crate::emit::{Comparison, Emitter, Tensor};
use crate::error::{MISFIT, Result};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    ("relu", One(|g, c| g.relu(c.input()?))),
    ("relu6", One(|g, c| g.clamp(c.input()?, 0.0, 6.0))),
    (
        "hardtanh",
        One(|g, c| {
            g.clamp(
                c.input()?,
                c.float("min_val", -1.0)?,
                c.float("max_val", 1.0)?,
            )
        }),
    ),
    ("sigmoid", One(|g, c| g.sigmoid(c.input()?))),
    ("tanh", One(|g, c| g.tanh(c.input()?))),
    (
        "hardswish",
        One(|g, c| g.composite(Composite::HardSwish, c.input()?)),
    ),
    ("hardsigmoid", One(hard_sigmoid)),
    ("gelu", One(gelu)),
    ("silu", One(silu)),
    ("mish", One(mish)),
    ("leaky_relu", One(leaky_relu)),
    ("prelu _prelu_kernel", One(prelu)),
    ("elu", One(elu)),
    ("celu", One(celu)),
    (
        "selu",
        One(|g, c| exponential_unit(g, c.input()?, [1.050_701, 1.758_099_3, 1.0])),
    ),
    ("softplus", One(scaled_softplus)),
    ("log_sigmoid", One(log_sigmoid)),
    ("threshold", One(threshold)),
    ("glu", One(glu)),
    ("erf", One(erf)),
    (
        "softmax _softmax _safe_softmax",
        One(|g, c| g.along(Op::Softmax, c.input()?, c.axis("dim", -1)?, &[])),
    ),
    ("log_softmax _log_softmax", One(log_softmax)),
];

/// `-ln(1 - s) / s` for `s` up to a half, in powers of `s`. It errs by 0.00003 in a softplus.
const LOGARITHM: [f32; 5] = [1.00073, 0.48171, 0.48400, -0.27276, 0.92410];
/// `atanh(erf(x)) / x` in powers of `x²`, up to [`ERF_REACH`]. It errs by 0.00005 in `erf`.
const ERF: [f32; 3] = [1.128_124_3, 0.104_140_97, -0.001_813_58];
const ERF_REACH: f32 = 3.0;

fn polynomial(g: &mut Emitter, x: &Tensor, coefficients: &[f32]) -> Result<Tensor> {
    let mut sum = g.scalar(0.0)?;
    for &coefficient in coefficients.iter().rev() {
        let raised = g.mul(&sum, x)?;
        sum = g.affine(&raised, 1.0, coefficient)?;
    }
    Ok(sum)
}

fn hard_sigmoid(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let line = g.affine(c.input()?, 1.0 / 6.0, 0.5)?;
    g.clamp(&line, 0.0, 1.0)
}

fn gelu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    match c.text("approximate") {
        Some("tanh") => g.composite(Composite::GeluTanh, c.input()?),
        _ => g.composite(Composite::Gelu, c.input()?),
    }
}

fn silu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let gate = g.sigmoid(c.input()?)?;
    g.mul(c.input()?, &gate)
}

fn mish(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let soft = softplus(g, c.input()?)?;
    let gate = g.tanh(&soft)?;
    g.mul(c.input()?, &gate)
}

fn leaky_relu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let slope = g.scalar(c.float("negative_slope", 0.01)?)?;
    leaky(g, c.input()?, &slope)
}

fn prelu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let mut slope = c.tensor("weight")?.clone();
    if c.name == "prelu" {
        slope = super::norms::by_channel(g, &slope, x)?;
    }
    leaky(g, x, &slope)
}

fn leaky(g: &mut Emitter, x: &Tensor, slope: &Tensor) -> Result<Tensor> {
    let positive = g.relu(x)?;
    let negative = g.sub(x, &positive)?;
    g.scale_and_shift(&negative, Some(slope), Some(&positive))
}

fn elu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let scale = c.float("scale", 1.0)?;
    let depth = scale * c.float("alpha", 1.0)?;
    exponential_unit(g, c.input()?, [scale, depth, c.float("input_scale", 1.0)?])
}

fn celu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let alpha = c.float("alpha", 1.0)?;
    exponential_unit(g, c.input()?, [1.0, alpha, alpha.recip()])
}

/// `slope · x` above zero, and `depth · (exp(rate · x) - 1)` below.
fn exponential_unit(g: &mut Emitter, x: &Tensor, [slope, depth, rate]: [f32; 3]) -> Result<Tensor> {
    let positive = g.relu(x)?;
    let negative = g.sub(x, &positive)?;
    let exponent = g.affine(&negative, rate, 0.0)?;
    let decay = g.unary(UnaryOp::Exp, &exponent)?;
    let below = g.affine(&decay, depth, -depth)?;
    let above = g.affine(&positive, slope, 0.0)?;
    g.add(&above, &below)
}

/// `relu(x) - ln(1 - sigmoid(-|x|))`, as the NPU's own softplus and logarithm are imprecise.
fn softplus(g: &mut Emitter, x: &Tensor) -> Result<Tensor> {
    let size = g.unary(UnaryOp::Abs, x)?;
    let negative = g.affine(&size, -1.0, 0.0)?;
    let share = g.sigmoid(&negative)?;
    let factor = polynomial(g, &share, &LOGARITHM)?;
    let positive = g.relu(x)?;
    g.scale_and_shift(&share, Some(&factor), Some(&positive))
}

fn scaled_softplus(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let beta = c.float("beta", 1.0)?;
    crate::error::require(
        c.float("threshold", 20.0)? >= 10.0,
        "its threshold must be at least 10",
    )?;
    let scaled = g.affine(c.input()?, beta, 0.0)?;
    let soft = softplus(g, &scaled)?;
    g.affine(&soft, beta.recip(), 0.0)
}

fn log_sigmoid(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let negated = g.affine(c.input()?, -1.0, 0.0)?;
    let soft = softplus(g, &negated)?;
    g.affine(&soft, -1.0, 0.0)
}

fn threshold(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let [limit, value] = [c.operand(g, 1)?, c.operand(g, 2)?];
    let passes = g.compare(Comparison::Greater, c.input()?, &limit)?;
    g.choose(&passes, c.input()?, &value)
}

fn glu(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let axis = c.axis("dim", -1)?;
    let half = *c.shape().get(axis).ok_or(MISFIT)?;
    let values = g.slice(x, axis, 0..half)?;
    let logits = g.slice(x, axis, half..2 * half)?;
    let gate = g.sigmoid(&logits)?;
    g.mul(&values, &gate)
}

fn erf(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = g.clamp(c.input()?, -ERF_REACH, ERF_REACH)?;
    let square = g.mul(&x, &x)?;
    let factor = polynomial(g, &square, &ERF)?;
    let angle = g.mul(&x, &factor)?;
    g.tanh(&angle)
}

/// The greatest of `x` along `axes`, and the logarithm of the sum of exponentials below that.
pub(super) fn log_sum_exp(g: &mut Emitter, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let peak = g.reduce(ReduceKind::Max, x, axes)?;
    let below = g.sub(x, &peak)?;
    let weights = g.unary(UnaryOp::Exp, &below)?;
    let total = g.reduce(ReduceKind::Sum, &weights, axes)?;
    let logarithm = g.unary(UnaryOp::Log, &total)?;
    g.add(&logarithm, &peak)
}

fn log_softmax(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let total = log_sum_exp(g, c.input()?, &[c.axis("dim", -1)?])?;
    g.sub(c.input()?, &total)
}
