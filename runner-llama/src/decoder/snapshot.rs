//! The state as a stream of bytes, for saved conversations.

use std::io::{self, Read, Write};

use super::Decoder;

impl Decoder {
    /// The tokens whose state [`Self::write_cache`] writes. There are none for a method that keeps
    /// its cache to itself, and none if LongRoPE's cache is not that of so many tokens.
    pub fn saved_tokens(&self) -> &[u32] {
        let committed = self.state.len();
        match self.state.is_empty() || self.rope != self.rope_for(committed) {
            true => &[],
            false => &self.tokens[..committed],
        }
    }

    /// Writes the state after [`Self::saved_tokens`]: each tensor in the order of the method's
    /// outputs, and of each of a cache's rows only the slots in use.
    pub fn write_cache(&self, out: &mut impl Write) -> io::Result<()> {
        match self.saved_tokens() {
            [] => Ok(()),
            _ => self.state.write(out),
        }
    }

    /// Replaces the state with that of `tokens`, as [`Self::write_cache`] wrote it for the same
    /// quantized model on any backend. After an error the decoder holds no token.
    pub fn read_cache(&mut self, tokens: &[u32], input: &mut impl Read) -> io::Result<()> {
        self.rewind(0);
        if tokens.is_empty() {
            return Ok(());
        }
        if self.state.is_empty() || tokens.len() > self.max_slots || self.check(tokens).is_err() {
            return Err(io::Error::other("its tokens do not fit the model"));
        }
        self.fit_rope(tokens.len());
        self.state.read(tokens.len(), input)?;
        self.tokens.extend_from_slice(tokens);
        Ok(())
    }
}
