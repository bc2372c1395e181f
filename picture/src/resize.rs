//! Resizes rows as they arrive, to the very values that Pillow gives.
//!
//! A picture is resized up to three times, each axis by itself, and rounded to 8 bits each time.
//! With any other weights than Pillow's, the roundings differ and add up to more than one level.
//! That rules out `fast_image_resize`, even on floats.

use std::collections::VecDeque;
use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::{Bitmap, PixelFormat, Size};

/// The bits of a weight after the binary point. A sum of weighted levels then fits 32 bits.
const WEIGHT_BITS: u32 = 22;
const HALF_A_LEVEL: i32 = 1 << (WEIGHT_BITS - 1);

/// One of Pillow's resampling filters. All of them antialias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Filter {
    /// Lanczos with three lobes.
    Lanczos,
    /// A triangle.
    Bilinear,
    /// The Catmull-Rom spline.
    Bicubic,
}

impl Filter {
    /// The filter for the number `resample` in a `preprocessor_config.json`.
    pub fn from_pillow(resample: u64) -> Option<Self> {
        match resample {
            1 => Some(Self::Lanczos),
            2 => Some(Self::Bilinear),
            3 => Some(Self::Bicubic),
            _ => None,
        }
    }

    /// The distance from which the filter is zero.
    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| (PI * x).sin() / (PI * x);
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            _ if x == 0.0 => 1.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => 1.0 + x * x * (1.5 * x - 2.5),
            Self::Bicubic => 2.0 - x * (4.0 - x * (2.5 - 0.5 * x)),
        }
    }
}

/// The pixels along one axis that make one pixel of the result.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Taps {
    /// The taps of each pixel, when an axis goes from `from` pixels to `to`.
    fn along(from: u32, to: u32, filter: Filter) -> Vec<Self> {
        let scale = f64::from(from) / f64::from(to);
        // A filter that shrinks is widened, so that it covers every pixel.
        let spread = scale.max(1.0);
        let reach = if from == to {
            0.5
        } else {
            filter.radius() * spread
        };
        let taps = |pixel: u32| {
            let centre = (f64::from(pixel) + 0.5) * scale;
            let first = (centre - reach).round() as u32;
            let end = from.min((centre + reach).round() as u32);
            let weight = |at: u32| filter.at((f64::from(at) + 0.5 - centre) / spread);
            let exact: Vec<_> = (first..end).map(weight).collect();
            let total: f64 = exact.iter().sum();
            let fixed = |it: &f64| (it / total * f64::from(1 << WEIGHT_BITS)).round() as i32;
            Self {
                first: first as usize,
                weights: exact.iter().map(fixed).collect(),
            }
        };
        (0..to).map(taps).collect()
    }

    fn end(&self) -> usize {
        self.first + self.weights.len()
    }
}

fn level(sum: i32) -> u8 {
    (sum >> WEIGHT_BITS).clamp(0, 255) as u8
}

fn horizontal_pass(row: Vec<u8>, columns: &[Taps]) -> Vec<u8> {
    let pixels = row.as_chunks::<3>().0;
    if pixels.len() == columns.len() {
        return row;
    }
    let mut resized = Vec::with_capacity(columns.len() * 3);
    for taps in columns {
        let mut sums = [HALF_A_LEVEL; 3];
        for (&[red, green, blue], weight) in pixels[taps.first..].iter().zip(&taps.weights) {
            sums[0] += weight * i32::from(red);
            sums[1] += weight * i32::from(green);
            sums[2] += weight * i32::from(blue);
        }
        resized.extend_from_slice(&[level(sums[0]), level(sums[1]), level(sums[2])]);
    }
    resized
}

/// `rows` begins with the first of the taps.
fn vertical_pass(rows: &VecDeque<Vec<u8>>, taps: &Taps) -> Vec<u8> {
    let mut sums = vec![HALF_A_LEVEL; rows[0].len()];
    for (row, weight) in rows.iter().zip(&taps.weights) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += weight * i32::from(value);
        }
    }
    sums.into_iter().map(level).collect()
}

/// The order matters, as the first pass clips what overshoots at an edge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FirstPass {
    Horizontal,
    Vertical,
}

impl FirstPass {
    /// Pillow 13 goes by which side loses more pixels.
    pub fn as_in_pillow(from: Size, to: Size) -> Self {
        let lost_rows = i64::from(from.height) - i64::from(to.height);
        let lost_columns = i64::from(from.width) - i64::from(to.width);
        match lost_rows > 2 * lost_columns.max(0) {
            true => Self::Vertical,
            false => Self::Horizontal,
        }
    }

    pub fn transposed(self) -> Self {
        match self {
            Self::Horizontal => Self::Vertical,
            Self::Vertical => Self::Horizontal,
        }
    }
}

impl Bitmap {
    pub(crate) fn resized(self, size: Size, filter: Filter) -> Self {
        if size == self.size {
            return self;
        }
        let first_pass = FirstPass::as_in_pillow(self.size, size);
        let mut resizer = Resizer::new(self.size, size, filter, first_pass);
        resizer.push(PixelFormat::Rgb, &self.rgb);
        resizer.finish().expect("a bitmap has all of its rows")
    }
}

pub(crate) struct Resizer {
    from: Size,
    to: Size,
    first_pass: FirstPass,
    columns: Vec<Taps>,
    /// The taps of the rows that are still to be made.
    rows: VecDeque<Taps>,
    /// The latest rows of the picture, and how many it has given in all.
    window: VecDeque<Vec<u8>>,
    received: usize,
    rgb: Vec<u8>,
}

impl Resizer {
    pub fn new(from: Size, to: Size, filter: Filter, first_pass: FirstPass) -> Self {
        Self {
            from,
            to,
            first_pass,
            columns: Taps::along(from.width, to.width, filter),
            rows: Taps::along(from.height, to.height, filter).into(),
            window: VecDeque::new(),
            received: 0,
            rgb: Vec::with_capacity(to.row_len() * to.height as usize),
        }
    }

    /// Takes the next whole rows.
    pub fn push(&mut self, format: PixelFormat, rows: &[u8]) {
        for given in rows.chunks_exact(self.from.width as usize * format.channels()) {
            let mut row = Vec::new();
            format.append_as_rgb(given, &mut row);
            self.window.push_back(match self.first_pass {
                FirstPass::Horizontal => horizontal_pass(row, &self.columns),
                FirstPass::Vertical => row,
            });
            self.received += 1;
            while let Some(taps) = self.rows.pop_front_if(|it| it.end() <= self.received) {
                let needed = self.received - taps.first;
                self.window.drain(..self.window.len() - needed);
                let row = vertical_pass(&self.window, &taps);
                self.rgb.extend(horizontal_pass(row, &self.columns));
            }
        }
    }

    /// The result, unless rows are missing.
    pub fn finish(self) -> Option<Bitmap> {
        self.rows.is_empty().then_some(Bitmap {
            size: self.to,
            rgb: self.rgb,
        })
    }
}
