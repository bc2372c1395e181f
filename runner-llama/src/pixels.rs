//! Pictures as the bindings get them.

use crate::{Error, Picture, PixelFormat};

/// Makes a picture from upright pixels of 8 bits for each channel, row by row with no gaps. The
/// `channels` are 1 for grey, 2 for grey and alpha, 3 for RGB or 4 for RGBA.
pub fn picture_from_pixels(
    width: u32,
    height: u32,
    channels: u32,
    pixels: &[u8],
) -> Result<Picture, Error> {
    let format = match channels {
        1 => PixelFormat::Grey,
        2 => PixelFormat::GreyAlpha,
        3 => PixelFormat::Rgb,
        4 => PixelFormat::Rgba,
        _ => {
            return Err(Error::Setting(format!(
                "a pixel has from 1 to 4 channels, not {channels}; \
                 give rows of pixels, with each pixel's channels side by side"
            )));
        }
    };
    Ok(Picture::from_pixels(width, height, format, pixels)?)
}
