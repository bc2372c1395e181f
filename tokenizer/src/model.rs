//! A vocabulary, and the algorithm that cuts a word into its tokens.

use std::borrow::Cow;

use crate::bpe::{Alphabet, Bpe, Merges};
use crate::merge::Symbol;
use crate::unigram::{Step, Unigram};
use crate::vocabulary::{METASPACE, Vocabulary};
use crate::wordpiece::WordPiece;
use crate::{Error, Result};

pub(crate) struct Model {
    pub vocabulary: Vocabulary,
    pub algorithm: Algorithm,
}

pub(crate) enum Algorithm {
    Bpe(Bpe),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

/// The buffers that one word leaves to the next.
#[derive(Default)]
pub(crate) struct Scratch {
    symbols: Vec<Symbol>,
    piece: Vec<u8>,
    steps: Vec<Step>,
}

impl Model {
    /// With `ignore_merges`, a word that is a piece is that token even if no merges lead to it.
    pub fn bpe(
        vocabulary: Vocabulary,
        alphabet: Alphabet,
        merges: Merges,
        ignore_merges: bool,
    ) -> Self {
        let bpe = Bpe::new(vocabulary.len(), alphabet, merges, ignore_merges);
        Self {
            vocabulary,
            algorithm: Algorithm::Bpe(bpe),
        }
    }

    /// Appends the ids of `word` to `ids`.
    #[inline]
    pub fn encode(&self, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) {
        let vocabulary = &self.vocabulary;
        match &self.algorithm {
            Algorithm::Bpe(it) => it.encode(vocabulary, word, &mut scratch.symbols, ids),
            Algorithm::WordPiece(it) => it.encode(vocabulary, word, &mut scratch.piece, ids),
            Algorithm::Unigram(it) => it.encode(vocabulary, word, &mut scratch.steps, ids),
        }
    }

    pub fn is_byte_level(&self) -> bool {
        matches!(&self.algorithm, Algorithm::Bpe(bpe) if bpe.is_byte_level())
    }

    /// The piece that stands for `text`.
    pub fn piece_of<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.algorithm {
            Algorithm::WordPiece(_) => text.strip_prefix(' ').unwrap_or(text).into(),
            _ if self.is_byte_level() => text.into(),
            _ => text.replace(' ', METASPACE).into(),
        }
    }

    /// What an added token with this content decodes to.
    pub fn text_of(&self, content: &str) -> String {
        match self.algorithm {
            Algorithm::WordPiece(_) => format!(" {content}"),
            _ if self.is_byte_level() => content.into(),
            _ => content.replace(METASPACE, " "),
        }
    }

    /// The token for what the vocabulary cannot spell, in the algorithms that encoders use.
    pub fn unknown(&self) -> Option<u32> {
        match &self.algorithm {
            Algorithm::Bpe(_) => None,
            Algorithm::WordPiece(it) => Some(it.unknown),
            Algorithm::Unigram(it) => it.fallback.unknown(),
        }
    }

    /// Forgets the tokens from `size` on, unless a text needs them.
    pub fn truncate(&mut self, size: u32) -> Result<()> {
        let highest_needed = match &self.algorithm {
            Algorithm::Bpe(it) => it.highest_basic_id(),
            Algorithm::WordPiece(it) => Some(it.unknown),
            Algorithm::Unigram(it) => it.fallback.highest_id(),
        };
        if highest_needed >= Some(size) {
            return Err(Error::VocabularyMismatch {
                tokenizer: self.vocabulary.len(),
                model: size as usize,
            });
        }
        if let Algorithm::Bpe(bpe) = &mut self.algorithm {
            bpe.forget_merges_from(size);
        }
        self.vocabulary.truncate(size);
        Ok(())
    }

    pub fn rank_merges_by_id(&mut self) {
        if let Algorithm::Bpe(bpe) = &mut self.algorithm {
            bpe.rank_merges_by_id();
        }
    }

    /// Whether no merge can cross the start of a run of metaspaces, so that text may be cut there.
    pub fn merges_stop_at_metaspace(&self) -> bool {
        let metaspace = METASPACE.as_bytes();
        matches!(self.algorithm, Algorithm::Bpe(_))
            && self.vocabulary.id(metaspace).is_some()
            && self.vocabulary.pieces().all(|mut piece| {
                while let Some(rest) = piece.strip_prefix(metaspace) {
                    piece = rest;
                }
                !piece
                    .windows(metaspace.len())
                    .any(|window| window == metaspace)
            })
    }
}
