//! Reads files as people save them.

use std::borrow::Cow;
use std::io::ErrorKind;
use std::path::Path;

use crate::{Error, Result, limits};

const SIZE: &str = "the file's size in bytes";

/// Reads a file and parses it, naming the path in any error.
pub(crate) fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    parse(&read(path)?).map_err(|error| error.in_file(path))
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let limit = limits::FILE_BYTES;
    ptero_files::read(path, limit as u64).map_err(|cause| match cause.kind() {
        ErrorKind::FileTooLarge => Error::Limit { what: SIZE, limit }.in_file(path),
        _ => Error::Io {
            path: path.to_owned(),
            cause,
        },
    })
}

/// Decodes a text file, and refuses what failed downloads leave in place of one.
pub(crate) fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    check_size(bytes)?;
    let text = ptero_files::decode_text(bytes).map_err(|it| Error::NotText { line: it.line })?;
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
