//! A camera stores the rows of its sensor, and says in EXIF how it was held.

use std::io::Cursor;

use crate::{Bitmap, Size};

/// What makes the stored pixels upright: first the flips, then the transposition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Orientation {
    flips_columns: bool,
    flips_rows: bool,
    pub transposes: bool,
}

impl Orientation {
    /// As in every viewer, a file with no readable orientation is upright.
    pub fn of(file: &[u8]) -> Self {
        let code = exif_code(file).unwrap_or(1);
        Self {
            flips_columns: matches!(code, 2 | 3 | 7 | 8),
            flips_rows: matches!(code, 3 | 4 | 6 | 7),
            transposes: matches!(code, 5..=8),
        }
    }

    /// The upright size for a stored one, and the other way round.
    pub fn size(self, size: Size) -> Size {
        match self.transposes {
            true => size.transposed(),
            false => size,
        }
    }

    pub fn make_upright(self, stored: Bitmap) -> Bitmap {
        if self == Self::default() {
            return stored;
        }
        let size = self.size(stored.size);
        let pixels = stored.rgb.as_chunks::<3>().0;
        let mut rgb = Vec::with_capacity(stored.rgb.len());
        for y in 0..size.height {
            for x in 0..size.width {
                let mut column = if self.transposes { y } else { x };
                let mut row = if self.transposes { x } else { y };
                if self.flips_columns {
                    column = stored.size.width - 1 - column;
                }
                if self.flips_rows {
                    row = stored.size.height - 1 - row;
                }
                rgb.extend(pixels[row as usize * stored.size.width as usize + column as usize]);
            }
        }
        Bitmap { size, rgb }
    }
}

fn exif_code(file: &[u8]) -> Option<u32> {
    // Editors often damage the makers' notes, and leave the orientation whole.
    let mut reader = exif::Reader::new();
    reader.continue_on_error(true);
    let fields = reader.read_from_container(&mut Cursor::new(file));
    let fields = fields.or_else(|error| error.distill_partial_result(drop));
    let fields = fields.ok()?;
    let orientation = fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?;
    orientation.value.get_uint(0)
}
