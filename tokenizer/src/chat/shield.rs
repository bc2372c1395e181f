//! Keeps special-token text in a message from becoming that token.
//!
//! Encoding the messages apart from the template would change the merges at their edges. So the
//! first character of each special token in a message is swapped for a stand-in, the whole prompt
//! is rendered and searched for special tokens, and the characters return before merging.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};

use crate::added::Matcher;
use crate::{Error, Result};

/// The last private-use plane, to which no normalizer or template gives a meaning.
pub(super) const STAND_INS: RangeInclusive<char> = '\u{100000}'..='\u{10FFFD}';

/// The character behind each stand-in, in the order of the stand-ins.
#[derive(Default)]
pub(crate) struct Shield(Vec<char>);

impl Shield {
    /// Puts the hidden characters back.
    pub fn lift<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.0.is_empty() {
            return Cow::Borrowed(text);
        }
        let hidden = |character: char| {
            let index = u32::from(character).checked_sub(u32::from(*STAND_INS.start()))?;
            self.0.get(index as usize).copied()
        };
        text.chars().map(|it| hidden(it).unwrap_or(it)).collect()
    }
}

/// Hides special tokens in the texts that it is given, and builds the [`Shield`] that restores them.
pub(super) struct Cover<'a> {
    special: &'a Matcher,
    /// The punctuation with which special tokens start.
    openers: HashSet<char>,
    /// Whether each opener is hidden, and not only those of whole tokens.
    hides_openers: bool,
    stand_ins: HashMap<char, char>,
    pub shield: Shield,
    /// Whether an opener stayed visible, so that a template could still build a token from it.
    pub left_opener: bool,
}

impl<'a> Cover<'a> {
    pub fn new(special: &'a Matcher, hides_openers: bool) -> Self {
        let is_punctuation = |it: &char| !it.is_alphanumeric() && !it.is_whitespace();
        Self {
            special,
            openers: special.first_characters().filter(is_punctuation).collect(),
            hides_openers,
            stand_ins: HashMap::default(),
            shield: Shield::default(),
            left_opener: false,
        }
    }

    pub fn hide(&mut self, text: &str) -> Result<String> {
        let mut covered = String::with_capacity(text.len());
        let mut token = self.special.find(text, 0);
        for (at, character) in text.char_indices() {
            let starts_token = token == Some(at);
            if starts_token {
                token = self.special.find(text, at + character.len_utf8());
            }
            let is_opener = self.openers.contains(&character);
            // A character that could be taken for a stand-in gets one too.
            if starts_token || STAND_INS.contains(&character) || is_opener && self.hides_openers {
                covered.push(self.stand_in(character)?);
            } else {
                self.left_opener |= is_opener;
                covered.push(character);
            }
        }
        Ok(covered)
    }

    fn stand_in(&mut self, character: char) -> Result<char> {
        if let Some(&known) = self.stand_ins.get(&character) {
            return Ok(known);
        }
        let mut unused = STAND_INS;
        let stand_in = unused.nth(self.shield.0.len()).ok_or_else(|| {
            Error::unsupported("a conversation that uses every private-use character")
        })?;
        self.shield.0.push(character);
        self.stand_ins.insert(character, stand_in);
        Ok(stand_in)
    }
}
