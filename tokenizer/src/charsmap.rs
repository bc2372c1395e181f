//! SentencePiece's compiled normalization rules.
//!
//! The bytes are the size of a double-array trie, the trie's 32-bit units, and the replacements,
//! each of which ends in a zero byte. A key's value in the trie is its replacement's offset.

use unicode_segmentation::UnicodeSegmentation;

use crate::{Error, Result};

/// `tokenizers` looks a grapheme up as a whole only if it has fewer bytes than this.
const SHORT_GRAPHEME: usize = 6;

pub(crate) struct CharsMap {
    units: Vec<Unit>,
    replacements: String,
}

#[derive(Clone, Copy)]
struct Unit(u32);

impl Unit {
    /// The byte that leads here. A unit that holds a value has its top bit set, and equals none.
    fn label(self) -> u32 {
        self.0 & (1 << 31 | 0xFF)
    }

    fn ends_key(self) -> bool {
        self.0 & 1 << 8 != 0
    }

    /// What gives the base of the unit's children, by exclusive or with its own place.
    fn offset(self) -> usize {
        let shift = if self.0 & 1 << 9 == 0 { 0 } else { 8 };
        ((self.0 >> 10) << shift) as usize
    }

    fn value(self) -> usize {
        (self.0 & !(1 << 31)) as usize
    }
}

impl CharsMap {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (size, rest) = bytes.split_first_chunk()?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            let units = trie
                .as_chunks()
                .0
                .iter()
                .map(|&it| Unit(u32::from_le_bytes(it)));
            Some(Self {
                units: units.collect(),
                replacements: str::from_utf8(replacements).ok()?.into(),
            })
        };
        parse()
            .ok_or_else(|| Error::malformed("`precompiled_charsmap`", "it is cut short or damaged"))
    }

    /// Passes on the parts of the normalized text.
    pub fn apply(&self, text: &str, mut part: impl FnMut(&str) -> Result<()>) -> Result<()> {
        for grapheme in text.graphemes(true) {
            let whole = Some(grapheme).filter(|it| it.len() < SHORT_GRAPHEME);
            if let Some(replacement) = whole.and_then(|it| self.replacement(it)) {
                part(replacement)?;
                continue;
            }
            for character in grapheme.split_inclusive(|_| true) {
                part(self.replacement(character).unwrap_or(character))?;
            }
        }
        Ok(())
    }

    /// The rule of the shortest key that `text` starts with. As in `tokenizers`, whose ids the models
    /// were trained on, it replaces all of `text`.
    fn replacement(&self, text: &str) -> Option<&str> {
        let mut base = self.units.first()?.offset();
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            let place = base ^ usize::from(byte);
            let unit = self
                .units
                .get(place)
                .filter(|it| it.label() == u32::from(byte))?;
            base = place ^ unit.offset();
            if unit.ends_key() {
                let rest = self.replacements.get(self.units.get(base)?.value()..)?;
                return rest.split('\0').next();
            }
        }
        None
    }
}
