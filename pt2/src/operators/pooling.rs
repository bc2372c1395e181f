//! Max and average pools, with windows of a fixed size or adaptive ones.

use std::ops::Range;

use ptero_exir::{Op, PadMode, PoolKind, ReduceKind};

use super::Row;
use super::Rule::One;
use super::convolution::{image_shape, pair};
use super::movement::remap;
use super::resizing::mix;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    ("max_pool1d", One(|g, c| pool(g, c, PoolKind::Max, 1))),
    (
        "max_pool2d max_pool2d_with_indices",
        One(|g, c| pool(g, c, PoolKind::Max, 2)),
    ),
    ("avg_pool1d", One(|g, c| pool(g, c, PoolKind::Average, 1))),
    ("avg_pool2d", One(|g, c| pool(g, c, PoolKind::Average, 2))),
    (
        "adaptive_max_pool1d",
        One(|g, c| adaptive(g, c, PoolKind::Max, 1)),
    ),
    (
        "adaptive_max_pool2d",
        One(|g, c| adaptive(g, c, PoolKind::Max, 2)),
    ),
    (
        "adaptive_avg_pool1d",
        One(|g, c| adaptive(g, c, PoolKind::Average, 1)),
    ),
    (
        "adaptive_avg_pool2d _adaptive_avg_pool2d",
        One(|g, c| adaptive(g, c, PoolKind::Average, 2)),
    ),
];

/// The operand as images, and the height and width of the result.
fn images(g: &mut Emitter, c: &Call, dimensions: usize) -> Result<(Tensor, [usize; 2])> {
    let x = g.reshape(c.input()?, &image_shape(&c.input()?.shape, dimensions)?)?;
    let [_, _, height, width] = image_shape(c.shape(), dimensions)?;
    require(
        x.count() > 0 && height > 0 && width > 0,
        "an operand is empty",
    )?;
    Ok((x, [height, width]))
}

fn pool(g: &mut Emitter, c: &Call, kind: PoolKind, dimensions: usize) -> Result<Tensor> {
    let (x, positions) = images(g, c, dimensions)?;
    require(
        pair(c, "dilation", dimensions, 1)? == [1, 1],
        "ptero lacks it with a dilation",
    )?;
    let window = pair(c, "kernel_size", dimensions, 1)?;
    let stride = match c.sizes("stride")?[..] {
        [] => window,
        _ => pair(c, "stride", dimensions, 1)?,
    };
    let padding = pair(c, "padding", dimensions, 0)?;
    // With `ceil_mode`, the last window may reach beyond the padding.
    let widths = [0, 1].map(|axis| {
        let reach = (positions[axis] - 1) * stride[axis] + window[axis];
        [
            padding[axis],
            reach.saturating_sub(padding[axis] + x.shape[axis + 2]),
        ]
    });
    let mode = match kind == PoolKind::Max && !g.is_rectified(&x) {
        true => PadMode::Edge,
        false => PadMode::Zero,
    };
    let padded = g.pad(&x, mode, &widths)?;
    let mut y = g.pool(
        Op::Pool {
            kind,
            window,
            stride,
        },
        &padded,
    )?;
    if kind == PoolKind::Average {
        let counts_padding = c.flag("count_include_pad", true)?;
        let counted = |axis: usize, position: usize| {
            let start = position * stride[axis];
            let end = padding[axis] + x.shape[axis + 2];
            match counts_padding {
                true => (start + window[axis])
                    .min(end + padding[axis])
                    .saturating_sub(start),
                false => (start + window[axis])
                    .min(end)
                    .saturating_sub(start.max(padding[axis])),
            }
        };
        let fixed_divisor = c.sizes("divisor_override")?.first().copied();
        let corrections = g.constant(&positions, |at| {
            let count = counted(0, at / positions[1]) * counted(1, at % positions[1]);
            (window[0] * window[1]) as f32 / fixed_divisor.unwrap_or(count) as f32
        })?;
        y = g.mul(&y, &corrections)?;
    }
    g.reshape(&y, c.shape())
}

fn adaptive(g: &mut Emitter, c: &Call, kind: PoolKind, dimensions: usize) -> Result<Tensor> {
    let (mut x, positions) = images(g, c, dimensions)?;
    let sizes = [x.shape[2], x.shape[3]];
    if positions == [1, 1] {
        let kind = if kind == PoolKind::Max {
            ReduceKind::Max
        } else {
            ReduceKind::Mean
        };
        x = g.reduce(kind, &x, &[2, 3])?;
    } else if (0..2).all(|axis| sizes[axis].is_multiple_of(positions[axis])) {
        let window = [0, 1].map(|axis| sizes[axis] / positions[axis]);
        let stride = window;
        x = g.pool(
            Op::Pool {
                kind,
                window,
                stride,
            },
            &x,
        )?;
    } else {
        for (axis, count) in (2..).zip(positions) {
            x = uneven(g, &x, kind, axis, count)?;
        }
    }
    g.reshape(&x, c.shape())
}

/// Pools `axis` into `count` windows, which may overlap and differ in size.
fn uneven(
    g: &mut Emitter,
    x: &Tensor,
    kind: PoolKind,
    axis: usize,
    count: usize,
) -> Result<Tensor> {
    let size = x.shape[axis];
    let window = |at: usize| at * size / count..((at + 1) * size).div_ceil(count);
    if kind == PoolKind::Average {
        let taps = |window: Range<usize>| {
            Vec::from_iter(window.clone().map(|it| (it, 1.0 / window.len() as f32)))
        };
        return mix(g, x, axis, count, |at| taps(window(at)));
    }
    // A short window repeats its last element.
    let longest = (0..count).map(|at| window(at).len()).max().ok_or(MISFIT)?;
    let source =
        |at: usize| (window(at / longest).start + at % longest).min(window(at / longest).end - 1);
    let windows = remap(g, x, axis, count * longest, source)?;
    let windows = g.reshape(&windows, &x.shape_with(axis..axis + 1, &[count, longest]))?;
    let peaks = g.reduce(ReduceKind::Max, &windows, &[axis + 1])?;
    g.select(&peaks, axis + 1, 0)
}
