//! A picture's file, checked as far as its header.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::format::Format;
use crate::orientation::Orientation;
use crate::resize::{FirstPass, Resizer};
use crate::{Bitmap, Error, Filter, PixelFormat, Size, decode};

/// A picture in JPEG, PNG or WebP, or from pixels. Clones share its bytes.
///
/// Making one reads only the header. It is decoded when its pixels are needed.
#[derive(Clone)]
pub struct Picture {
    bytes: Arc<[u8]>,
    format: Format,
    stored_size: Size,
    orientation: Orientation,
}

impl Picture {
    /// The most pixels. Cameras of 200 megapixels save up to 16,384 by 12,288.
    pub const MAX_PIXELS: u64 = 210_000_000;
    /// The most pixels on one side.
    pub const MAX_SIDE: u32 = 65_535;
    /// The longest file that [`Self::open`] reads.
    pub const MAX_FILE_BYTES: u64 = 512 << 20;

    /// Reads a file. Its bytes tell its format, and its name does not matter.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let unreadable = |cause| Error::Read {
            path: path.into(),
            cause,
        };
        let bytes = ptero_files::read(path, Self::MAX_FILE_BYTES).map_err(unreadable)?;
        Self::from_bytes(bytes).map_err(|cause| Error::InFile {
            path: path.into(),
            cause: Box::new(cause),
        })
    }

    /// Takes the bytes of a file.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Result<Self, Error> {
        let bytes = bytes.into();
        let format = Format::of(&bytes)?;
        let stored_size = decode::size(format, &bytes)?;
        check_size(stored_size)?;
        Ok(Self {
            format,
            stored_size,
            orientation: Orientation::of(&bytes),
            bytes,
        })
    }

    /// Takes upright pixels, row by row from the top, with no gap between the rows.
    pub fn from_pixels(
        width: u32,
        height: u32,
        format: PixelFormat,
        pixels: &[u8],
    ) -> Result<Self, Error> {
        let size = Size::new(width, height);
        check_size(size)?;
        let expected = size.pixels() * format.channels() as u64;
        if pixels.len() as u64 != expected {
            return Err(Error::PixelCount {
                size,
                expected,
                given: pixels.len(),
            });
        }
        let mut file = decode::ppm_header(size).into_bytes();
        format.append_as_rgb(pixels, &mut file);
        Self::from_bytes(file)
    }

    /// Its size once it is turned upright.
    pub fn size(&self) -> Size {
        self.orientation.size(self.stored_size)
    }

    /// The bytes of its file. Pixels are held as a PPM file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Decodes it to upright pixels of this size. Rows are resized as they are decoded, so few of a
    /// large picture's are in memory at a time.
    pub fn resized(&self, size: Size, filter: Filter) -> Result<Bitmap, Error> {
        check_size(size)?;
        let mut first_pass = FirstPass::as_in_pillow(self.size(), size);
        if self.orientation.transposes {
            first_pass = first_pass.transposed();
        }
        let stored_target = self.orientation.size(size);
        let mut resizer = Resizer::new(self.stored_size, stored_target, filter, first_pass);
        decode::rows(self.format, &self.bytes, &mut |format, rows| {
            resizer.push(format, rows);
        })?;
        let stored = resizer.finish().ok_or_else(|| self.format.cut_short())?;
        Ok(self.orientation.make_upright(stored))
    }
}

fn check_size(size: Size) -> Result<(), Error> {
    if size.pixels() == 0 {
        return Err(Error::Empty);
    }
    if size.pixels() > Picture::MAX_PIXELS || size.width.max(size.height) > Picture::MAX_SIDE {
        return Err(Error::TooLarge { size });
    }
    Ok(())
}

impl From<Picture> for Arc<[u8]> {
    fn from(picture: Picture) -> Self {
        picture.bytes
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({:?}, {})", self.format, self.size())
    }
}
