//! Reads files as people save them.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result, decode_text, limits};

const SIZE: &str = "the file's size in bytes";

/// Reads a file and parses it, naming the path in any error.
pub(crate) fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    parse(&read(path)?).map_err(|error| error.in_file(path))
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let io = |cause| Error::Io {
        path: path.to_owned(),
        cause,
    };
    let file = File::open(path).map_err(io)?;
    let size = usize::try_from(file.metadata().map_err(io)?.len()).unwrap_or(usize::MAX);
    limits::check(SIZE, size, limits::FILE_BYTES).map_err(|error| error.in_file(path))?;
    let mut bytes = Vec::with_capacity(size);
    // A pipe reports no size, so the read is bounded as well.
    let mut bounded = file.take(limits::FILE_BYTES as u64 + 1);
    bounded.read_to_end(&mut bytes).map_err(io)?;
    Ok(bytes)
}

/// Decodes a text file, and refuses what failed downloads leave in place of one.
pub(crate) fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    check_size(bytes)?;
    let text = decode_text(bytes)?;
    let starts_with = |prefix: &str| {
        let head = text.trim_ascii_start().get(..prefix.len());
        head.is_some_and(|head| head.eq_ignore_ascii_case(prefix))
    };
    if starts_with("version https://git-lfs") {
        Err(Error::LfsPointer)
    } else if starts_with("<!doctype html") || starts_with("<html") {
        Err(Error::HtmlPage)
    } else {
        Ok(text)
    }
}

pub(crate) fn check_size(bytes: &[u8]) -> Result<()> {
    limits::check(SIZE, bytes.len(), limits::FILE_BYTES)
}
