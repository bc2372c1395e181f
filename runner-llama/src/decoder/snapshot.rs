//! The cache as a stream of bytes, for saved states.
//!
//! The order is: each cache tensor, each of its rows, and the row's cached tokens. It does not
//! depend on how many slots the rows have at the moment.

use std::io::{self, Read, Write};

use super::Decoder;

impl Decoder {
    /// The tokens whose keys and values [`Self::write_cache`] writes. There are none for a method
    /// that keeps its cache to itself, and none if LongRoPE's cache is not that of so many tokens.
    pub(crate) fn saved_tokens(&self) -> &[u32] {
        match self.layouts.is_empty() || !self.rope_fits(self.cached()) {
            true => &[],
            false => &self.tokens[..self.cached()],
        }
    }

    /// Writes the keys and values of the tokens fed so far: each cache tensor in the order of the
    /// method's inputs, and of each of its rows only the slots in use. A token that fills the
    /// context has no slot.
    pub fn write_cache(&self, out: &mut impl Write) -> io::Result<()> {
        let used = self.saved_tokens().len();
        for (layout, cache) in self.layouts.iter().zip(self.cache.parts()) {
            for row in 0..layout.rows {
                out.write_all(&cache[row * self.slots * layout.cell..][..used * layout.cell])?;
            }
        }
        Ok(())
    }

    /// Replaces the cache with that of `tokens`, as [`Self::write_cache`] wrote it for the same
    /// quantized model on any backend. After an error the decoder holds no token.
    pub fn read_cache(&mut self, tokens: &[u32], input: &mut impl Read) -> io::Result<()> {
        self.reset();
        if tokens.is_empty() {
            return Ok(());
        }
        if self.layouts.is_empty() || tokens.len() > self.max_slots || self.check(tokens).is_err() {
            return Err(io::Error::other("its tokens do not fit the model"));
        }
        self.fit_rope(tokens.len(), || true)
            .map_err(io::Error::other)?;
        self.repack(self.max_slots, 0);
        self.tokens.extend_from_slice(tokens);
        let slots = self.slots;
        let read =
            (self.layouts.iter().zip(self.cache.parts_mut())).try_for_each(|(layout, cache)| {
                (0..layout.rows).try_for_each(|row| {
                    input.read_exact(
                        &mut cache[row * slots * layout.cell..][..tokens.len() * layout.cell],
                    )
                })
            });
        read.inspect_err(|_| self.reset())
    }
}
