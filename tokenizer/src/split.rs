//! Cuts normalized text into the words that are encoded one by one.

use unicode_categories::UnicodeCategories;

use crate::Result;
use crate::pattern::Pattern;
use crate::vocabulary::METASPACE;

/// One step of a pre-tokenizer. Each works on the words of the step before it.
pub(crate) enum Split {
    /// Sets each match apart.
    Pattern(Pattern),
    Delimited(Delimiters),
    /// Sets each digit, or each run of digits, apart.
    Digits {
        individual: bool,
    },
    /// Cuts at white space, and drops it.
    Whitespace,
    /// Sets each punctuation mark apart.
    Punctuation,
    /// Puts a space before a word that has none.
    PrefixSpace,
    /// Writes spaces as metaspaces.
    Metaspace(Prepend),
    /// Cuts before each metaspace.
    BeforeMetaspace,
    /// Cuts before each run of metaspaces.
    BeforeMetaspaceRun,
}

/// A pattern whose matches, or with `invert` the gaps between them, are no words of their own.
pub(crate) struct Delimiters {
    pub pattern: Pattern,
    pub behavior: Behavior,
    pub invert: bool,
}

/// What becomes of a delimiter.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
pub(crate) enum Behavior {
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    Contiguous,
}

impl Delimiters {
    fn split(&self, text: &str, mut word: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let (mut start, mut end, mut previous) = (0, 0, None);
        self.pattern.parts(text, |part, is_match| {
            let is_delimiter = is_match != self.invert;
            let joins = match (self.behavior, previous.replace(is_delimiter)) {
                (Behavior::Removed, _) | (_, None) => false,
                (Behavior::MergedWithPrevious, Some(previous)) => is_delimiter && !previous,
                (Behavior::MergedWithNext, Some(previous)) => previous && !is_delimiter,
                (Behavior::Contiguous, Some(previous)) => previous == is_delimiter,
            };
            if !joins && end > start {
                word(&text[start..end])?;
                start = end;
            }
            end += part.len();
            if is_delimiter && self.behavior == Behavior::Removed {
                start = end;
            }
            Ok(())
        })?;
        word(&text[start..])
    }
}

/// Which words get a metaspace in front, if they have none.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Prepend {
    Always,
    First,
    Never,
}

/// Calls `word` for each word of `text`. `at_start` says that nothing came before `text`.
pub(crate) fn split(
    steps: &[Split],
    text: &str,
    mut at_start: bool,
    word: &mut impl FnMut(&str),
) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, later_steps)) = steps.split_first() else {
        word(text);
        return Ok(());
    };
    let is_first = at_start;
    let mut next = |part: &str| split(later_steps, part, std::mem::take(&mut at_start), word);
    match step {
        Split::Pattern(pattern) => pattern.split(text, next),
        Split::Delimited(delimiters) => delimiters.split(text, next),
        Split::Digits { individual } => cut_between(text, next, |left, right| {
            let (left, right) = (left.is_numeric(), right.is_numeric());
            left != right || (left && *individual)
        }),
        Split::Whitespace => text.split(char::is_whitespace).try_for_each(next),
        Split::Punctuation => cut_between(text, next, |left, right| {
            is_punctuation(left) || is_punctuation(right)
        }),
        Split::PrefixSpace if text.starts_with(' ') => next(text),
        Split::PrefixSpace => next(&format!(" {text}")),
        Split::Metaspace(prepend) => {
            let mut text = text.replace(' ', METASPACE);
            let wanted = *prepend == Prepend::Always || (*prepend == Prepend::First && is_first);
            if wanted && !text.starts_with(METASPACE) {
                text.insert_str(0, METASPACE);
            }
            next(&text)
        }
        Split::BeforeMetaspace => cut_between(text, next, |_, right| right == '▁'),
        Split::BeforeMetaspaceRun => {
            cut_between(text, next, |left, right| right == '▁' && left != '▁')
        }
    }
}

fn is_punctuation(character: char) -> bool {
    match character.is_ascii() {
        true => character.is_ascii_punctuation(),
        false => character.is_punctuation(),
    }
}

fn cut_between(
    text: &str,
    mut word: impl FnMut(&str) -> Result<()>,
    is_boundary: impl Fn(char, char) -> bool,
) -> Result<()> {
    let (mut start, mut previous) = (0, None);
    for (at, right) in text.char_indices() {
        if previous
            .replace(right)
            .is_some_and(|left| is_boundary(left, right))
        {
            word(&text[start..at])?;
            start = at;
        }
    }
    word(&text[start..])
}
