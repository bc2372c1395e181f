//! Decodes UTF-8 and UTF-16, with or without a byte order mark.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Error;

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads a UTF-8 or UTF-16 file. The result has no byte order mark, and its lines end in `\n`.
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
    decode(&bytes).map_err(|reason| Error::Encoding {
        path: path.into(),
        reason,
    })
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => return Err("it is UTF-32".into()),
        [0xEF, 0xBB, 0xBF, rest @ ..] => utf8(rest)?,
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ if bytes.contains(&0) => unmarked_utf16(bytes)?,
        _ => utf8(bytes)?,
    };
    let is_binary = |c: char| matches!(c, '\0'..='\u{6}');
    if let Some(at) = text.find(is_binary) {
        return Err(format!(
            "line {} has binary data",
            line_at(text.as_bytes(), at)
        ));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The number of the line that holds the byte at `offset`.
pub(super) fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes[..offset]
        .iter()
        .filter(|&&byte| byte == b'\n')
        .count()
}

fn utf8(bytes: &[u8]) -> Result<String, String> {
    str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
        let at = error.valid_up_to();
        format!(
            "line {} has the byte {:#04X}",
            line_at(bytes, at),
            bytes[at]
        )
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err("as UTF-16, it ends in half a character".into());
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|_| "as UTF-16, it has a broken surrogate pair".into())
}

/// Spaces and line ends tell the byte order in any script: swapped, they are not text.
fn unmarked_utf16(bytes: &[u8]) -> Result<String, String> {
    let (pairs, _) = bytes.as_chunks::<2>();
    let score = |unit: fn([u8; 2]) -> u16| {
        let units = || pairs.iter().copied().map(unit);
        let blanks = units().filter(|unit| matches!(unit, 0x0A | 0x20)).count();
        (
            blanks,
            units().filter(|unit| (1..0x80).contains(unit)).count(),
        )
    };
    // UTF-8 with a stray zero in it would otherwise pass for UTF-16 of East Asian text.
    let zeros = bytes.iter().filter(|&&byte| byte == 0).count();
    // UTF-16 of Cyrillic, Greek or Arabic is valid UTF-8 too, but full of control bytes.
    let has_controls = bytes.iter().any(|byte| (1..=6).contains(byte));
    if zeros * 10 < bytes.len() && !has_controls && str::from_utf8(bytes).is_ok() {
        return utf8(bytes);
    }
    if score(u16::from_le_bytes) >= score(u16::from_be_bytes) {
        utf16(bytes, u16::from_le_bytes)
    } else {
        utf16(bytes, u16::from_be_bytes)
    }
}
