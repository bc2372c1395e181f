//! The sizes in which a decoder's methods differ.

use ptero_pipeline::{Dim, Sizes};

/// The tokens of one call.
pub(super) const TOKENS: Dim = Dim::Sum(&["tokens"]);
/// The slots of a cache.
pub(super) const PAST: Dim = Dim::Sum(&["past"]);
/// 0 at the start of a text, and 1 after it. State that is all zeros then takes no memory.
pub(super) const STARTED: Dim = Dim::Sum(&["started"]);
/// All that a token can attend to.
pub(super) const CONTEXT: Dim = Dim::Sum(&["past", "tokens"]);

/// The sizes of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub tokens: usize,
    /// The slots of the cache.
    pub past: usize,
}

impl Shape {
    /// A whole text at once, with no cache.
    pub fn whole(tokens: usize) -> Self {
        Self { tokens, past: 0 }
    }

    /// `tokens` at a time, with a cache for the rest of `context`.
    pub fn within(context: usize, tokens: usize) -> Self {
        Self {
            tokens,
            past: context - tokens,
        }
    }

    /// The shape that has these [`sizes`](Self::sizes).
    pub fn of(sizes: &Sizes) -> Self {
        Self {
            tokens: sizes["tokens"],
            past: sizes["past"],
        }
    }

    pub fn context(self) -> usize {
        self.past + self.tokens
    }

    pub fn sizes(self) -> Sizes {
        Sizes::from([
            ("tokens", self.tokens),
            ("past", self.past),
            ("started", self.past.min(1)),
        ])
    }
}
