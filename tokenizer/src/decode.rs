//! Turns ids back into text, one at a time.

use crate::{Tokenizer, limits};

/// Decodes tokens as a model produces them. Made by [`Tokenizer::decoder`].
///
/// A character whose bytes span several tokens is held back until it is whole. Bytes that cannot
/// be part of a character become U+FFFD. No call allocates.
#[derive(Debug)]
pub struct StreamDecoder {
    tokenizer: Tokenizer,
    show_special: bool,
    pending: Vec<u8>,
    text: String,
}

impl StreamDecoder {
    pub(crate) fn new(tokenizer: Tokenizer) -> Self {
        // Up to three bytes are held back, and each byte may grow into a three-byte U+FFFD.
        let most = limits::TOKEN_BYTES + 3;
        Self {
            tokenizer,
            show_special: false,
            pending: Vec::with_capacity(most),
            text: String::with_capacity(3 * most),
        }
    }

    /// Sets whether special tokens are written out. By default they give no text.
    #[must_use]
    pub fn show_special(mut self, show: bool) -> Self {
        self.show_special = show;
        self
    }

    /// Takes the next token and returns the text that it completes, which may be empty.
    ///
    /// An id beyond the vocabulary gives no text, as many models pad their output layer.
    pub fn push(&mut self, id: u32) -> &str {
        self.text.clear();
        if self.show_special || !self.tokenizer.is_special(id) {
            self.pending
                .extend_from_slice(self.tokenizer.token_bytes(id).unwrap_or_default());
        }
        let mut done = 0;
        for chunk in self.pending.utf8_chunks() {
            self.text.push_str(chunk.valid());
            done += chunk.valid().len();
            let invalid = chunk.invalid();
            let may_continue = done + invalid.len() == self.pending.len()
                && str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
            if !invalid.is_empty() && !may_continue {
                self.text.push(char::REPLACEMENT_CHARACTER);
                done += invalid.len();
            }
        }
        self.pending.drain(..done);
        &self.text
    }

    /// Ends the stream, and readies the decoder for another. Returns U+FFFD if the stream stopped
    /// inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> &str {
        let rest = if self.pending.is_empty() {
            ""
        } else {
            "\u{FFFD}"
        };
        self.pending.clear();
        rest
    }
}
