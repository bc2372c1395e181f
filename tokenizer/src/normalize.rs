//! Rewrites text before it is split.

use std::borrow::Cow;

use unicode_categories::UnicodeCategories;
use unicode_normalization_alignments::char::is_combining_mark;
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::charsmap::CharsMap;
use crate::pattern::Pattern;
use crate::vocabulary::METASPACE;
use crate::{Error, Result, limits};

/// One step of a normalizer.
pub(crate) enum Normalize {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    /// Lowers each character by itself, so a final sigma is like any other.
    Lowercase,
    /// Drops every combining mark.
    StripMarks,
    /// Drops the marks that take no space, as BERT does.
    StripNonspacingMarks,
    /// Drops control characters, and writes all white space as spaces.
    Clean,
    /// Puts a space on each side of a Chinese character.
    SpaceIdeographs,
    /// Drops white space at the start.
    TrimStart,
    /// Drops white space at the end.
    TrimEnd,
    /// Writes the string for each match.
    Replace(Pattern, String),
    Precompiled(CharsMap),
    /// Puts a metaspace before a text that is not empty.
    PrependMetaspace,
    /// Writes spaces as metaspaces.
    EscapeSpaces,
    /// Drops leading and trailing spaces, and keeps one of each run.
    CollapseSpaces,
    /// Drops trailing metaspaces.
    TrimMetaspaces,
}

pub(crate) fn normalize<'a>(steps: &[Normalize], text: &'a str) -> Result<Cow<'a, str>> {
    // The second bound keeps every offset in a word within 32 bits.
    let most = text
        .len()
        .saturating_mul(limits::NORMALIZER_GROWTH)
        .min(4 * limits::TEXT_BYTES);
    let mut text = Cow::Borrowed(text);
    for step in steps {
        if !step.leaves(&text) {
            text = step.apply(&text, most)?.into();
            check_growth(text.len(), most)?;
        }
    }
    Ok(text)
}

fn check_growth(length: usize, most: usize) -> Result<()> {
    if length > most {
        return Err(Error::Limit {
            what: "the factor by which the normalizer lengthens the text",
            limit: limits::NORMALIZER_GROWTH,
        });
    }
    Ok(())
}

impl Normalize {
    /// Whether it is plain that the step changes nothing.
    fn leaves(&self, text: &str) -> bool {
        match self {
            _ if text.is_empty() => true,
            Self::Nfc => text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes,
            Self::Nfd
            | Self::Nfkc
            | Self::Nfkd
            | Self::StripMarks
            | Self::StripNonspacingMarks
            | Self::SpaceIdeographs => text.is_ascii(),
            _ => false,
        }
    }

    /// A step that a file can make as long as it likes stops at `most` bytes.
    fn apply(&self, text: &str, most: usize) -> Result<String> {
        let mut result = String::new();
        let mut append = |part: &str| {
            result += part;
            check_growth(result.len(), most)
        };
        Ok(match self {
            Self::Nfc => text.nfc().map(|(character, _)| character).collect(),
            Self::Nfd => text.nfd().map(|(character, _)| character).collect(),
            Self::Nfkc => text.nfkc().map(|(character, _)| character).collect(),
            Self::Nfkd => text.nfkd().map(|(character, _)| character).collect(),
            Self::Lowercase => text.chars().flat_map(char::to_lowercase).collect(),
            Self::StripMarks => text.replace(is_combining_mark, ""),
            Self::StripNonspacingMarks => text.replace(char::is_mark_nonspacing, ""),
            Self::Clean => text.chars().filter_map(clean).collect(),
            Self::SpaceIdeographs => {
                for character in text.chars() {
                    match is_ideograph(character) {
                        true => result.extend([' ', character, ' ']),
                        false => result.push(character),
                    }
                }
                result
            }
            Self::TrimStart => text.trim_start().into(),
            Self::TrimEnd => text.trim_end().into(),
            Self::Replace(pattern, content) => {
                pattern.parts(text, |part, is_match| {
                    append(if is_match { content } else { part })
                })?;
                result
            }
            Self::Precompiled(rules) => {
                rules.apply(text, append)?;
                result
            }
            Self::PrependMetaspace => [METASPACE, text].concat(),
            Self::EscapeSpaces => text.replace(' ', METASPACE),
            Self::CollapseSpaces => {
                let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
                words.join(" ")
            }
            Self::TrimMetaspaces => text.trim_end_matches(METASPACE).into(),
        })
    }
}

fn clean(character: char) -> Option<char> {
    match character {
        ' '..='~' => Some(character),
        '\t' | '\n' | '\r' => Some(' '),
        _ if character == char::REPLACEMENT_CHARACTER || character.is_other() => None,
        _ if character.is_whitespace() => Some(' '),
        _ => Some(character),
    }
}

/// The blocks of CJK ideographs as `tokenizers` has them, whose extension E starts a little late.
fn is_ideograph(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4DBF
            | 0x4E00..=0x9FFF
            | 0xF900..=0xFAFF
            | 0x2_0000..=0x2_A6DF
            | 0x2_A700..=0x2_B81F
            | 0x2_B920..=0x2_CEAF
            | 0x2_F800..=0x2_FA1F
    )
}
