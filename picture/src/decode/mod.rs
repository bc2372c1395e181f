//! The decoders, behind one interface that hands out rows.

mod jpeg;
mod png;
mod ppm;
mod webp;

use crate::format::Format;
use crate::{Error, PixelFormat, Size};
pub(crate) use ppm::header as ppm_header;

/// Takes whole rows, from the top.
type Sink<'a> = &'a mut dyn FnMut(PixelFormat, &[u8]);

/// The size that the header states. Nothing is allocated for pixels.
pub(crate) fn size(format: Format, file: &[u8]) -> Result<Size, Error> {
    match format {
        Format::Jpeg => jpeg::size(file),
        Format::Png => png::size(file),
        Format::WebP => webp::size(file),
        Format::Ppm => ppm::size(file),
    }
}

/// Decodes a file whose size is within the limits.
pub(crate) fn rows(format: Format, file: &[u8], sink: Sink<'_>) -> Result<(), Error> {
    match format {
        Format::Jpeg => jpeg::rows(file, sink),
        Format::Png => png::rows(file, sink),
        Format::WebP => webp::rows(file, sink),
        Format::Ppm => ppm::rows(file, sink),
    }
}
