//! Reads text files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Error;

pub(super) const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads a file of UTF-8, or of UTF-16 with a byte order mark. The result has no such mark, and
/// its lines end in `\n`.
pub fn read_text(path: &Path) -> Result<String, Error> {
    read_text_up_to(path, MAX_TEXT_BYTES)
}

pub(crate) fn read_text_up_to(path: &Path, limit: u64) -> Result<String, Error> {
    let io_error = |cause| Error::Io {
        path: path.into(),
        cause,
    };
    let too_large = || Error::TooLarge {
        path: path.into(),
        limit,
    };
    let file = File::open(path).map_err(io_error)?;
    if file.metadata().map_err(io_error)?.len() > limit {
        return Err(too_large());
    }
    // A pipe has no length, so the read is bounded too.
    let mut bytes = Vec::new();
    file.take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(io_error)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    let text = ptero_tokenizer::decode_text(&bytes).map_err(|error| Error::Encoding {
        path: path.into(),
        reason: error.to_string(),
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
