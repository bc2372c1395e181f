//! Binary PPM with a plain header, which is RGB pixels after three lines of text.

use super::Sink;
use crate::format::Format;
use crate::{Error, PixelFormat, Size};

pub(crate) fn header(size: Size) -> String {
    format!("P6\n{} {}\n255\n", size.width, size.height)
}

fn stated_size(file: &[u8]) -> Option<Size> {
    let line = file.split(|&byte| byte == b'\n').nth(1)?;
    let (width, height) = str::from_utf8(line).ok()?.split_once(' ')?;
    Some(Size::new(width.parse().ok()?, height.parse().ok()?))
}

pub(super) fn size(file: &[u8]) -> Result<Size, Error> {
    let size = stated_size(file).filter(|&size| file.starts_with(header(size).as_bytes()));
    size.ok_or(Error::Unsupported {
        kind: "a PPM picture with comments or 16 bits",
    })
}

pub(super) fn rows(file: &[u8], sink: Sink<'_>) -> Result<(), Error> {
    let size = size(file)?;
    let pixels = file[header(size).len()..].get(..size.row_len() * size.height as usize);
    let pixels = pixels.ok_or_else(|| Format::Ppm.cut_short())?;
    sink(PixelFormat::Rgb, pixels);
    Ok(())
}
