//! `interpolate`, one axis at a time.

use super::Row;
use super::Rule::One;
use super::movement::remap;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "upsample_nearest1d upsample_nearest2d",
        One(|g, c| resize(g, c, Mode::Nearest { offset: 0.0 })),
    ),
    (
        "_upsample_nearest_exact1d _upsample_nearest_exact2d",
        One(|g, c| resize(g, c, Mode::Nearest { offset: 0.5 })),
    ),
    (
        "upsample_linear1d upsample_bilinear2d",
        One(|g, c| resize(g, c, Mode::Sampled(LINEAR))),
    ),
    (
        "upsample_bicubic2d",
        One(|g, c| resize(g, c, Mode::Sampled(CUBIC))),
    ),
    (
        "_upsample_bilinear2d_aa",
        One(|g, c| resize(g, c, Mode::Antialiased(LINEAR))),
    ),
    (
        "_upsample_bicubic2d_aa",
        One(|g, c| resize(g, c, Mode::Antialiased(SOFT_CUBIC))),
    ),
];

/// With more taps, a matrix product is cheaper than a gather for each.
const MAX_TAPS: usize = 4;
const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Mode {
    Nearest {
        offset: f32,
    },
    /// Pixels beyond the edge repeat it.
    Sampled(Filter),
    /// The filter widens as the image shrinks, and ends at the edge.
    Antialiased(Filter),
}

#[derive(Clone, Copy)]
struct Filter {
    reach: f32,
    /// The weight of a pixel at this distance.
    weight: fn(f32) -> f32,
}

const LINEAR: Filter = Filter {
    reach: 1.0,
    weight: |distance| (1.0 - distance).max(0.0),
};
const CUBIC: Filter = Filter {
    reach: 2.0,
    weight: |distance| keys_cubic(distance, -0.75),
};
const SOFT_CUBIC: Filter = Filter {
    reach: 2.0,
    weight: |distance| keys_cubic(distance, -0.5),
};

fn keys_cubic(x: f32, a: f32) -> f32 {
    match x {
        ..1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        ..2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

/// Pixels with their weights.
type Taps = Vec<(usize, f32)>;

impl Filter {
    fn sample(self, place: f32, size: usize) -> Taps {
        let first = place.floor() - self.reach + 1.0;
        let pixels = (0..2 * self.reach as usize).map(|tap| first + tap as f32);
        let tap = |pixel: f32| {
            (
                (pixel as usize).min(size - 1),
                (self.weight)((pixel - place).abs()),
            )
        };
        pixels.map(tap).collect()
    }

    fn average(self, centre: f32, scale: f32, size: usize) -> Taps {
        let width = scale.max(1.0);
        let start = (centre - self.reach * width + 0.5) as usize;
        let end = (centre + self.reach * width + 0.5) as usize;
        let weight = |pixel: usize| (self.weight)((pixel as f32 + 0.5 - centre).abs() / width);
        let pixels = start..end.min(size);
        let total: f32 = pixels.clone().map(weight).sum();
        pixels.map(|pixel| (pixel, weight(pixel) / total)).collect()
    }
}

fn resize(g: &mut Emitter, c: &Call, mode: Mode) -> Result<Tensor> {
    let mut x = c.input()?.clone();
    require(x.rank() == c.shape().len() && x.count() > 0, MISFIT)?;
    let aligns_corners = c.flag("align_corners", false)?;
    let mut factors = c.numbers("scale_factors")?;
    for name in ["scales", "scales_h", "scales_w"] {
        factors.extend(c.numbers(name)?);
    }
    for axis in (2..x.rank()).rev() {
        let size = x.shape[axis];
        let count = c.shape()[axis];
        let scale = match factors.get(axis - 2) {
            _ if aligns_corners => (size - 1) as f32 / (count.max(2) - 1) as f32,
            Some(factor) => factor.recip() as f32,
            None => size as f32 / count as f32,
        };
        require(scale <= 2.0 * size as f32, MISFIT)?;
        let centre = |at: usize| scale * (at as f32 + 0.5);
        let place = |at: usize| {
            if aligns_corners {
                scale * at as f32
            } else {
                centre(at) - 0.5
            }
        };
        x = match mode {
            Mode::Nearest { offset } => remap(g, &x, axis, count, |at| {
                (((at as f32 + offset) * scale) as usize).min(size - 1)
            })?,
            Mode::Sampled(filter) => mix(g, &x, axis, count, |at| filter.sample(place(at), size))?,
            Mode::Antialiased(filter) => mix(g, &x, axis, count, |at| {
                filter.average(centre(at), scale, size)
            })?,
        };
    }
    Ok(x)
}

/// `x` with `count` elements along `axis`, each the weighted sum that `taps` gives for its place.
pub(super) fn mix(
    g: &mut Emitter,
    x: &Tensor,
    axis: usize,
    count: usize,
    taps: impl Fn(usize) -> Taps,
) -> Result<Tensor> {
    let size = x.shape[axis];
    require(size.max(count) <= MAX_SIZE, "an axis is longer than 2^20")?;
    let mut rows = Vec::from_iter((0..count).map(taps));
    rows.iter_mut()
        .for_each(|row| row.retain(|&(_, weight)| weight != 0.0));
    let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
    if longest > MAX_TAPS {
        let weight = |at: usize| {
            let of_pixel = rows[at / size]
                .iter()
                .filter(|(pixel, _)| *pixel == at % size);
            of_pixel.map(|(_, weight)| weight).sum()
        };
        let matrix = g.constant(&[count, size], weight)?;
        return g
            .linear(&x.swap(axis as i64, -1)?, &matrix, None)?
            .swap(axis as i64, -1);
    }
    let mut shape = vec![1; x.rank()];
    shape[axis] = count;
    let mut sum = g.scalar(0.0)?;
    for tap in 0..longest {
        let pixel = |at: usize| rows[at].get(tap).or(rows[at].last()).map_or(0, |it| it.0);
        let pixels = remap(g, x, axis, count, pixel)?;
        let weights = g.constant(&shape, |at| rows[at].get(tap).map_or(0.0, |it| it.1))?;
        sum = g.scale_and_shift(&pixels, Some(&weights), Some(&sum))?;
    }
    Ok(sum)
}
