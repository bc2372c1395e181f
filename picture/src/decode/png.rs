//! PNG of every colour type and depth. Of 16 bits, the upper 8 count.

use std::io::{Cursor, ErrorKind};

use png::{ColorType, Decoder, DecodingError, Reader, Transformations};

use super::Sink;
use crate::format::Format;
use crate::{Error, PixelFormat, Size};

fn decoder(file: &[u8]) -> Decoder<Cursor<&[u8]>> {
    let mut decoder = Decoder::new(Cursor::new(file));
    decoder.set_transformations(Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder
}

pub(super) fn size(file: &[u8]) -> Result<Size, Error> {
    let mut decoder = decoder(file);
    let header = decoder.read_header_info().map_err(damaged)?;
    Ok(Size::new(header.width, header.height))
}

pub(super) fn rows(file: &[u8], sink: Sink<'_>) -> Result<(), Error> {
    let mut reader = decoder(file).read_info().map_err(damaged)?;
    check_still(&reader)?;
    let format = match reader.output_color_type().0 {
        ColorType::Grayscale => PixelFormat::Grey,
        ColorType::GrayscaleAlpha => PixelFormat::GreyAlpha,
        ColorType::Rgb | ColorType::Indexed => PixelFormat::Rgb,
        ColorType::Rgba => PixelFormat::Rgba,
    };
    if reader.info().interlaced {
        let too_large = || damaged(DecodingError::LimitsExceeded);
        let mut whole = vec![0; reader.output_buffer_size().ok_or_else(too_large)?];
        reader.next_frame(&mut whole).map_err(damaged)?;
        sink(format, &whole);
        return Ok(());
    }
    while let Some(row) = reader.next_row().map_err(damaged)? {
        sink(format, row.data());
    }
    Ok(())
}

fn check_still(reader: &Reader<Cursor<&[u8]>>) -> Result<(), Error> {
    let info = reader.info();
    if info.animation_control.is_some_and(|it| it.num_frames > 1) {
        let kind = "an animated PNG";
        return Err(Error::Unsupported { kind });
    }
    match info.frame_control {
        Some(frame) if (frame.width, frame.height) != info.size() => {
            Err(Format::Png.damaged("its frame has another size than its header"))
        }
        _ => Ok(()),
    }
}

fn damaged(error: DecodingError) -> Error {
    match error {
        DecodingError::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
            Format::Png.cut_short()
        }
        error => Format::Png.damaged(error),
    }
}
