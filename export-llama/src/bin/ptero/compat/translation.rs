//! The native command that is being put together.

use std::fmt::Display;

pub(super) const NO_DATA_SETS: &str =
    "ptero downloads no data set, and calibrates on its built-in text instead";
pub(super) const RECIPE_DECIDES: &str =
    "the recipe decides that; `ptero recipe 16a4w` prints one to edit";
pub(super) const NO_TRAINING: &str = "ptero quantizes float weights, and does not train";
pub(super) const NO_ATTENTION_SINK: &str =
    "the context is fixed; `ptero chat` drops the oldest turns when it fills";
const DEFAULT_SOC: &str = "SM8650";

/// The arguments of `ptero export`, and what the user must know of how they came about.
#[derive(Debug, Default)]
pub(super) struct Translation {
    pub words: Vec<String>,
    pub notes: Vec<String>,
}

impl Translation {
    pub fn model(&mut self, model: String) {
        let prefix = if model.starts_with('-') { "./" } else { "" };
        self.words.insert(0, format!("{prefix}{model}"));
    }

    pub fn option(&mut self, name: &str, value: impl Display) {
        match value.to_string() {
            value if value.starts_with('-') => self.words.push(format!("{name}={value}")),
            value => self.words.extend([name.into(), value]),
        }
    }

    pub fn optional(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.option(name, value);
        }
    }

    pub fn switch(&mut self, name: &str, is_on: bool) {
        if is_on && !self.words.iter().any(|word| word == name) {
            self.words.push(name.into());
        }
    }

    pub fn soc(&mut self, given: Option<String>) {
        if given.is_none() {
            self.note(format_args!(
                "there is no --soc_model, so the file is for {DEFAULT_SOC}, ExecuTorch's default"
            ));
        }
        self.option("--soc", given.as_deref().unwrap_or(DEFAULT_SOC));
    }

    /// Upstream's 0 leaves the model whole. Here it leaves the choice to the chip's limits.
    pub fn shards(&mut self, count: Option<u32>) {
        self.optional("--shards", count.filter(|&count| count > 0));
    }

    pub fn note(&mut self, text: impl Display) {
        self.notes.push(text.to_string());
    }

    pub fn without_effect(&mut self, flags: &[&str], reason: impl Display) {
        match flags {
            [] => {}
            [flag] => self.note(format_args!("{flag} has no effect: {reason}")),
            [flags @ .., last] => self.note(format_args!(
                "{} and {last} have no effect: {reason}",
                flags.join(", ")
            )),
        }
    }
}

/// The words as one would type them in a POSIX shell.
pub(super) fn shell_line(words: &[String]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./,=@:+".contains(c);
    let quote = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}
