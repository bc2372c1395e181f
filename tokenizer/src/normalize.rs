//! Rewrites text before it is split.

use std::borrow::Cow;

use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::vocabulary::METASPACE;

/// One step of a normalizer.
#[derive(PartialEq)]
pub(crate) enum Normalize {
    Nfc,
    /// Puts a metaspace before a text that is not empty.
    PrependMetaspace,
    /// Writes spaces as metaspaces.
    EscapeSpaces,
    /// Drops leading and trailing spaces, and keeps one of each run.
    CollapseSpaces,
    /// Drops trailing metaspaces.
    TrimMetaspaces,
}

pub(crate) fn normalize<'a>(steps: &[Normalize], text: &'a str) -> Cow<'a, str> {
    steps
        .iter()
        .fold(Cow::Borrowed(text), |text, step| match step {
            _ if text.is_empty() => text,
            Normalize::Nfc
                if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes =>
            {
                text
            }
            Normalize::Nfc => text.nfc().map(|(character, _)| character).collect(),
            Normalize::PrependMetaspace => [METASPACE, &text].concat().into(),
            Normalize::EscapeSpaces => text.replace(' ', METASPACE).into(),
            Normalize::CollapseSpaces => {
                let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
                words.join(" ").into()
            }
            Normalize::TrimMetaspaces => text.trim_end_matches(METASPACE).to_owned().into(),
        })
}
