//! Cuts normalized text into the words that are merged one by one.

use crate::Result;
use crate::pattern::Pattern;
use crate::vocabulary::METASPACE;

/// One step of a pre-tokenizer. Each works on the words of the step before it.
pub(crate) enum Split {
    Pattern(Pattern),
    /// Sets each digit, or each run of digits, apart.
    Digits {
        individual: bool,
    },
    /// Puts a space before a word that has none.
    PrefixSpace,
    /// Writes spaces as metaspaces.
    Metaspace(Prepend),
    /// Cuts before each metaspace.
    BeforeMetaspace,
    /// Cuts before each run of metaspaces.
    BeforeMetaspaceRun,
}

/// Which words get a metaspace in front, if they have none.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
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
        Split::Digits { individual } => cut_between(text, next, |left, right| {
            let (left, right) = (left.is_numeric(), right.is_numeric());
            left != right || (left && *individual)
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
