//! The scripts that a model can read, each with text to calibrate on and text to check on.

use std::collections::BTreeMap;

use ptero_datasets::Sample;
use ptero_tokenizer::Tokenizer;
use unicode_script::{Script as Unicode, UnicodeScript};

use crate::error::Error;
use crate::float::after;
use crate::language::Language;
use crate::text;

/// With fewer tokens of its own, a script is only spelt in bytes.
const LEAST_TOKENS: usize = 12;
/// The tokens of each script that every range has seen.
const COVER_TOKENS: usize = 32;
const COVER_BYTE_TOKENS: usize = 16;
/// The most of the built-in calibration that is not in English.
const LARGEST_SHARE: f64 = 0.4;
/// The share that a script gets for the root of its count of tokens.
const SHARE_PER_WEIGHT: f64 = 1.0 / 600.0;
/// A vocabulary with so many tokens beyond ASCII was made for many languages.
const MULTILINGUAL_TOKENS: usize = 3000;
/// There a script counts as having at least so many. One that is spelt letter by letter has few
/// tokens of its own, and needs many for a sentence.
const LEAST_COUNTED_TOKENS: usize = 324;

pub(crate) struct Script {
    pub name: String,
    /// How many of the vocabulary's tokens are in it.
    tokens: usize,
    /// Its first text without a whole chat template, which would fill a short cover.
    beginning: Vec<u32>,
    calibration: Vec<Vec<u32>>,
    pub held_out: Vec<Vec<u32>>,
    /// Whether its texts are real ones, and not runs of the vocabulary's tokens.
    is_written: bool,
}

impl Script {
    /// Each script with built-in text, since bytes can spell any, and each other one of which the
    /// vocabulary has tokens.
    pub fn all(language: &Language) -> Result<Vec<Self>, Error> {
        let mut vocabulary = tokens_by_script(&language.tokenizer);
        let opening = language.opening()?;
        let encode_one = |sample: &Sample| language.encode(sample).map(|ids| after(&opening, &ids));
        let encode = |samples: &[Sample]| -> Result<Vec<_>, Error> {
            samples.iter().map(encode_one).collect()
        };
        let mut scripts = Vec::new();
        for text in text::builtin_scripts() {
            scripts.push(Self {
                name: text.name.into(),
                tokens: vocabulary.remove(text.name).map_or(0, |ids| ids.len()),
                beginning: encode_one(&Sample::Text(text.calibration[0].plain_text()))?,
                calibration: encode(&text.calibration)?,
                held_out: encode(&text.held_out)?,
                is_written: true,
            });
        }
        vocabulary.retain(|_, ids| ids.len() >= LEAST_TOKENS);
        for (name, ids) in vocabulary {
            let stride = 2 * ids.len().div_ceil(2 * COVER_BYTE_TOKENS);
            let run = |start: usize| {
                let tokens = ids[start..].iter().step_by(stride).copied();
                Vec::from_iter(opening.iter().copied().chain(tokens))
            };
            scripts.push(Self {
                name,
                tokens: ids.len(),
                beginning: run(0),
                calibration: Vec::new(),
                held_out: vec![run(1)],
                is_written: false,
            });
        }
        Ok(scripts)
    }

    /// Whether the tokenizer was made for it, and there is real text in it.
    pub fn is_known(&self) -> bool {
        self.is_written && self.tokens >= LEAST_TOKENS
    }

    /// A few tokens, so that no range is taken without this script.
    pub fn cover(&self) -> Vec<u32> {
        let length = match self.is_known() {
            true => COVER_TOKENS,
            false => COVER_BYTE_TOKENS,
        };
        self.beginning[..self.beginning.len().min(length)].to_vec()
    }

    /// Its claim on the calibration. The root keeps one large script from crowding out the rest.
    fn weight(&self, least_tokens: usize) -> f64 {
        let root = (self.tokens.max(least_tokens) as f64).sqrt();
        match self.name.as_str() {
            _ if !self.is_known() => 0.0,
            // Most words of these languages have no accent, and so are not counted.
            "latin" => 2.0 * root,
            _ => root,
        }
    }
}

/// The scripts' part of a calibration of `tokens`, ordered so that any prefix is a fair mix.
pub(super) fn mix(scripts: &[Script], tokens: usize) -> Vec<Vec<u32>> {
    let least = match scripts.iter().map(|it| it.tokens).sum() {
        MULTILINGUAL_TOKENS.. => LEAST_COUNTED_TOKENS,
        _ => 0,
    };
    let weights: f64 = scripts.iter().map(|it| it.weight(least)).sum();
    let share_per_weight = SHARE_PER_WEIGHT.min(LARGEST_SHARE / weights);
    let mut placed = Vec::new();
    for script in scripts {
        let quota = (tokens as f64 * share_per_weight * script.weight(least)) as usize;
        let mut used = 0;
        for text in &script.calibration {
            let kept = &text[..text.len().min(quota - used)];
            if kept.len() < COVER_BYTE_TOKENS {
                break;
            }
            let middle = used + kept.len() / 2;
            placed.push((middle as f64 / quota as f64, kept.to_vec()));
            used += kept.len();
        }
    }
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    placed.into_iter().map(|(_, text)| text).collect()
}

fn tokens_by_script(tokenizer: &Tokenizer) -> BTreeMap<String, Vec<u32>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for id in (0..tokenizer.vocab_size() as u32).filter(|&id| !tokenizer.is_special(id)) {
        let pieces = tokenizer.token_bytes(id).unwrap_or_default().utf8_chunks();
        let mut characters = pieces.flat_map(|piece| piece.valid().chars());
        if let Some(character) = characters.find(|it| !it.is_ascii()) {
            found
                .entry(name_of(character.script()))
                .or_default()
                .push(id);
        }
    }
    found
}

fn name_of(script: Unicode) -> String {
    match script {
        Unicode::Han | Unicode::Bopomofo => "chinese".into(),
        Unicode::Hiragana | Unicode::Katakana => "japanese".into(),
        Unicode::Hangul => "korean".into(),
        Unicode::Common | Unicode::Inherited | Unicode::Unknown => "symbols".into(),
        other => other.full_name().to_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_text_is_in_the_script_that_it_names() {
        for text in text::builtin_scripts() {
            for sample in text.calibration.iter().chain(&text.held_out) {
                let words = sample.plain_text();
                let mut names = words.chars().map(|it| name_of(it.script()));
                assert!(
                    names.any(|name| name == text.name),
                    "{}: {words}",
                    text.name
                );
            }
        }
    }

    #[test]
    fn scripts_share_the_calibration_by_their_part_of_the_vocabulary() {
        let script = |id: u32, tokens| Script {
            name: id.to_string(),
            tokens,
            beginning: vec![id; 100],
            calibration: vec![vec![id; 100]; 50],
            held_out: Vec::new(),
            is_written: true,
        };
        let count = |texts: &[Vec<u32>], id| texts.concat().iter().filter(|&&it| it == id).count();
        let few = mix(&[script(0, 900), script(1, 100), script(2, 3)], 12_000);
        assert_eq!([0, 1, 2].map(|id| count(&few, id)), [600, 200, 0]);
        assert!(count(&few[..3], 1) > 0);
        let many = mix(&[script(0, 90_000), script(1, 10_000)], 10_000);
        assert_eq!([0, 1].map(|id| count(&many, id)), [3000, 1000]);
        let spelt = mix(&[script(0, 3600), script(1, 50)], 12_000);
        assert_eq!([0, 1].map(|id| count(&spelt, id)), [1200, 360]);
    }
}
