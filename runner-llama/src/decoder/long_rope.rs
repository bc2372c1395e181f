//! Computes the state again when a text crosses the length at which LongRoPE changes frequencies.

use super::Decoder;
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

    /// Takes the positions of a text of `len` tokens. If they are others than so far, every token
    /// runs again with the next call.
    pub(super) fn fit_rope(&mut self, len: usize) {
        let rope = self.rope_for(len);
        if rope != self.rope {
            self.uncommit_all();
            self.rope = rope;
        }
    }
}
