//! Batch, layer, group and RMS norms.

use ptero_exir::{Op, ReduceKind, UnaryOp};

use super::Row;
use super::Rule::One;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit",
        One(batch_norm),
    ),
    ("instance_norm", One(instance_norm)),
    (
        "group_norm",
        One(|g, c| group_norm(g, c, c.count("num_groups", 1)?)),
    ),
    (
        "native_group_norm",
        One(|g, c| group_norm(g, c, c.count("group", 1)?)),
    ),
    ("layer_norm native_layer_norm", One(layer_norm)),
    ("rms_norm", One(rms_norm)),
    ("_weight_norm _weight_norm_interface", One(weight_norm)),
];

const EPSILON: f32 = 1e-5;
/// A longer row would need as long a weight, and all of it in the NPU's own memory.
const MAX_ROW: usize = 1 << 15;

/// `values`, which has one for each channel of `x`, in a shape that broadcasts with `x`.
pub(super) fn by_channel(g: &mut Emitter, values: &Tensor, x: &Tensor) -> Result<Tensor> {
    let mut shape = vec![1; x.rank().max(2) - 1];
    shape[0] = values.count();
    g.reshape(values, &shape)
}

/// Applies the arguments `weight` and `bias` to the channels of `x`.
fn affine_by_channel(g: &mut Emitter, c: &Call, x: &Tensor) -> Result<Tensor> {
    let mut shaped = |name| {
        c.optional_tensor(name)
            .map(|it| by_channel(g, it, x))
            .transpose()
    };
    let [weight, bias] = [shaped("weight")?, shaped("bias")?];
    g.scale_and_shift(x, weight.as_ref(), bias.as_ref())
}

fn batch_norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let epsilon = c.float("eps", EPSILON)?;
    if !c.has("running_mean") {
        let by_channel = x.swap(0, 1)?;
        let normed = standardize(g, &by_channel, 1, epsilon)?.swap(0, 1)?;
        return affine_by_channel(g, c, &normed);
    }
    require(
        !c.flag("training", false)?,
        "the model is in training mode; call `model.eval()` before exporting it",
    )?;
    let variance = g.affine(c.tensor("running_var")?, 1.0, epsilon)?;
    let inverse = g.unary(UnaryOp::Rsqrt, &variance)?;
    let scale = g.scale_and_shift(&inverse, c.optional_tensor("weight"), None)?;
    let negated_mean = g.affine(c.tensor("running_mean")?, -1.0, 0.0)?;
    let shift = g.scale_and_shift(&negated_mean, Some(&scale), c.optional_tensor("bias"))?;
    let [scale, shift] = [by_channel(g, &scale, x)?, by_channel(g, &shift, x)?];
    g.scale_and_shift(x, Some(&scale), Some(&shift))
}

fn instance_norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    match c.flag("use_input_stats", true)? {
        true => group_norm(g, c, x.shape[x.axis(1)?]),
        false => batch_norm(g, c),
    }
}

fn group_norm(g: &mut Emitter, c: &Call, groups: usize) -> Result<Tensor> {
    let x = c.input()?;
    let size = x.shape[x.axis(1)?].checked_div(groups).ok_or(MISFIT)?;
    let grouped = g.reshape(x, &x.shape_with(1..2, &[groups, size]))?;
    let normed = standardize(g, &grouped, 2, c.float("eps", EPSILON)?)?;
    let normed = g.reshape(&normed, &x.shape)?;
    affine_by_channel(g, c, &normed)
}

/// Gives the axes from `first` on a mean of 0 and a variance of 1.
fn standardize(g: &mut Emitter, x: &Tensor, first: usize, epsilon: f32) -> Result<Tensor> {
    let width: usize = x.shape[first..].iter().product();
    if width > MAX_ROW {
        let axes = Vec::from_iter(first..x.rank());
        let mean = g.reduce(ReduceKind::Mean, x, &axes)?;
        let centred = g.sub(x, &mean)?;
        let squares = g.mul(&centred, &centred)?;
        let variance = g.reduce(ReduceKind::Mean, &squares, &axes)?;
        let variance = g.affine(&variance, 1.0, epsilon)?;
        let inverse = g.unary(UnaryOp::Rsqrt, &variance)?;
        return g.mul(&centred, &inverse);
    }
    let parameters = [
        g.constant(&[width], |_| 1.0)?,
        g.constant(&[width], |_| 0.0)?,
    ];
    over_rows(g, Op::LayerNorm { epsilon }, x, first, &parameters)
}

/// Applies `op` to rows that join the axes from `first` on.
fn over_rows(
    g: &mut Emitter,
    op: Op,
    x: &Tensor,
    first: usize,
    parameters: &[Tensor],
) -> Result<Tensor> {
    let width = x.shape[first..].iter().product();
    let rows = g.reshape(x, &x.shape_with(first..x.rank(), &[width]))?;
    let normed = g.along(op, &rows, first, parameters)?;
    g.reshape(&normed, &x.shape)
}

/// The first of the axes that the argument `normalized_shape` covers.
fn first_normalized(c: &Call) -> Result<usize> {
    let count = c.sizes("normalized_shape")?.len();
    Ok(c.input()?.rank().checked_sub(count).ok_or(MISFIT)?)
}

/// The argument `name` as one row, or a row of `default`.
fn parameter(g: &mut Emitter, c: &Call, name: &str, default: f32) -> Result<Tensor> {
    let width = c.input()?.shape[first_normalized(c)?..].iter().product();
    match c.optional_tensor(name) {
        Some(given) => g.reshape(given, &[width]),
        None => g.constant(&[width], |_| default),
    }
}

fn layer_norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let first = first_normalized(c)?;
    let epsilon = c.float("eps", EPSILON)?;
    let parameters = [
        parameter(g, c, "weight", 1.0)?,
        parameter(g, c, "bias", 0.0)?,
    ];
    if parameters
        .iter()
        .all(|it| g.is_constant(it) && it.count() <= MAX_ROW)
    {
        return over_rows(g, Op::LayerNorm { epsilon }, x, first, &parameters);
    }
    let normed = standardize(g, x, first, epsilon)?;
    g.scale_and_shift(
        &normed,
        c.optional_tensor("weight"),
        c.optional_tensor("bias"),
    )
}

fn rms_norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let epsilon = c.float("eps", f32::EPSILON)?;
    let weight = parameter(g, c, "weight", 1.0)?;
    over_rows(
        g,
        Op::RmsNorm { epsilon },
        c.input()?,
        first_normalized(c)?,
        &[weight],
    )
}

/// A weight that is stored as a direction and a length.
fn weight_norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let direction = c.input()?;
    let kept = c.integer("dim", 0)?;
    let axes = Vec::from_iter((0..direction.rank()).filter(|&axis| axis as i64 != kept));
    let squares = g.mul(direction, direction)?;
    let total = g.reduce(ReduceKind::Sum, &squares, &axes)?;
    let inverse = g.unary(UnaryOp::Rsqrt, &total)?;
    let factor = g.mul(&inverse, c.tensor("g")?)?;
    g.mul(direction, &factor)
}
