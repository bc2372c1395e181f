//! tokenizer.json: the vocabulary and the merges. Their strings borrow from the file.

use std::borrow::Cow;
use std::fmt;

use foldhash::{HashMap, HashMapExt};
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::json::WHAT;
use crate::added::AddedToken;
use crate::bpe::{Alphabet, Bpe, Fallback, Merges, byte_ids};
use crate::merge::{Merge, NONE};
use crate::normalize::{Normalize, normalize};
use crate::vocabulary::{METASPACE, Vocabulary, fallback_byte};
use crate::{Error, Result};

/// How the file writes a token's bytes.
#[derive(Clone, Copy)]
pub(super) enum Spelling {
    /// One printable character for each byte.
    ByteLevel,
    /// As text with metaspaces, and perhaps with pieces such as `<0x0A>` for bytes.
    Metaspace { byte_fallback: bool },
}

impl Spelling {
    /// Appends the piece that `token` spells, or fails if no text can contain it.
    pub fn append_piece(self, token: &str, piece: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::ByteLevel => {
                for character in token.chars() {
                    piece.push(byte_of(character)?);
                }
            }
            Self::Metaspace { .. } => piece.extend_from_slice(token.as_bytes()),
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
pub(super) struct Model<'a> {
    r#type: Option<String>,
    dropout: Option<f64>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: bool,
    byte_fallback: bool,
    pub ignore_merges: bool,
    #[serde(borrow)]
    vocab: Entries<'a>,
    #[serde(borrow)]
    merges: Option<Vec<Pair<'a>>>,
}

impl Model<'_> {
    pub fn check_supported(&self) -> Result<()> {
        let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
        let feature = match self.r#type.as_deref() {
            Some(kind) if kind != "BPE" => format!("the tokenizer model `{kind}` (only BPE is)"),
            _ if self.merges.is_none() => "a tokenizer model without `merges`".into(),
            _ if self.dropout.is_some_and(|rate| rate != 0.0) => "BPE with `dropout`".into(),
            _ if is_set(&self.continuing_subword_prefix) => {
                "BPE with `continuing_subword_prefix`".into()
            }
            _ if is_set(&self.end_of_word_suffix) => "BPE with `end_of_word_suffix`".into(),
            _ => return Ok(()),
        };
        Err(Error::unsupported(feature))
    }

    pub fn build(
        &self,
        spelling: Spelling,
        added: &[AddedToken],
        normalizer: &[Normalize],
    ) -> Result<Bpe> {
        let mut vocabulary = Vocabulary::with_capacity(self.vocab.0.len() + added.len())?;
        // Tokens that are not pieces, by their spelling.
        let mut other_ids = HashMap::new();
        let mut piece = Vec::new();
        for (Text(token), id) in &self.vocab.0 {
            piece.clear();
            match (spelling.append_piece(token, &mut piece), spelling) {
                (None, _) => {
                    vocabulary.set_text(*id, token.as_bytes(), false)?;
                    other_ids.insert(&**token, *id);
                }
                (_, Spelling::ByteLevel) => vocabulary.add_piece(*id, &piece, &piece)?,
                (_, Spelling::Metaspace { byte_fallback }) => match fallback_byte(token) {
                    Some(byte) if byte_fallback => vocabulary.add_piece(*id, &piece, &[byte])?,
                    _ => vocabulary.add_piece(
                        *id,
                        &piece,
                        token.replace(METASPACE, " ").as_bytes(),
                    )?,
                },
            }
        }

        // `tokenizers` ignores the id of an added token and counts for itself. Where the two
        // differ, there is no telling which one the model was trained with.
        let mut next_id = self.vocab.0.len() as u32;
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
            let found_as = normalize(
                if token.normalized { normalizer } else { &[] },
                &token.content,
            );
            let text = match spelling {
                Spelling::ByteLevel => found_as,
                Spelling::Metaspace { .. } => found_as.replace(METASPACE, " ").into(),
            };
            vocabulary.set_text(token.id, text.as_bytes(), token.special)?;
        }

        let alphabet = self.alphabet(spelling, &vocabulary)?;
        let merges = self.merges(spelling, &vocabulary)?;
        Ok(Bpe::new(vocabulary, alphabet, merges, self.ignore_merges))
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
        let fallback = if self.byte_fallback {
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
            let id = self
                .unk_token
                .as_ref()
                .and_then(|token| vocabulary.id(token.as_bytes()));
            let id = id.ok_or_else(|| {
                Error::unsupported("BPE with none of `ByteLevel`, `byte_fallback` and `unk_token`")
            })?;
            Fallback::Unknown {
                id,
                fuse: self.fuse_unk,
            }
        };
        Ok(Alphabet::Characters(fallback))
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

/// The `vocab` object, in file order.
#[derive(Default)]
struct Entries<'a>(Vec<(Text<'a>, u32)>);

impl<'de: 'a, 'a> Deserialize<'de> for Entries<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntriesVisitor)
    }
}

struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Entries<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Entries)
    }

    /// Unigram models have a list here. Reading on lets them be refused by name.
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Entries::default())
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
