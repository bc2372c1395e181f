//! Sums, means and extremes over some axes.

use ptero_exir::ReduceKind::{self, Max, Mean, Min, Sum};
use ptero_exir::UnaryOp;

use super::Row;
use super::Rule::{One, Several};
use super::activations::log_sum_exp;
use super::arithmetic::binary;
use crate::archive::Kind;
use crate::emit::{Comparison, Emitter, Tensor};
use crate::error::{Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    ("sum", One(|g, c| reduce(g, c, Sum, c.input()?))),
    ("mean", One(|g, c| reduce(g, c, Mean, c.input()?))),
    ("amax", One(|g, c| reduce(g, c, Max, c.input()?))),
    ("amin", One(|g, c| reduce(g, c, Min, c.input()?))),
    (
        "any",
        One(|g, c| {
            g.cast(c.input()?, Kind::Boolean)
                .and_then(|x| reduce(g, c, Max, &x))
        }),
    ),
    (
        "all",
        One(|g, c| {
            g.cast(c.input()?, Kind::Boolean)
                .and_then(|x| reduce(g, c, Min, &x))
        }),
    ),
    ("max", Several(|g, c| extreme(g, c, Max))),
    ("min", Several(|g, c| extreme(g, c, Min))),
    ("argmax", One(|g, c| place_of(g, c, Max))),
    ("argmin", One(|g, c| place_of(g, c, Min))),
    ("var", One(variance)),
    (
        "std",
        One(|g, c| variance(g, c).and_then(|it| g.unary(UnaryOp::Sqrt, &it))),
    ),
    (
        "var_mean",
        Several(|g, c| Ok(vec![variance(g, c)?, reduce(g, c, Mean, c.input()?)?])),
    ),
    ("linalg_vector_norm linalg_norm norm", One(norm)),
    (
        "logsumexp",
        One(|g, c| {
            log_sum_exp(g, c.input()?, &c.axes("dim")?).and_then(|it| g.reshape(&it, c.shape()))
        }),
    ),
    ("cumsum", One(cumulative_sum)),
];

/// The result's shape says whether the axes are kept.
fn reduce(g: &mut Emitter, c: &Call, kind: ReduceKind, x: &Tensor) -> Result<Tensor> {
    let reduced = g.reduce(kind, x, &c.axes("dim")?)?;
    g.reshape(&reduced, c.shape())
}

fn extreme(g: &mut Emitter, c: &Call, kind: ReduceKind) -> Result<Vec<Tensor>> {
    if c.has("other") {
        let combine = if kind == Max {
            Emitter::maximum
        } else {
            Emitter::minimum
        };
        return Ok(vec![binary(g, c, combine)?]);
    }
    let mut results = vec![reduce(g, c, kind, c.input()?)?];
    if c.results.len() > 1 {
        results.push(place_of(g, c, kind)?);
    }
    Ok(results)
}

/// The first place of the extreme: the least of the places, once all others are made larger.
fn place_of(g: &mut Emitter, c: &Call, kind: ReduceKind) -> Result<Tensor> {
    let (x, axis) = match c.has("dim") {
        true => (c.input()?.clone(), c.axis("dim", 0)?),
        false => (g.reshape(c.input()?, &[c.input()?.count()])?, 0),
    };
    let size = x.shape[axis];
    let extreme = g.reduce(kind, &x, &[axis])?;
    let falls_short = if kind == Max {
        Comparison::Less
    } else {
        Comparison::Greater
    };
    let is_other = g.compare(falls_short, &x, &extreme)?;
    let mut shape = vec![1; x.rank()];
    shape[axis] = size;
    let places = g.constant(&shape, |at| at as f32)?;
    let beyond = g.scalar(size as f32)?;
    let ranks = g.scale_and_shift(&is_other, Some(&beyond), Some(&places))?;
    let first = g.reduce(Min, &ranks, &[axis])?;
    g.reshape(&first, c.shape())
}

fn variance(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let mean = g.reduce(Mean, x, &c.axes("dim")?)?;
    let centred = g.sub(x, &mean)?;
    let squares = g.mul(&centred, &centred)?;
    let biased = reduce(g, c, Mean, &squares)?;
    let count = x.count() as f32 / mean.count() as f32;
    let correction = c.float("correction", c.flag("unbiased", true)?.into())?;
    g.affine(&biased, count / (count - correction), 0.0)
}

fn norm(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let order = c.float("ord", c.float("p", 2.0)?)?;
    let is_of_matrix = c.name == "linalg_norm" && c.has("ord") && c.axes("dim")?.len() > 1;
    require(
        order > 0.0 && !is_of_matrix,
        "ptero has only the norms of vectors, of a positive order",
    )?;
    let sizes = match order {
        2.0 => x.clone(),
        _ => g.unary(UnaryOp::Abs, x)?,
    };
    if order == f32::INFINITY {
        return reduce(g, c, Max, &sizes);
    }
    let powers = g.power(&sizes, order)?;
    let total = reduce(g, c, Sum, &powers)?;
    g.power(&total, order.recip())
}

/// Each step adds the sums so far to those twice as far on, which keeps whole numbers exact.
fn cumulative_sum(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let mut sums = c.input()?.clone();
    let axis = c.axis("dim", 0)?;
    let size = sums.shape[axis];
    let mut reach = 1;
    while reach < size {
        let earlier = g.slice(&sums, axis, 0..size - reach)?;
        let shifted = g.pad_axis(&earlier, axis, [reach, 0])?;
        sums = g.add(&sums, &shifted)?;
        reach *= 2;
    }
    Ok(sums)
}
