//! Split patterns: scanners for the well-known ones, and a regex engine for the rest.
//!
//! The scanners are several times faster, and unlike a backtracking engine they take a run of
//! any length in linear time.

use std::sync::LazyLock;

use regex_syntax::hir::{Class as HirClass, HirKind};

use crate::{Error, Result, limits};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(crate) enum Pattern {
    Gpt2,
    Llama3,
    /// Llama 3's pattern with one digit to a word.
    Qwen2,
    Regex(Box<fancy_regex::Regex>),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self> {
        match source {
            GPT2 => Ok(Self::Gpt2),
            LLAMA3 => Ok(Self::Llama3),
            QWEN2 => Ok(Self::Qwen2),
            _ => Self::compile(source),
        }
    }

    fn compile(source: &str) -> Result<Self> {
        limits::check(
            "a split pattern's size in bytes",
            source.len(),
            limits::PATTERN_BYTES,
        )?;
        // Patterns are written for Oniguruma, where `^` and `$` match at every line.
        fancy_regex::RegexBuilder::new(&format!("(?m){source}"))
            .oniguruma_mode(true)
            .delegate_size_limit(2 << 20)
            .build()
            .map(|regex| Self::Regex(Box::new(regex)))
            .map_err(|error| Error::unsupported(format!("the split pattern `{source}` ({error})")))
    }

    /// Passes on each match, and each stretch between two matches.
    pub fn split(&self, text: &str, mut word: impl FnMut(&str) -> Result<()>) -> Result<()> {
        self.parts(
            text,
            |part, _| if part.is_empty() { Ok(()) } else { word(part) },
        )
    }

    /// The same, with empty matches too, and with whether each part is a match.
    pub fn parts(
        &self,
        mut text: &str,
        mut part: impl FnMut(&str, bool) -> Result<()>,
    ) -> Result<()> {
        let classes = &*CLASSES;
        while !text.is_empty() {
            let scanner = Scanner { text, classes };
            let end = match self {
                Self::Gpt2 => scanner.gpt2(),
                Self::Llama3 => scanner.llama3(3),
                Self::Qwen2 => scanner.llama3(1),
                Self::Regex(regex) => return split_by_regex(regex, text, part),
            };
            // The scanners' patterns leave no gaps.
            part(&text[..end], true)?;
            text = &text[end..];
        }
        Ok(())
    }
}

fn split_by_regex(
    regex: &fancy_regex::Regex,
    text: &str,
    mut part: impl FnMut(&str, bool) -> Result<()>,
) -> Result<()> {
    let mut done = 0;
    for found in regex.find_iter(text) {
        let found = found.map_err(|error| Error::Split {
            reason: error.to_string(),
        })?;
        if found.start() > done {
            part(&text[done..found.start()], false)?;
        }
        // `\K` in a look-behind can start a match before the last one's end.
        let start = found.start().max(done);
        done = found.end().max(start);
        part(&text[start..done], true)?;
    }
    if done < text.len() {
        part(&text[done..], false)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Letter,
    Number,
    Space,
    Other,
}

/// The class of each character, from the tables that the regex engine uses.
struct Classes {
    basic_plane: Vec<Class>,
    /// Sorted, inclusive ranges.
    ranges: Vec<(char, char, Class)>,
}

static CLASSES: LazyLock<Classes> = LazyLock::new(|| {
    let mut ranges = Vec::new();
    for (name, class) in [
        (r"\p{L}", Class::Letter),
        (r"\p{N}", Class::Number),
        (r"\s", Class::Space),
    ] {
        let Ok(HirKind::Class(HirClass::Unicode(set))) =
            regex_syntax::parse(name).map(|hir| hir.into_kind())
        else {
            unreachable!("{name} is a Unicode class");
        };
        ranges.extend(set.iter().map(|range| (range.start(), range.end(), class)));
    }
    ranges.sort_unstable_by_key(|range| range.0);
    let mut basic_plane = vec![Class::Other; 0x1_0000];
    for &(first, last, class) in ranges.iter().filter(|range| range.0 <= '\u{FFFF}') {
        basic_plane[first as usize..=(last as usize).min(0xFFFF)].fill(class);
    }
    Classes {
        basic_plane,
        ranges,
    }
});

impl Classes {
    #[inline]
    fn of(&self, character: char) -> Class {
        self.basic_plane
            .get(character as usize)
            .copied()
            .unwrap_or_else(|| {
                let at = self.ranges.partition_point(|range| range.1 < character);
                let range = self.ranges.get(at).filter(|range| range.0 <= character);
                range.map_or(Class::Other, |range| range.2)
            })
    }
}

/// Finds where the first word of a non-empty text ends.
struct Scanner<'a> {
    text: &'a str,
    classes: &'a Classes,
}

impl Scanner<'_> {
    fn gpt2(&self) -> usize {
        if let Some(end) = self.contraction(|character| character) {
            return end;
        }
        let start = usize::from(self.text.starts_with(' '));
        match self.class_at(start) {
            Some(Class::Space) | None => self.spaces(self.run(0, Class::Space)),
            Some(class) => self.run(start, class),
        }
    }

    fn llama3(&self, digits: usize) -> usize {
        // Unicode folds the long s to `s`.
        let fold = |character: char| {
            if character == 'ſ' {
                's'
            } else {
                character.to_ascii_lowercase()
            }
        };
        if let Some(end) = self.contraction(fold) {
            return end;
        }
        let first = self.text.chars().next().unwrap_or_default();
        let second = first.len_utf8();
        match (self.classes.of(first), self.class_at(second)) {
            (Class::Letter, _) => self.run(second, Class::Letter),
            (Class::Number, _) => {
                let number = self.text.chars().take(digits);
                number
                    .take_while(|&digit| self.classes.of(digit) == Class::Number)
                    .map(char::len_utf8)
                    .sum()
            }
            (_, Some(Class::Letter)) if !matches!(first, '\r' | '\n') => {
                self.run(second, Class::Letter)
            }
            (Class::Other, _) => self.punctuation(second),
            (_, Some(Class::Other)) if first == ' ' => self.punctuation(second),
            (Class::Space, _) => {
                let end = self.run(second, Class::Space);
                self.text[..end]
                    .rfind(['\r', '\n'])
                    .map_or_else(|| self.spaces(end), |at| at + 1)
            }
        }
    }

    /// `'s|'t|'re|'ve|'m|'ll|'d`
    fn contraction(&self, fold: impl Fn(char) -> char) -> Option<usize> {
        let mut rest = self.text.strip_prefix('\'')?.chars();
        let first = rest.next()?;
        match (fold(first), rest.next().map(&fold)) {
            ('s' | 't' | 'm' | 'd', _) => Some(1 + first.len_utf8()),
            ('r' | 'v', Some('e')) | ('l', Some('l')) => Some(3),
            _ => None,
        }
    }

    /// `[^\s\p{L}\p{N}]*[\r\n]*`
    fn punctuation(&self, start: usize) -> usize {
        let rest = &self.text[self.run(start, Class::Other)..];
        self.text.len() - rest.trim_start_matches(['\r', '\n']).len()
    }

    /// `\s+(?!\S)|\s+` on spaces that reach to `end`: the last of several goes to the next word.
    fn spaces(&self, end: usize) -> usize {
        match self.text[..end].char_indices().next_back() {
            Some((last, _)) if last > 0 && end < self.text.len() => last,
            _ => end,
        }
    }

    fn class_at(&self, at: usize) -> Option<Class> {
        self.text[at..]
            .chars()
            .next()
            .map(|character| self.classes.of(character))
    }

    fn run(&self, start: usize, class: Class) -> usize {
        let other = self.text[start..].find(|character| self.classes.of(character) != class);
        other.map_or(self.text.len(), |length| start + length)
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn words(pattern: &Pattern, text: &str) -> Vec<String> {
        let mut words = Vec::new();
        let collect = |word: &str| {
            words.push(word.to_owned());
            Ok(())
        };
        pattern.split(text, collect).unwrap();
        words
    }

    #[test]
    fn the_scanners_agree_with_their_patterns() {
        let alphabet: Vec<_> = "   \n\r\t\u{A0}'''sSſtrevmlLd12²é𝒜.!🙂\u{301}"
            .chars()
            .collect();
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for source in [GPT2, LLAMA3, QWEN2] {
            let (scanner, regex) = (
                Pattern::new(source).unwrap(),
                Pattern::compile(source).unwrap(),
            );
            for _ in 0..2000 {
                let length = rng.random_range(0..12);
                let text: String = (0..length)
                    .map(|_| alphabet.choose(&mut rng).unwrap())
                    .collect();
                assert_eq!(words(&scanner, &text), words(&regex, &text), "{source}");
            }
        }
    }
}
