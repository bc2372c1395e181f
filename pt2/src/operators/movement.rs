//! Operators that copy elements to fixed places.

use ptero_exir::PadMode;

use super::Rule::{One, Several};
use super::{Row, View, views};
use crate::archive::Kind;
use crate::emit::{Emitter, Masking, Tensor, position};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;
use crate::limits::checked_count;

pub const ROWS: &[Row] = &[
    (
        "cat concat concatenate",
        One(|g, c| g.concat(&c.tensors("tensors")?, result_axis(c)?)),
    ),
    (
        "stack",
        One(|g, c| g.stack(&c.tensors("tensors")?, result_axis(c)?)),
    ),
    (
        "pad",
        One(|g, c| pad(g, c, "pad", c.text("mode").unwrap_or("constant"))),
    ),
    ("constant_pad_nd", One(|g, c| pad(g, c, "pad", "constant"))),
    (
        "reflection_pad1d reflection_pad2d",
        One(|g, c| pad(g, c, "padding", "reflect")),
    ),
    (
        "replication_pad1d replication_pad2d",
        One(|g, c| pad(g, c, "padding", "replicate")),
    ),
    ("repeat tile", One(repeat)),
    ("repeat_interleave", One(repeat_interleave)),
    ("flip", One(flip)),
    ("roll", One(roll)),
    (
        "tril",
        One(|g, c| triangle(g, c, |above, diagonal| above <= diagonal)),
    ),
    (
        "triu",
        One(|g, c| triangle(g, c, |above, diagonal| above >= diagonal)),
    ),
    (
        "slice_scatter",
        One(|g, c| View::write_back(g, &[views::slice(c)?], c.input()?, c.tensor("src")?)),
    ),
    (
        "select_scatter",
        One(|g, c| View::write_back(g, &views::select(c)?, c.input()?, c.tensor("src")?)),
    ),
    ("pixel_shuffle", One(pixel_shuffle)),
    ("pixel_unshuffle", One(pixel_unshuffle)),
    ("channel_shuffle", One(channel_shuffle)),
    ("unfold", One(unfold)),
    ("meshgrid", Several(meshgrid)),
];

fn result_axis(c: &Call) -> Result<usize> {
    position(c.integer("dim", 0)?, c.shape().len())
}

/// `x` with `size` elements along `axis`, each from the place that `source` gives for its own.
pub(super) fn remap(
    g: &mut Emitter,
    x: &Tensor,
    axis: usize,
    size: usize,
    source: impl Fn(usize) -> usize,
) -> Result<Tensor> {
    require(axis < x.rank() && x.count() > 0, MISFIT)?;
    checked_count(&x.shape_with(axis..axis + 1, &[size])).ok_or(MISFIT)?;
    g.take(x, axis, &Vec::from_iter((0..size).map(source)))
}

/// The argument `name` has a pair for each axis, from the last one back. A negative width cuts.
fn pad(g: &mut Emitter, c: &Call, name: &str, mode: &str) -> Result<Tensor> {
    let mut x = c.input()?.clone();
    let mut widths = vec![[0; 2]; x.rank()];
    for (axis, pair) in (0..x.rank()).rev().zip(c.integers(name)?.chunks_exact(2)) {
        let [front, back] = [pair[0], pair[1]].map(|it| (-it).max(0) as usize);
        x = g.slice(&x, axis, front..x.shape[axis].saturating_sub(back))?;
        widths[axis] = [pair[0], pair[1]].map(|it| it.max(0) as usize);
    }
    let value = c.float("value", 0.0)?;
    match mode {
        "reflect" => g.pad(&x, PadMode::Reflect, &widths),
        "replicate" => g.pad(&x, PadMode::Edge, &widths),
        "circular" => widths
            .iter()
            .enumerate()
            .try_fold(x, |x, (axis, [before, after])| {
                let size = x.shape[axis];
                remap(g, &x, axis, before + size + after, |at| {
                    (at + size - before % size) % size
                })
            }),
        _ if value == 0.0 => g.pad(&x, PadMode::Zero, &widths),
        _ if value == f32::NEG_INFINITY && g.masking == Masking::Maximum => {
            g.pad(&x, PadMode::Edge, &widths)
        }
        _ => {
            let ones = g.filled(&x.shape, 1.0)?;
            let is_inside = g
                .pad(&ones, PadMode::Zero, &widths)?
                .with_kind(Kind::Boolean);
            let padded = g.pad(&x, PadMode::Zero, &widths)?;
            let value = g.scalar(value)?;
            g.choose(&is_inside, &padded, &value)
        }
    }
}

fn repeat(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let mut x = g.with_rank(c.input()?, c.shape().len())?;
    for (axis, &total) in c.shape().iter().enumerate() {
        let size = x.shape[axis];
        x = remap(g, &x, axis, total, |at| at % size)?;
    }
    Ok(x)
}

fn repeat_interleave(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let copies = c.count("repeats", 1)?;
    let (x, axis) = match c.has("dim") {
        true => (c.input()?.clone(), c.axis("dim", 0)?),
        false => (g.reshape(c.input()?, &[c.input()?.count()])?, 0),
    };
    remap(g, &x, axis, x.shape[axis] * copies, |at| at / copies)
}

fn flip(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let mut x = c.input()?.clone();
    for number in c.integers("dims")? {
        let axis = x.axis(number)?;
        let size = x.shape[axis];
        x = remap(g, &x, axis, size, |at| size - 1 - at)?;
    }
    Ok(x)
}

fn roll(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let mut x = c.input()?.clone();
    let mut numbers = c.integers("dims")?;
    if numbers.is_empty() {
        x = g.reshape(&x, &[x.count()])?;
        numbers.push(0);
    }
    for (number, shift) in numbers.into_iter().zip(c.integers("shifts")?) {
        let axis = x.axis(number)?;
        let size = x.shape[axis];
        x = remap(g, &x, axis, size, |at| {
            (at as i64 - shift).rem_euclid(size as i64) as usize
        })?;
    }
    g.reshape(&x, c.shape())
}

/// `is_kept` gets how far an element is above the main diagonal, and the argument `diagonal`.
fn triangle(g: &mut Emitter, c: &Call, is_kept: fn(i64, i64) -> bool) -> Result<Tensor> {
    let x = c.input()?;
    let diagonal = c.integer("diagonal", 0)?;
    let &[.., rows, columns] = &x.shape[..] else {
        return Err(MISFIT.into());
    };
    let above = |at: usize| (at % columns) as i64 - (at / columns) as i64;
    let kept = g.constant(&[rows, columns], |at| {
        f32::from(is_kept(above(at), diagonal))
    })?;
    let zero = g.scalar(0.0)?;
    g.choose(&kept.with_kind(Kind::Boolean), x, &zero)
}

/// Splits the axes of `x` as in `parts`, permutes them, and joins them to `shape`.
pub(super) fn rearrange(
    g: &mut Emitter,
    x: &Tensor,
    parts: &[usize],
    permutation: &[usize],
    shape: &[usize],
) -> Result<Tensor> {
    let split = g.reshape(x, parts)?;
    g.reshape(&split.permute(permutation)?, shape)
}

/// The same for images `[n, c, h, w]` that are channels-last, as are `parts`, before and after.
pub(super) fn rearrange_image(
    g: &mut Emitter,
    x: &Tensor,
    parts: &[usize],
    permutation: &[usize],
    [batch, channels, height, width]: [usize; 4],
) -> Result<Tensor> {
    let last = x.permute(&[0, 2, 3, 1])?;
    rearrange(
        g,
        &last,
        parts,
        permutation,
        &[batch, height, width, channels],
    )?
    .permute(&[0, 3, 1, 2])
}

/// `x` with exactly one axis in front of the last three.
fn as_images(g: &mut Emitter, x: &Tensor) -> Result<Tensor> {
    let (batch, image) = x.shape.split_last_chunk::<3>().ok_or(MISFIT)?;
    g.reshape(x, &[batch.iter().product(), image[0], image[1], image[2]])
}

fn pixel_shuffle(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = as_images(g, c.input()?)?;
    let [batch, channels, height, width] = x.sizes()?;
    let factor = c.count("upscale_factor", 1)?;
    let channels = channels / (factor * factor);
    let parts = [batch, height, width, channels, factor, factor];
    let shape = [batch, channels, height * factor, width * factor];
    let shuffled = rearrange_image(g, &x, &parts, &[0, 1, 4, 2, 5, 3], shape)?;
    g.reshape(&shuffled, c.shape())
}

fn pixel_unshuffle(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = as_images(g, c.input()?)?;
    let [batch, channels, height, width] = x.sizes()?;
    let factor = c.count("downscale_factor", 1)?;
    require(factor <= height, MISFIT)?;
    let parts = [
        batch,
        height / factor,
        factor,
        width / factor,
        factor,
        channels,
    ];
    let shape = [
        batch,
        channels * factor * factor,
        height / factor,
        width / factor,
    ];
    let shuffled = rearrange_image(g, &x, &parts, &[0, 1, 3, 5, 2, 4], shape)?;
    g.reshape(&shuffled, c.shape())
}

fn channel_shuffle(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let channels = x.shape[x.axis(1)?];
    let groups = c.count("groups", 1)?;
    let split = g.reshape(x, &x.shape_with(1..2, &[groups, channels / groups]))?;
    g.reshape(&split.swap(1, 2)?, &x.shape)
}

/// Sliding windows, such as the frames of a sound.
fn unfold(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let axis = c.axis("dimension", 0)?;
    let size = c.count("size", 1)?;
    let step = c.count("step", 1)?;
    let windows = *c.shape().get(axis).ok_or(MISFIT)?;
    let frames = remap(g, x, axis, windows * size, |at| {
        at / size * step + at % size
    })?;
    let frames = g.reshape(&frames, &x.shape_with(axis..axis + 1, &[windows, size]))?;
    let mut permutation = Vec::from_iter(0..frames.rank());
    permutation.sort_by_key(|&it| it == axis + 1);
    frames.permute(&permutation)
}

fn meshgrid(g: &mut Emitter, c: &Call) -> Result<Vec<Tensor>> {
    let lines = c.tensors("tensors")?;
    let is_swapped = c.text("indexing") == Some("xy") && lines.len() > 1;
    let mut grids = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        let mut shape = vec![1; lines.len()];
        shape[if is_swapped && index < 2 {
            1 - index
        } else {
            index
        }] = line.count();
        let raised = g.reshape(line, &shape)?;
        grids.push(g.expand(&raised, c.shape())?);
    }
    Ok(grids)
}
