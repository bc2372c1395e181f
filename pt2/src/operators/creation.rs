//! Operators that make a tensor from numbers alone.

use super::Row;
use super::Rule::One;
use crate::emit::{Emitter, Tensor};
use crate::error::Result;
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "zeros zeros_like new_zeros zero empty empty_like new_empty",
        One(|g, c| g.filled(c.shape(), 0.0)),
    ),
    (
        "ones ones_like new_ones",
        One(|g, c| g.filled(c.shape(), 1.0)),
    ),
    ("full new_full full_like", One(full)),
    ("scalar_tensor", One(|g, c| fill_with(g, c, 0))),
    ("fill copy", One(|g, c| fill_with(g, c, 1))),
    ("arange", One(arange)),
    ("linspace", One(linspace)),
    ("eye", One(eye)),
];

fn full(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let value = g.filled(c.shape(), c.float("fill_value", 0.0)?)?;
    g.cast(&value, c.results[0].kind)
}

fn fill_with(g: &mut Emitter, c: &Call, position: usize) -> Result<Tensor> {
    let value = c.operand(g, position)?;
    let value = g.cast(&value, c.results[0].kind)?;
    g.expand(&value, c.shape())
}

fn arange(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let start = c.number("start", 0.0)?;
    let step = c.number("step", 1.0)?;
    g.constant(c.shape(), |at| (start + at as f64 * step) as f32)
}

fn linspace(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let start = c.number("start", 0.0)?;
    let step = (c.number("end", 0.0)? - start) / (c.count("steps", 1)? - 1).max(1) as f64;
    let values = g.constant(c.shape(), |at| (start + at as f64 * step) as f32)?;
    g.cast(&values, c.results[0].kind)
}

fn eye(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let columns = c.shape().last().copied().unwrap_or(1);
    g.constant(c.shape(), |at| f32::from(at / columns == at % columns))
}
