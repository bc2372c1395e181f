//! The native command that is being put together.

use std::fmt::Display;

use ptero_export_llama::Soc;
use ptero_runner_llama::cli::Failure;

pub(super) const RECIPE_COUNTS: &str = "the recipe's calibration_tokens says how much is read; `ptero recipe 16a4w` prints one to edit";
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
    /// Those values of `--calibration` that are data sets on the hub.
    pub data_sets: Vec<String>,
    /// Whether the user chose the output, and so what it may replace.
    pub names_output: bool,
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

    /// Calibrates on the tasks of lm-eval that are plain data sets, which is `wikitext` alone.
    pub fn tasks(&mut self, flag: &str, tasks: &[String]) {
        for task in tasks {
            match task.as_str() {
                "wikitext" => self.data_set(task),
                _ => self.without_effect(
                    &[&format!("{task} in {flag}")],
                    "ptero knows only the task wikitext; `ptero export --calibration` takes any data set",
                ),
            }
        }
    }

    pub fn data_set(&mut self, id: &str) {
        if !self.data_sets.iter().any(|known| known == id) {
            self.option("--calibration", id);
            self.data_sets.push(id.into());
        }
    }

    /// Takes out a data set, and the option that names it.
    pub fn drop_data_set(&mut self, id: &str) {
        if let Some(at) = self
            .words
            .windows(2)
            .position(|it| it == ["--calibration", id])
        {
            self.words.drain(at..at + 2);
        }
    }

    /// Refuses what the chip rules out, which `--dry-run` would not come to otherwise.
    pub fn check_chip(&self) -> Result<(), Failure> {
        let value = |name| Some(self.words.windows(2).find(|it| it[0] == name)?[1].as_str());
        let Some(name) = value("--soc").filter(|&name| name != "auto") else {
            return Ok(());
        };
        let soc = Soc::named(name).map_err(Failure::usage)?;
        match value("--recipe") == Some("fp16") && !soc.supports_fp16() {
            true => Err(Failure::failed(format!(
                "{soc} has no fp16; quantize the model with a recipe such as 16a4w or 16a8w"
            ))),
            false => Ok(()),
        }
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
