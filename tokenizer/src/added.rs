//! Tokens that are found in the text as they are, before any splitting or merging.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use crate::{Error, Result, SpecialTokens, limits};

/// An entry of tokenizer.json's `added_tokens`.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub content: String,
    /// Matches only with no word character on either side.
    #[serde(default)]
    pub single_word: bool,
    /// Takes the white space on its left with it.
    #[serde(default)]
    pub lstrip: bool,
    /// Takes the white space on its right with it.
    #[serde(default)]
    pub rstrip: bool,
    /// Is looked for after normalization, and not before.
    #[serde(default)]
    pub normalized: bool,
    #[serde(default)]
    pub special: bool,
}

impl AddedToken {
    pub fn special(id: u32, content: impl Into<String>) -> Self {
        Self {
            id,
            content: content.into(),
            special: true,
            ..Self::default()
        }
    }
}

pub(crate) enum Segment<'a> {
    Token(u32),
    Text { text: &'a str, at_start: bool },
}

/// Finds a set of added tokens in text.
pub(crate) struct Matcher {
    tokens: Vec<AddedToken>,
    automaton: AhoCorasick,
}

impl Matcher {
    pub fn new(mut tokens: Vec<AddedToken>) -> Result<Self> {
        tokens.retain(|token| !token.content.is_empty());
        let bytes = tokens.iter().map(|token| token.content.len()).sum();
        limits::check(
            "the added tokens' size in bytes",
            bytes,
            limits::ADDED_TOKEN_BYTES,
        )?;
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .dense_depth(1)
            .build(tokens.iter().map(|token| &token.content))
            .map_err(|error| Error::malformed("added tokens", error))?;
        Ok(Self { tokens, automaton })
    }

    /// The character that each token starts with.
    pub fn first_characters(&self) -> impl Iterator<Item = char> {
        (self.tokens.iter()).filter_map(|token| token.content.chars().next())
    }

    /// Where the first token at or after `from` starts.
    pub fn find(&self, text: &str, from: usize) -> Option<usize> {
        self.automaton
            .find(&text[from..])
            .map(|found| from + found.start())
    }

    /// Passes on the tokens of `text` and the stretches between them, in order.
    pub fn segments(
        &self,
        text: &str,
        special: SpecialTokens,
        mut segment: impl FnMut(Segment) -> Result<()>,
    ) -> Result<()> {
        let is_word = |side: Option<char>| side.is_some_and(regex_syntax::is_word_character);
        let mut done = 0;
        // An automaton with no tokens would still read the whole text.
        let searched = if self.tokens.is_empty() { "" } else { text };
        for found in self.automaton.find_iter(searched) {
            let token = &self.tokens[found.pattern().as_usize()];
            let (mut start, mut end) = (found.start(), found.end());
            if token.special && special == SpecialTokens::AsText {
                continue;
            }
            if token.single_word
                && (is_word(text[..start].chars().next_back())
                    || is_word(text[end..].chars().next()))
            {
                continue;
            }
            if token.lstrip && start > done {
                start = done + text[done..start].trim_end().len();
            }
            if token.rstrip {
                end = text.len() - text[end.max(done)..].trim_start().len();
            }
            if start > done {
                segment(Segment::Text {
                    text: &text[done..start],
                    at_start: done == 0,
                })?;
            }
            segment(Segment::Token(token.id))?;
            done = end;
        }
        if done < text.len() {
            segment(Segment::Text {
                text: &text[done..],
                at_start: done == 0,
            })?;
        }
        Ok(())
    }
}
