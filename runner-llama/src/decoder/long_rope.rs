//! Computes the cache again when a text crosses the length at which LongRoPE changes frequencies.

use super::{Decoder, Wanted};
use crate::Error;
use crate::role::ShortRope;

impl Decoder {
    /// Makes the model take every text as at least `len` tokens long, which matters only to
    /// LongRoPE. It lets a caller read a cache that was written for a longer text.
    pub fn assume_len(&mut self, len: usize) {
        self.assumed_len = len;
    }

    /// The short text's positions, if a text of `len` tokens takes them.
    pub(super) fn rope_for(&self, len: usize) -> Option<ShortRope> {
        let len = len.max(self.assumed_len);
        self.short_rope.filter(|rope| rope.covers(len))
    }

    /// Whether the cache is the one that a text of `len` tokens needs.
    pub(super) fn rope_fits(&self, len: usize) -> bool {
        !self.is_stale && self.rope == self.rope_for(len)
    }

    /// Makes the cache that of a text of `len` tokens, unless `go_on` stops it. The tokens stay.
    pub(super) fn fit_rope(&mut self, len: usize, go_on: impl Fn() -> bool) -> Result<(), Error> {
        if self.rope_fits(len) {
            return Ok(());
        }
        let held = self.tokens.clone();
        self.reset();
        self.rope = self.rope_for(len);
        let mut outcome = Ok(());
        while self.tokens.len() < held.len() && outcome.is_ok() && go_on() {
            let missing = &held[self.tokens.len()..];
            outcome = self.advance(missing, Wanted::Last).map(drop);
        }
        self.is_stale = self.tokens.len() < held.len();
        if self.is_stale {
            self.repack(self.max_slots, self.cached());
            self.tokens.clone_from(&held);
        }
        outcome
    }
}
