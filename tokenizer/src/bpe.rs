//! Byte-pair encoding: neighbours in a word merge, best pair first.

use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;

use crate::limits;
use crate::merge::{Merge, NONE, Symbol, merge};
use crate::vocabulary::Vocabulary;

/// The bits of a rank that an id leaves free.
const LENGTH_BITS: u32 = u32::BITS - limits::TOKENS.ilog2();

/// The id of each byte, or [`NONE`].
pub(crate) type ByteIds = Box<[u32; 256]>;

/// What a word is cut into before merging.
pub(crate) enum Alphabet {
    /// A byte that has no token is dropped, as `tokenizers` does.
    Bytes(ByteIds),
    Characters(Fallback),
}

/// What a character with no token becomes.
pub(crate) enum Fallback {
    Bytes(ByteIds),
    /// With `fuse`, a run of such characters gives one token.
    Unknown {
        id: u32,
        fuse: bool,
    },
}

/// Which neighbours merge, and in what order.
pub(crate) enum Merges {
    /// The listed pairs of ids (tokenizer.json).
    Listed(HashMap<(u32, u32), Merge>),
    /// Any two that join into a piece, ranked by that piece's id (tiktoken).
    ById,
    /// Any two that join into a piece, with a rank for each id (SentencePiece).
    ByRank(Vec<u32>),
    /// Two tokens that join into a piece, by that piece's id and then the shorter left token: the
    /// list that the classes of `transformers` derive from a SentencePiece model.
    ByIdAndLength,
}

pub(crate) struct Bpe {
    alphabet: Alphabet,
    merges: Merges,
    /// For each id: a word equal to this piece encodes to it. Learned on first use, this spares
    /// most words the merge loop at no cost in load time.
    whole_word: Vec<AtomicBool>,
}

impl Bpe {
    pub fn new(tokens: usize, alphabet: Alphabet, merges: Merges, ignore_merges: bool) -> Self {
        let whole_word = (0..tokens)
            .map(|_| AtomicBool::new(ignore_merges))
            .collect();
        Self {
            alphabet,
            merges,
            whole_word,
        }
    }

    pub fn rank_merges_by_id(&mut self) {
        self.merges = Merges::ByIdAndLength;
    }

    /// The highest of the ids that a text needs before any merge.
    pub fn highest_basic_id(&self) -> Option<u32> {
        match &self.alphabet {
            Alphabet::Bytes(ids) => ids.iter().copied().filter(|&id| id != NONE).max(),
            Alphabet::Characters(fallback) => fallback.highest_id(),
        }
    }

    pub fn forget_merges_from(&mut self, size: u32) {
        if let Merges::Listed(pairs) = &mut self.merges {
            pairs.retain(|_, merge| merge.id < size);
        }
    }

    pub fn is_byte_level(&self) -> bool {
        matches!(self.alphabet, Alphabet::Bytes(_))
    }

    /// Appends the ids of `word` to `ids`. `symbols` is scratch space.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        symbols: &mut Vec<Symbol>,
        ids: &mut Vec<u32>,
    ) {
        let bytes = word.as_bytes();
        let whole = vocabulary.id(bytes);
        if let Some(id) = whole
            && self.whole_word[id as usize].load(Ordering::Relaxed)
        {
            ids.push(id);
            return;
        }

        self.cut(vocabulary, word, symbols);
        let joined = |left: &Symbol, right: &Symbol| {
            vocabulary.id(&bytes[left.start as usize..right.end as usize])
        };
        match &self.merges {
            Merges::Listed(pairs) => {
                merge(symbols, |left, right| {
                    pairs.get(&(left.id, right.id)).copied()
                });
            }
            Merges::ById => {
                merge(symbols, |left, right| {
                    joined(left, right).map(|id| Merge { rank: id, id })
                });
            }
            Merges::ByIdAndLength => merge(symbols, |left, right| {
                let id = joined(left, right).filter(|_| left.id != NONE && right.id != NONE)?;
                let length = (left.end - left.start).min((1 << LENGTH_BITS) - 2);
                let rank = id << LENGTH_BITS | length;
                Some(Merge { rank, id })
            }),
            Merges::ByRank(ranks) => merge(symbols, |left, right| {
                joined(left, right).map(|id| Merge {
                    rank: ranks[id as usize],
                    id,
                })
            }),
        }

        let first = ids.len();
        let mut after_unknown = false;
        for symbol in symbols.iter() {
            match &self.alphabet {
                Alphabet::Characters(fallback) if symbol.id == NONE => {
                    let character = &bytes[symbol.start as usize..symbol.end as usize];
                    fallback.emit(character, after_unknown, |id| ids.push(id));
                }
                _ => ids.push(symbol.id),
            }
            after_unknown = symbol.id == NONE;
        }
        if let Some(id) = whole
            && ids[first..] == [id]
        {
            self.whole_word[id as usize].store(true, Ordering::Relaxed);
        }
    }

    fn cut(&self, vocabulary: &Vocabulary, word: &str, symbols: &mut Vec<Symbol>) {
        symbols.clear();
        match &self.alphabet {
            Alphabet::Bytes(ids) => {
                let all = word.bytes().enumerate();
                let all = all.map(|(at, byte)| Symbol::new(ids[usize::from(byte)], at, at + 1));
                symbols.extend(all.filter(|symbol| symbol.id != NONE));
            }
            Alphabet::Characters(fallback) => {
                let mut after_unknown = false;
                for (start, character) in word.char_indices() {
                    let end = start + character.len_utf8();
                    let character = &word.as_bytes()[start..end];
                    let id = vocabulary.id(character);
                    // `tokenizers` falls back before it merges, SentencePiece afterwards.
                    if id.is_none() && matches!(self.merges, Merges::Listed(_)) {
                        let push = |id| symbols.push(Symbol::new(id, start, end));
                        fallback.emit(character, after_unknown, push);
                    } else {
                        symbols.push(Symbol::new(id.unwrap_or(NONE), start, end));
                    }
                    after_unknown = id.is_none();
                }
            }
        }
    }
}

impl Fallback {
    pub fn highest_id(&self) -> Option<u32> {
        match self {
            Self::Bytes(ids) => ids.iter().copied().max(),
            Self::Unknown { id, .. } => Some(*id),
        }
    }

    pub fn unknown(&self) -> Option<u32> {
        match self {
            Self::Bytes(_) => None,
            Self::Unknown { id, .. } => Some(*id),
        }
    }

    pub fn emit(&self, character: &[u8], after_unknown: bool, mut push: impl FnMut(u32)) {
        match self {
            Self::Bytes(ids) => character
                .iter()
                .for_each(|&byte| push(ids[usize::from(byte)])),
            Self::Unknown { fuse: true, .. } if after_unknown => {}
            Self::Unknown { id, .. } => push(*id),
        }
    }
}

/// Collects the id of each byte.
pub(crate) fn byte_ids(id: impl Fn(u8) -> Option<u32>) -> ByteIds {
    Box::new(std::array::from_fn(|byte| id(byte as u8).unwrap_or(NONE)))
}
