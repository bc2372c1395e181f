//! The options that say how an answer is produced.

use std::ops::Not;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use ptero_problem::{option, text};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::console::note;
use super::{Failure, prompt_file, with_flags};
use crate::{Error, Generation, Model};

// A field serializes as the request's setting of the same name. `settings` converts the skipped ones.
/// How an answer is produced.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Generation")]
pub(super) struct GenerationArgs {
    /// The longest answer [default: the model's own limit, or a full context]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// The shortest answer
    #[arg(long, value_name = "N")]
    min_new_tokens: Option<usize>,
    /// The most tiles that a picture is cut into; fewer are faster and show less [default: the model's]
    #[arg(long, value_name = "N")]
    max_tiles: Option<usize>,
    /// Start from the model's own sampling settings, as `chat` does in a terminal [default: greedy]
    #[arg(long)]
    #[serde(skip)]
    model_sampling: bool,
    /// 0 always takes the best token; more gives more variety
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = number)]
    temperature: Option<f64>,
    /// Draw from the K best tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the best tokens that together hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = share)]
    top_p: Option<f64>,
    /// Draw from the tokens that have at least this share of the best one's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = number)]
    min_p: Option<f64>,
    /// Above 1, makes the tokens of the prompt and the answer less likely
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number)]
    repetition_penalty: Option<f64>,
    /// Take this from the logit of each token that is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number)]
    presence_penalty: Option<f64>,
    /// Take this from a token's logit for each time that it is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number)]
    frequency_penalty: Option<f64>,
    /// Above 0, makes an answer that repeats itself more likely to end
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number)]
    loop_penalty: Option<f64>,
    /// Add to a token's logit, such as 42=-100; may be repeated
    #[arg(long, value_name = "ID=X", value_parser = bias)]
    #[serde(skip)]
    logit_bias: Vec<(String, Value)>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Option<Vec<String>>,
    /// End the answer at any of these tokens too, such as 7,8
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    stop_token_ids: Option<Vec<u32>>,
    /// Go on past the model's stop tokens, and through exact cycles
    #[arg(long)]
    #[serde(skip_serializing_if = "Not::not")]
    ignore_eos: bool,
    /// Whether special tokens are left out of the text [default: true]
    #[arg(long, value_name = "BOOL")]
    skip_special_tokens: Option<bool>,
    /// Hold the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE", group = "constraint")]
    #[serde(skip)]
    json_schema: Option<PathBuf>,
    /// Hold the answer to any JSON object
    #[arg(long, group = "constraint")]
    #[serde(skip)]
    json_object: bool,
    /// Hold the answer to a regular expression
    #[arg(
        long,
        value_name = "REGEX",
        group = "constraint",
        allow_hyphen_values = true
    )]
    regex: Option<String>,
    /// Offer the tools in this file, a JSON list in OpenAI's form
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    tools: Option<PathBuf>,
    /// auto, none, required, or the name of the tool to call [default: auto]
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    tool_choice: Option<String>,
    /// Whether a model such as Qwen3 reasons before it answers [default: the template's choice]
    #[arg(long)]
    #[serde(skip)]
    thinking: Option<Switch>,
    /// Continue the last of --messages, and open no new turn
    #[arg(long, requires = "messages")]
    #[serde(skip_serializing_if = "Not::not")]
    continue_final_message: bool,
    /// How much such a model reasons: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

fn bias(text: &str) -> Result<(String, Value), &'static str> {
    const EXPECTED: &str = "expected a token id, = and a number or -inf";
    let (id, bias) = text.split_once('=').ok_or(EXPECTED)?;
    let bias = match bias.parse() {
        Ok(f64::NEG_INFINITY) => "-inf".into(),
        _ => number(bias).or(Err(EXPECTED))?.into(),
    };
    Ok((id.into(), bias))
}

fn number(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|it: &f64| it.is_finite());
    number.ok_or("expected a number")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = number(text).ok().filter(|&it| it > 0.0);
    share.ok_or("expected a number above 0 and at most 1")
}

/// The flags as a request's settings.
pub(super) struct Settings(Map<String, Value>);

impl GenerationArgs {
    /// Reads the files and checks the values, which needs no model.
    pub fn settings(&self, logprobs: Option<usize>) -> Result<Settings, Failure> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_json).transpose();
        let tools = read(&self.tools)?;
        if let (Some(path), Some(tools)) = (&self.tools, &tools)
            && !tools.is_array()
        {
            let problem = format!("{} must hold a JSON list of tools", path.display());
            return Err(Failure::failed(problem));
        }
        let schema = read(&self.json_schema)?;
        if let (Some(path), Some(Value::Null)) = (&self.json_schema, &schema) {
            let problem = format!("{} must hold a JSON schema", path.display());
            return Err(Failure::failed(problem));
        }
        let converted = [
            ("tools", json!(tools)),
            ("json_schema", json!(schema)),
            ("logprobs", json!(logprobs)),
            ("thinking", json!(self.thinking.map(|it| it == Switch::On))),
            ("logit_bias", self.logit_bias.iter().cloned().collect()),
            (
                "response_format",
                json!(self.json_object.then(|| json!({"type": "json_object"}))),
            ),
        ];
        let mut settings = json!(self).as_object().cloned().unwrap_or_default();
        settings.extend(converted.map(|(name, value)| (name.to_owned(), value)));
        Generation::default().update(&settings).map_err(as_flag)?;
        settings.insert("model_sampling".into(), self.model_sampling.into());
        Ok(Settings(settings))
    }
}

impl Settings {
    /// Starts from the model's own sampling, even without `--model-sampling`.
    pub fn use_model_sampling(&mut self) {
        self.0.insert("model_sampling".into(), true.into());
    }

    /// The settings over the model's defaults. This prints a note for each that has no effect.
    pub fn generation(&self, model: &Model, is_templated: bool) -> Result<Generation, Failure> {
        let mut generation = match is_templated {
            true => model.generation(&self.0)?,
            false => model.raw_generation(&self.0)?,
        };
        for text in generation.notes.drain(..) {
            note(with_flags(&text));
        }
        Ok(generation)
    }
}

fn as_flag(error: Error) -> Failure {
    match error {
        Error::Field { name, problem } => Failure::usage(with_flags(&text![
            "cannot use ",
            option(&name),
            ": {problem}"
        ])),
        error => error.into(),
    }
}

pub(super) fn read_json(path: &Path) -> Result<Value, Failure> {
    serde_json::from_str(&prompt_file::read_text(path)?)
        .map_err(|error| Failure::failed(format!("{} is not JSON: {error}", path.display())))
}
