//! tokenizer.json: the vocabulary, with its merges or scores. Their strings borrow from the file.

use std::borrow::Cow;
use std::fmt;

use foldhash::{HashMap, HashMapExt};
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};

use super::json::WHAT;
use crate::added::AddedToken;
use crate::bpe::{Alphabet, Fallback, Merges, byte_ids};
use crate::merge::{Merge, NONE};
use crate::model::{Algorithm, Model};
use crate::normalize::{Normalize, normalize};
use crate::unigram::Unigram;
use crate::vocabulary::{METASPACE, Vocabulary, fallback_byte};
use crate::wordpiece::WordPiece;
use crate::{Error, Result};

/// How the file writes a token's bytes.
#[derive(Clone, Copy)]
pub(super) enum Spelling {
    /// One printable character for each byte.
    ByteLevel,
    /// As text with metaspaces, and perhaps with pieces such as `<0x0A>` for bytes.
    Metaspace { byte_fallback: bool },
    /// As words, and as their continuations, which have a prefix. With `cleanup`, no space is
    /// written before the end of a sentence or a contraction.
    Words { cleanup: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Bpe,
    WordPiece,
    Unigram,
}

/// What joins the word before it under `cleanup`.
const JOINING: [&str; 9] = [".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"];

impl Spelling {
    /// Appends the piece that `token` spells, or fails if no text can contain it.
    pub fn append_piece(self, token: &str, piece: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::ByteLevel => {
                for character in token.chars() {
                    piece.push(byte_of(character)?);
                }
            }
            Self::Metaspace { .. } | Self::Words { .. } => {
                piece.extend_from_slice(token.as_bytes())
            }
        }
        Some(())
    }
}

/// GPT-2's alphabet: printable Latin-1 stands for itself, and the rest follows from U+0100 on.
fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ModelFields<'a> {
    r#type: Option<String>,
    dropout: Option<f64>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    unk_id: Option<u32>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: bool,
    byte_fallback: bool,
    pub ignore_merges: bool,
    #[serde(borrow)]
    vocab: Entries<'a>,
    #[serde(borrow)]
    merges: Option<Vec<Pair<'a>>>,
}

impl ModelFields<'_> {
    /// Early files name no type, and their fields tell it.
    pub fn kind(&self) -> Result<Kind> {
        let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
        let has_scores = !self.vocab.scores.is_empty();
        let feature = match self.r#type.as_deref() {
            Some("Unigram") | None if has_scores => return Ok(Kind::Unigram),
            Some("Unigram") => "a Unigram model without scores".into(),
            Some("WordPiece") => return Ok(Kind::WordPiece),
            None if self.max_input_chars_per_word.is_some() => return Ok(Kind::WordPiece),
            Some(kind) if kind != "BPE" => {
                format!("the tokenizer model `{kind}` (only BPE, WordPiece and Unigram are)")
            }
            _ if self.merges.is_none() => "a tokenizer model without `merges`".into(),
            _ if self.dropout.is_some_and(|rate| rate != 0.0) => "BPE with `dropout`".into(),
            _ if is_set(&self.continuing_subword_prefix) => {
                "BPE with `continuing_subword_prefix`".into()
            }
            _ if is_set(&self.end_of_word_suffix) => "BPE with `end_of_word_suffix`".into(),
            _ => return Ok(Kind::Bpe),
        };
        Err(Error::unsupported(feature))
    }

    pub fn build(
        self,
        kind: Kind,
        spelling: Spelling,
        added: &[AddedToken],
        normalizer: &[Normalize],
    ) -> Result<Model> {
        let vocabulary = self.vocabulary(spelling, added, normalizer)?;
        let algorithm = match kind {
            Kind::Bpe => {
                let alphabet = self.alphabet(spelling, &vocabulary)?;
                let merges = self.merges(spelling, &vocabulary)?;
                return Ok(Model::bpe(vocabulary, alphabet, merges, self.ignore_merges));
            }
            Kind::WordPiece => Algorithm::WordPiece(WordPiece {
                unknown: self
                    .unknown(&vocabulary)
                    .ok_or_else(|| Error::malformed(WHAT, "its `unk_token` is not in `vocab`"))?,
                prefix: self.prefix().into(),
                max_word_characters: self.max_input_chars_per_word.unwrap_or(100),
                longest_piece: vocabulary.longest_piece()?,
            }),
            Kind::Unigram => {
                let fallback = self.fallback(&vocabulary, true)?;
                Algorithm::Unigram(Unigram::new(&vocabulary, self.vocab.scores, fallback)?)
            }
        };
        Ok(Model {
            vocabulary,
            algorithm,
        })
    }

    fn prefix(&self) -> &str {
        self.continuing_subword_prefix.as_deref().unwrap_or("##")
    }

    /// What a token that is not spelled in bytes decodes to.
    fn text(&self, spelling: Spelling, token: &str) -> String {
        match (spelling, token.strip_prefix(self.prefix())) {
            (Spelling::ByteLevel, _) => token.into(),
            (Spelling::Metaspace { .. }, _) => token.replace(METASPACE, " "),
            (Spelling::Words { .. }, Some(continuation)) => continuation.into(),
            (Spelling::Words { cleanup: true }, _)
                if JOINING.iter().any(|it| token.starts_with(it)) =>
            {
                token.into()
            }
            (Spelling::Words { .. }, None) => format!(" {token}"),
        }
    }

    fn vocabulary(
        &self,
        spelling: Spelling,
        added: &[AddedToken],
        normalizer: &[Normalize],
    ) -> Result<Vocabulary> {
        let tokens = &self.vocab.tokens;
        let mut vocabulary = Vocabulary::with_capacity(tokens.len() + added.len())?;
        // Tokens that are not pieces, by their spelling.
        let mut other_ids = HashMap::new();
        let mut piece = Vec::new();
        // A Unigram model may list a piece twice, and its last entry counts.
        let may_repeat = !self.vocab.scores.is_empty();
        for (Text(token), id) in tokens.iter().rev() {
            piece.clear();
            match (
                spelling.append_piece(token, &mut piece),
                spelling,
                fallback_byte(token),
            ) {
                (None, ..) => {
                    vocabulary.set_text(*id, token.as_bytes(), false)?;
                    other_ids.insert(&**token, *id);
                }
                _ if may_repeat && vocabulary.id(&piece).is_some() => {
                    vocabulary.set_text(*id, self.text(spelling, token).as_bytes(), false)?;
                }
                (_, Spelling::ByteLevel, _) => vocabulary.add_piece(*id, &piece, &piece)?,
                (
                    _,
                    Spelling::Metaspace {
                        byte_fallback: true,
                    },
                    Some(byte),
                ) => {
                    vocabulary.add_piece(*id, &piece, &[byte])?;
                }
                _ => vocabulary.add_piece(*id, &piece, self.text(spelling, token).as_bytes())?,
            }
        }

        // `tokenizers` ignores the id of an added token and counts for itself. Where the two
        // differ, there is no telling which one the model was trained with.
        let mut next_id = tokens.len() as u32;
        for token in added.iter().filter(|token| !token.content.is_empty()) {
            piece.clear();
            let known = spelling
                .append_piece(&token.content, &mut piece)
                .and_then(|()| vocabulary.id(&piece));
            let expected = known
                .or_else(|| other_ids.get(&*token.content).copied())
                .unwrap_or(next_id);
            if token.id != expected {
                let AddedToken { content, id, .. } = token;
                let reason = format!("added token {content:?} has id {id} where {expected} is due");
                return Err(Error::malformed(WHAT, reason));
            }
            next_id = next_id.max(token.id + 1);
            other_ids.insert(&token.content, token.id);
            let steps = if token.normalized { normalizer } else { &[] };
            let text = self.text(spelling, &normalize(steps, &token.content)?);
            vocabulary.set_text(token.id, text.as_bytes(), token.special)?;
        }
        Ok(vocabulary)
    }

    fn unknown(&self, vocabulary: &Vocabulary) -> Option<u32> {
        let listed = self
            .unk_id
            .filter(|&id| (id as usize) < self.vocab.scores.len());
        listed.or_else(|| vocabulary.id(self.unk_token.as_ref()?.as_bytes()))
    }

    fn alphabet(&self, spelling: Spelling, vocabulary: &Vocabulary) -> Result<Alphabet> {
        if let Spelling::ByteLevel = spelling {
            let ids = byte_ids(|byte| vocabulary.id(&[byte]));
            if ids.contains(&NONE) && (self.unk_token.is_some() || self.byte_fallback) {
                return Err(Error::unsupported(
                    "byte-level BPE that falls back for missing bytes",
                ));
            }
            return Ok(Alphabet::Bytes(ids));
        }
        self.fallback(vocabulary, self.fuse_unk)
            .map(Alphabet::Characters)
    }

    fn fallback(&self, vocabulary: &Vocabulary, fuse: bool) -> Result<Fallback> {
        Ok(if self.byte_fallback {
            let ids = byte_ids(|byte| {
                // An ASCII character with a token of its own never falls back: Gemma's tab.
                let own = || vocabulary.id(&[byte]).filter(|_| byte.is_ascii());
                (vocabulary.id(format!("<0x{byte:02X}>").as_bytes())).or_else(own)
            });
            if ids.contains(&NONE) {
                return Err(Error::unsupported(
                    "`byte_fallback` without a token for each byte",
                ));
            }
            Fallback::Bytes(ids)
        } else {
            let id = self.unknown(vocabulary).ok_or_else(|| {
                Error::unsupported(
                    "a vocabulary with none of `ByteLevel`, `byte_fallback` and an unknown token",
                )
            })?;
            Fallback::Unknown { id, fuse }
        })
    }

    fn merges(&self, spelling: Spelling, vocabulary: &Vocabulary) -> Result<Merges> {
        let listed = self.merges.as_deref().unwrap_or_default();
        let mut merges = HashMap::with_capacity(listed.len());
        let mut piece = Vec::new();
        for (rank, Pair(left, right)) in (0..).zip(listed) {
            let mut resolve = || {
                piece.clear();
                spelling.append_piece(left, &mut piece)?;
                let middle = piece.len();
                spelling.append_piece(right, &mut piece)?;
                let pair = (
                    vocabulary.id(&piece[..middle])?,
                    vocabulary.id(&piece[middle..])?,
                );
                Some((pair, vocabulary.id(&piece)?))
            };
            let (pair, id) = resolve().ok_or_else(|| {
                Error::malformed(
                    WHAT,
                    format!("merge {rank} needs a token that is not in `vocab`"),
                )
            })?;
            merges.insert(pair, Merge { rank, id });
        }
        Ok(Merges::Listed(merges))
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// `vocab`, in file order.
#[derive(Default)]
struct Entries<'a> {
    tokens: Vec<(Text<'a>, u32)>,
    /// Only a Unigram model has them.
    scores: Vec<f64>,
}

impl<'de: 'a, 'a> Deserialize<'de> for Entries<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntriesVisitor)
    }
}

struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Entries<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map from tokens to ids, or a list of tokens with scores")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(|tokens| Entries {
                tokens,
                scores: Vec::new(),
            })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut entries = Entries::default();
        while let Some((token, score)) = list.next_element()? {
            entries.tokens.push((token, entries.scores.len() as u32));
            entries.scores.push(score);
        }
        Ok(entries)
    }
}

/// A merge, written as `"a b"` or as `["a", "b"]`.
struct Pair<'a>(Cow<'a, str>, Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Pair<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PairVisitor)
    }
}

struct PairVisitor;

impl PairVisitor {
    fn halves<E: de::Error>(text: &str) -> Result<(&str, &str), E> {
        text.split_once(' ')
            .ok_or_else(|| E::custom("a merge must name two tokens"))
    }
}

impl<'de> Visitor<'de> for PairVisitor {
    type Value = Pair<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
        Self::halves(text).map(|(left, right)| Pair(left.into(), right.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Self::halves(text)
            .map(|(left, right)| Pair(left.to_owned().into(), right.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        let (Text(left), Text(right)) =
            Deserialize::deserialize(de::value::SeqAccessDeserializer::new(list))?;
        Ok(Pair(left, right))
    }
}
