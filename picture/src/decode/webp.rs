//! WebP, lossy or lossless. Its decoder gives the whole picture at once.

use std::io::{Cursor, ErrorKind};

use image_webp::{DecodingError, WebPDecoder};

use super::Sink;
use crate::format::Format;
use crate::{Error, PixelFormat, Size};

fn open(file: &[u8]) -> Result<WebPDecoder<Cursor<&[u8]>>, Error> {
    let decoder = WebPDecoder::new(Cursor::new(file)).map_err(damaged)?;
    if decoder.is_animated() {
        let kind = "an animated WebP";
        return Err(Error::Unsupported { kind });
    }
    // The lossy decoder would make up the missing pixels.
    let stated_len = u32::from_le_bytes(file.as_chunks().0[1]);
    if (file.len() as u64) < u64::from(stated_len) + 8 {
        return Err(Format::WebP.cut_short());
    }
    Ok(decoder)
}

pub(super) fn size(file: &[u8]) -> Result<Size, Error> {
    let (width, height) = open(file)?.dimensions();
    Ok(Size::new(width, height))
}

pub(super) fn rows(file: &[u8], sink: Sink<'_>) -> Result<(), Error> {
    let mut decoder = open(file)?;
    let format = match decoder.has_alpha() {
        true => PixelFormat::Rgba,
        false => PixelFormat::Rgb,
    };
    let too_large = || damaged(DecodingError::ImageTooLarge);
    let mut whole = vec![0; decoder.output_buffer_size().ok_or_else(too_large)?];
    decoder.read_image(&mut whole).map_err(damaged)?;
    sink(format, &whole);
    Ok(())
}

fn damaged(error: DecodingError) -> Error {
    match error {
        DecodingError::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
            Format::WebP.cut_short()
        }
        error => Format::WebP.damaged(error),
    }
}
