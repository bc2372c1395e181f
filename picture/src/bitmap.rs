//! Pixels in memory.

use std::fmt;

/// The width and the height of a picture, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    /// The pixels in a row.
    pub width: u32,
    /// The rows.
    pub height: u32,
}

impl Size {
    /// A size of `width` by `height` pixels.
    pub fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    /// The number of pixels.
    pub fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    pub(crate) fn transposed(self) -> Self {
        Self::new(self.height, self.width)
    }

    /// The values in a row of RGB pixels.
    pub(crate) fn row_len(self) -> usize {
        self.width as usize * 3
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}", self.width, self.height)
    }
}

/// The bytes of one pixel. Alpha is not premultiplied, and what is transparent becomes white.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PixelFormat {
    /// Brightness.
    Grey,
    /// Brightness and alpha.
    GreyAlpha,
    /// Red, green and blue.
    Rgb,
    /// Red, green, blue and alpha.
    Rgba,
}

impl PixelFormat {
    /// The number of bytes in a pixel.
    pub fn channels(self) -> usize {
        match self {
            Self::Grey => 1,
            Self::GreyAlpha => 2,
            Self::Rgb => 3,
            Self::Rgba => 4,
        }
    }

    /// Appends `pixels` of this format to `rgb`.
    pub(crate) fn append_as_rgb(self, pixels: &[u8], rgb: &mut Vec<u8>) {
        rgb.reserve(pixels.len() / self.channels() * 3);
        match self {
            Self::Grey => rgb.extend(pixels.iter().flat_map(|&grey| [grey; 3])),
            Self::GreyAlpha => {
                for &[grey, alpha] in pixels.as_chunks().0 {
                    rgb.extend([on_white(grey, alpha); 3]);
                }
            }
            Self::Rgb => rgb.extend_from_slice(pixels),
            Self::Rgba => {
                for &[red, green, blue, alpha] in pixels.as_chunks().0 {
                    rgb.extend([red, green, blue].map(|value| on_white(value, alpha)));
                }
            }
        }
    }
}

fn on_white(value: u8, alpha: u8) -> u8 {
    let darkness = u32::from(255 - value) * u32::from(alpha);
    255 - ((darkness + 127) / 255) as u8
}

/// Pixels in 8-bit RGB, row by row.
#[derive(Clone, PartialEq, Eq)]
pub struct Bitmap {
    pub(crate) size: Size,
    pub(crate) rgb: Vec<u8>,
}

impl Bitmap {
    /// Its width and height.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Three bytes for each pixel.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// The rows of the square of `side` pixels at this place in a grid of such squares.
    pub(crate) fn square(&self, row: u32, column: u32, side: u32) -> impl Iterator<Item = &[u8]> {
        let side = side as usize;
        let left = column as usize * side * 3;
        let lines = self.rgb.chunks_exact(self.size.row_len());
        let lines = lines.skip(row as usize * side).take(side);
        lines.map(move |line| &line[left..left + side * 3])
    }
}

impl fmt::Debug for Bitmap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bitmap({})", self.size)
    }
}
