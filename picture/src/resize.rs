//! Resizes rows as they arrive, with Pillow's results.
//!
//! Pillow resizes one axis, rounds to 8 bits, and resizes the other. So each axis is a pass of its
//! own here. The passes run on floats: the library's 8-bit kernels have coarser weights than
//! Pillow's, and their errors add up over the passes.

use bytemuck::{cast_slice, cast_slice_mut};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::F32x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions};
use serde::{Deserialize, Serialize};

use crate::{Bitmap, PixelFormat, Size};

/// The pixels that one call of the library takes or gives. Each call computes its weights anew.
const STRIP_PIXELS: usize = 1 << 20;
/// How many pixels to each side the widest filter reads, when it does not shrink.
const MAX_SUPPORT: f64 = 3.0;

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

    fn options(self) -> ResizeOptions {
        let filter = match self {
            Self::Lanczos => FilterType::Lanczos3,
            Self::Bilinear => FilterType::Bilinear,
            Self::Bicubic => FilterType::CatmullRom,
        };
        ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter))
    }
}

/// The order matters, as the first pass clips what overshoots at an edge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FirstPass {
    Horizontal,
    Vertical,
}

impl FirstPass {
    pub fn as_in_pillow(from: Size, to: Size) -> Self {
        let is_very_tall = u64::from(from.height) > 100 * u64::from(from.width);
        match is_very_tall && to.height < from.height {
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
    filter: Filter,
    /// The width between the two passes.
    window_width: u32,
    strip_rows: usize,
    /// The rows that wait to fill a strip, in RGB.
    strip: Vec<u8>,
    /// The rows that the vertical pass still needs, and the number of the first.
    window: Vec<f32>,
    window_start: usize,
    rgb: Vec<u8>,
}

impl Resizer {
    pub fn new(from: Size, to: Size, filter: Filter, first_pass: FirstPass) -> Self {
        Self {
            from,
            to,
            filter,
            window_width: match first_pass {
                FirstPass::Horizontal => to.width,
                FirstPass::Vertical => from.width,
            },
            strip_rows: STRIP_PIXELS.div_ceil(from.width.max(to.width) as usize),
            strip: Vec::new(),
            window: Vec::new(),
            window_start: 0,
            rgb: Vec::with_capacity(to.row_len() * to.height as usize),
        }
    }

    /// Takes the next whole rows.
    pub fn push(&mut self, format: PixelFormat, rows: &[u8]) {
        for row in rows.chunks_exact(self.from.width as usize * format.channels()) {
            format.append_as_rgb(row, &mut self.strip);
            if self.strip.len() == self.strip_rows * self.from.row_len() {
                self.resize_strip();
            }
        }
    }

    /// The result, unless rows are missing.
    pub fn finish(mut self) -> Option<Bitmap> {
        self.resize_strip();
        let is_whole = self.rows_done() == self.to.height as usize;
        is_whole.then_some(Bitmap {
            size: self.to,
            rgb: self.rgb,
        })
    }

    fn rows_done(&self) -> usize {
        self.rgb.len() / self.to.row_len()
    }

    fn window_row_len(&self) -> usize {
        self.window_width as usize * 3
    }

    /// The rows of the picture for each row of the result.
    fn scale(&self) -> f64 {
        f64::from(self.from.height) / f64::from(self.to.height)
    }

    fn resize_strip(&mut self) {
        let strip = self.strip.iter().map(|&value| f32::from(value)).collect();
        self.strip.clear();
        let strip = self.horizontal_pass(strip, self.from.width, self.window_width);
        self.window.extend(strip);

        let margin = MAX_SUPPORT * self.scale().max(1.0) + 1.0;
        let received = self.window_start + self.window.len() / self.window_row_len();
        let ready = match received >= self.from.height as usize {
            true => self.to.height as usize,
            false => ((received as f64 - margin) / self.scale()) as usize,
        };
        while self.rows_done() < ready {
            let rows = self.vertical_pass(self.strip_rows.min(ready - self.rows_done()));
            let rows = self.horizontal_pass(rows, self.window_width, self.to.width);
            self.rgb.extend(rows.iter().map(|&value| value as u8));
        }

        let first_needed = (self.rows_done() as f64 * self.scale() - margin) as usize;
        let unneeded = first_needed.saturating_sub(self.window_start);
        self.window.drain(..unneeded * self.window_row_len());
        self.window_start += unneeded;
    }

    fn horizontal_pass(&self, rows: Vec<f32>, from_width: u32, to_width: u32) -> Vec<f32> {
        if from_width == to_width || rows.is_empty() {
            return rows;
        }
        let height = (rows.len() / 3) as u32 / from_width;
        let size = Size::new(to_width, height);
        convolve(&rows, from_width, size, &self.filter.options())
    }

    /// The next `count` rows of the result.
    fn vertical_pass(&self, count: usize) -> Vec<f32> {
        let window_rows = self.window.len() / self.window_row_len();
        let top = self.rows_done() as f64 * self.scale() - self.window_start as f64;
        // Rounding must not take the last rows past the window's end.
        let bottom = (top + count as f64 * self.scale()).min((window_rows as f64).next_down());
        let height = match self.from.height == self.to.height {
            true => count as f64,
            false => bottom - top,
        };
        let width = self.window_width;
        let options = self.filter.options().crop(0.0, top, width.into(), height);
        let size = Size::new(width, count as u32);
        convolve(&self.window, width, size, &options)
    }
}

/// Resizes rows of `width` pixels, and rounds the result to the levels of 8 bits.
fn convolve(rows: &[f32], width: u32, size: Size, options: &ResizeOptions) -> Vec<f32> {
    let pixels: &[F32x3] = cast_slice(rows);
    let height = pixels.len() as u32 / width;
    let source = TypedImageRef::new(width, height, pixels).expect("the rows are whole");
    let mut values = vec![0.0; size.row_len() * size.height as usize];
    let target = cast_slice_mut(&mut values);
    let target = TypedImage::from_pixels_slice(size.width, size.height, target);
    let mut target = target.expect("it was allocated for this size");
    let resized = fast_image_resize::Resizer::new().resize_typed(&source, &mut target, options);
    resized.expect("the crop lies within the rows");
    for value in &mut values {
        *value = f32::from((*value + 0.5) as u8);
    }
    values
}
