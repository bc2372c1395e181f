//! Text files as editors save them.

use std::borrow::Cow;
use std::path::Path;
use std::{error, fmt, io};

/// The bytes are in another encoding, or are no text at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotText {
    /// The first line with such bytes, counted from 1.
    pub line: usize,
}

impl fmt::Display for NotText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line;
        write!(
            f,
            "line {line} is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8"
        )
    }
}

impl error::Error for NotText {}

impl From<NotText> for io::Error {
    fn from(error: NotText) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Decodes UTF-8, or UTF-16 that begins with a byte order mark, and drops the mark.
///
/// Nothing is guessed: UTF-16 without a mark is refused, by the control bytes that it is full of.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let fault = text.bytes().position(|byte| byte <= 6);
    match fault.or_else(|| is_malformed.then(|| text.find('\u{FFFD}'))?) {
        None => Ok(text),
        Some(at) => Err(NotText {
            line: 1 + text[..at].matches('\n').count(),
        }),
    }
}

/// [Reads](crate::read) and [decodes](decode_text) a file. The lines of the result end in `\n`.
pub fn read_text(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    let bytes = crate::read(path, limit)?;
    let text = decode_text(&bytes)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_utf_8_or_has_a_byte_order_mark() {
        let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(unit).collect()
        };
        for text in ["café 😀", "Привет", "你好\n", "a\u{FFFD}"] {
            let marked = format!("\u{FEFF}{text}");
            assert_eq!(decode_text(text.as_bytes()).unwrap(), text);
            assert_eq!(decode_text(marked.as_bytes()).unwrap(), text);
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                assert_eq!(decode_text(&utf16(&marked, unit)).unwrap(), text);
                assert!(decode_text(&utf16(text, unit)).is_err());
            }
        }
        assert_eq!(decode_text(b"one\ncaf\xE9"), Err(NotText { line: 2 }));
    }
}
