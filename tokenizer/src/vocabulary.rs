//! The table of tokens.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::{Error, Result, limits};

/// The character that SentencePiece vocabularies write for a space.
pub(crate) const METASPACE: &str = "\u{2581}";

#[derive(Clone, Copy, Default)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Default)]
struct Decoded {
    text: Span,
    special: bool,
}

/// Maps *pieces* (what merging works on) to ids, and ids to *text* (what decoding gives).
///
/// All bytes share one buffer, so loading makes no allocation for each token.
pub(crate) struct Vocabulary {
    bytes: Vec<u8>,
    pieces: HashTable<(Span, u32)>,
    hasher: RandomState,
    decoded: Vec<Decoded>,
    id_limit: usize,
}

impl Vocabulary {
    /// Makes room for the `count` tokens that a file was seen to hold.
    pub fn with_capacity(count: usize) -> Result<Self> {
        limits::check("the number of tokens", count, limits::TOKENS)?;
        Ok(Self {
            bytes: Vec::with_capacity(count * 8),
            pieces: HashTable::with_capacity(count),
            hasher: RandomState::default(),
            decoded: Vec::with_capacity(count),
            // Ids may have gaps, but one large id must not size the table.
            id_limit: 2 * count + 1024,
        })
    }

    /// Adds a token that merging can produce, and that decodes to `text`.
    pub fn add_piece(&mut self, id: u32, piece: &[u8], text: &[u8]) -> Result<()> {
        if !self.text(id).unwrap_or_default().is_empty() {
            return Err(Error::malformed(
                "vocabulary",
                format!("id {id} is used twice"),
            ));
        }
        if let Some(other) = self.id(piece) {
            let reason = format!("tokens {other} and {id} are the same");
            return Err(Error::malformed("vocabulary", reason));
        }
        let text_span = self
            .set_text(id, text, false)
            .map(|()| self.decoded[id as usize].text)?;
        let span = if piece == text {
            text_span
        } else {
            self.store(piece)?
        };
        let Self {
            bytes,
            pieces,
            hasher,
            ..
        } = self;
        pieces.insert_unique(hasher.hash_one(piece), (span, id), |(span, _)| {
            hasher.hash_one(&bytes[span.range()])
        });
        Ok(())
    }

    /// Sets what a token decodes to, without letting merges produce it.
    pub fn set_text(&mut self, id: u32, text: &[u8], special: bool) -> Result<()> {
        let index = id as usize;
        if index >= self.id_limit {
            let reason = format!("id {id} lies far beyond the number of tokens");
            return Err(Error::malformed("vocabulary", reason));
        }
        if index >= self.decoded.len() {
            self.decoded.resize(index + 1, Decoded::default());
        }
        self.decoded[index] = Decoded {
            text: self.store(text)?,
            special,
        };
        Ok(())
    }

    /// Forgets the tokens from `size` on.
    pub fn truncate(&mut self, size: u32) {
        self.pieces.retain(|&mut (_, id)| id < size);
        self.decoded.truncate(size as usize);
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Span> {
        limits::check("a token's size in bytes", bytes.len(), limits::TOKEN_BYTES)?;
        // The limit on a file's size keeps these offsets within 32 bits.
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(bytes);
        Ok(Span {
            start,
            end: self.bytes.len() as u32,
        })
    }

    #[inline]
    pub fn id(&self, piece: &[u8]) -> Option<u32> {
        let same = |(span, _): &(Span, u32)| &self.bytes[span.range()] == piece;
        self.pieces
            .find(self.hasher.hash_one(piece), same)
            .map(|&(_, id)| id)
    }

    /// Like [`Self::id`], but a user's text never spells a special token.
    #[inline]
    pub fn ordinary_id(&self, piece: &[u8]) -> Option<u32> {
        self.id(piece).filter(|&id| !self.is_special(id))
    }

    /// The bytes of the longest piece, which bound the search for a word's pieces.
    pub fn longest_piece(&self) -> Result<usize> {
        let longest = self.pieces().map(<[u8]>::len).max().unwrap_or(0);
        limits::check("a piece's size in bytes", longest, limits::PIECE_BYTES)?;
        Ok(longest)
    }

    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces
            .iter()
            .map(|(span, _)| &self.bytes[span.range()])
    }

    pub fn text(&self, id: u32) -> Option<&[u8]> {
        Some(&self.bytes[self.decoded.get(id as usize)?.text.range()])
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.decoded
            .get(id as usize)
            .is_some_and(|token| token.special)
    }

    /// One more than the highest id.
    pub fn len(&self) -> usize {
        self.decoded.len()
    }
}

/// The byte that a fallback piece such as `<0x0A>` stands for.
pub(crate) fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16)
        .ok()
        .filter(|_| digits.len() == 2)
}
