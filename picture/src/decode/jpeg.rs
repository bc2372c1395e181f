//! JPEG: baseline or progressive, in grey, YCbCr, RGB or CMYK.

use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::Sink;
use crate::format::Format;
use crate::{Error, PixelFormat, Size};

const ROWS_AT_ONCE: usize = 16;

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

fn open(file: &[u8]) -> Result<(Decoder<'_>, Size), Error> {
    // The caller holds the size against its own limits. Cameras leave stray bytes between
    // markers, which the strict mode refuses.
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .set_strict_mode(false)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().map_err(damaged)?;
    let info = decoder.info().ok_or_else(|| Format::Jpeg.cut_short())?;
    Ok((decoder, Size::new(info.width.into(), info.height.into())))
}

pub(super) fn size(file: &[u8]) -> Result<Size, Error> {
    Ok(open(file)?.1)
}

pub(super) fn rows(file: &[u8], sink: Sink<'_>) -> Result<(), Error> {
    let (mut decoder, size) = open(file)?;
    // Each block of 64 pixels takes at least a bit. A progressive file's are all held in memory.
    if (file.len() as u64) < size.pixels() / 64 / 8 {
        return Err(Format::Jpeg.cut_short());
    }
    let row_len = size.row_len();
    let mut buffer = vec![0; row_len * ROWS_AT_ONCE];
    let mut session = decoder.scanline_output();
    while session.output_scanline() < size.height as usize {
        let status = session.read_scanlines(&mut buffer, row_len);
        match status.map_err(damaged)? {
            ScanlineReadStatus::RowsProcessed { rows: rows @ 1.. } => {
                sink(PixelFormat::Rgb, &buffer[..rows * row_len]);
            }
            _ => return Err(Format::Jpeg.cut_short()),
        }
    }
    Ok(())
}

fn damaged(error: DecodeErrors) -> Error {
    match error.is_recoverable_eof() {
        true => Format::Jpeg.cut_short(),
        false => Format::Jpeg.damaged(error),
    }
}
