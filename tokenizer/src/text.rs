//! Turns the bytes of a file into text.

use std::borrow::Cow;

use crate::{Error, Result};

/// Decodes UTF-8, or UTF-16 that begins with a byte order mark, and drops the mark.
///
/// Nothing is guessed: UTF-16 without a mark is refused, by the control bytes that it is full of.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let fault = text.bytes().position(|byte| byte <= 6);
    match fault.or_else(|| is_malformed.then(|| text.find('\u{FFFD}'))?) {
        None => Ok(text),
        Some(at) => Err(Error::NotText {
            line: 1 + text[..at].matches('\n').count(),
        }),
    }
}
