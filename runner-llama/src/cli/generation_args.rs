//! The options that say how an answer is produced.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::Value;

use super::console::note;
use super::{Failure, prompt_file};
use crate::{Constraint, Generation, Model, Sampling, ToolChoice};

/// How an answer is produced.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Generation")]
pub(super) struct GenerationArgs {
    /// The longest answer [default: until a stop token or a full context]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// Start from the model's own sampling settings, as `chat` does in a terminal [default: greedy]
    #[arg(long)]
    model_sampling: bool,
    /// 0 always takes the best token; more gives more variety
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K best tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the best tokens that together hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Draw from the tokens that have at least this share of the best one's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, makes the tokens of the prompt and the answer less likely
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Take this from the logit of each token that is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Take this from a token's logit for each time that it is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Above 0, ends an answer that keeps repeating itself
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    loop_penalty: Option<f32>,
    /// Add to a token's logit, such as 42=-100; may be repeated
    #[arg(long, value_name = "ID=X", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE", group = "constraint")]
    json_schema: Option<PathBuf>,
    /// Hold the answer to any JSON object
    #[arg(long, group = "constraint")]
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
    tools: Option<PathBuf>,
    /// auto, none, required, or the name of the tool to call [default: auto]
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    tool_choice: Option<String>,
    /// Whether a model such as Qwen3 reasons before it answers [default: the template's choice]
    #[arg(long)]
    thinking: Option<Switch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse = |(id, bias): (&str, &str)| id.parse().ok().zip(bias.parse().ok());
    (text.split_once('=').and_then(parse)).ok_or("expected a token id, = and a number")
}

impl GenerationArgs {
    /// Reads the files and checks the values, which needs no model.
    pub fn generation(&self) -> Result<Generation, Failure> {
        let mut generation = Generation {
            max_new_tokens: self.max_new_tokens,
            sampling: self.sampling_over(Sampling::default()),
            logit_bias: self.logit_bias.clone(),
            stop_strings: self.stop.clone(),
            separate_reasoning: true,
            ..Generation::default()
        };
        generation.template.enable_thinking = self.thinking.map(|it| it == Switch::On);
        generation.constraint = match (&self.json_schema, &self.regex) {
            (Some(path), _) => Some(Constraint::JsonSchema(read_json(path)?)),
            (_, Some(regex)) => Some(Constraint::Regex(regex.clone())),
            _ => self.json_object.then_some(Constraint::JsonObject),
        };
        if let Some(path) = &self.tools {
            let Value::Array(tools) = read_json(path)? else {
                let problem = format!("{} must hold a JSON list of tools", path.display());
                return Err(Failure::failed(problem));
            };
            generation.template.tools = tools;
        }
        generation.tool_choice = (self.tool_choice.as_deref()).map_or(ToolChoice::Auto, Into::into);
        generation.check()?;
        Ok(generation)
    }

    /// Puts the model's own sampling under the flags, if that is asked for or `is_default`, and
    /// notes the flags that can have no effect.
    pub fn fit(&self, generation: &mut Generation, model: &Model, is_default: bool) {
        if self.model_sampling || is_default {
            generation.sampling = self.sampling_over(model.default_generation().sampling);
        }
        if generation.sampling.temperature == 0.0 {
            if self.top_k.is_some() || self.top_p.is_some() || self.seed.is_some() {
                note("--top-k, --top-p and --seed have no effect without a --temperature above 0");
            }
            if self.min_p.is_some() {
                note("--min-p has no effect without a --temperature above 0");
            }
        }
    }

    /// Says so if `--thinking` cannot change the prompt.
    pub fn check_thinking(&self, model: &Model, uses_template: bool) {
        let template = model.chat_template().filter(|_| uses_template);
        let reads_it = template.is_some_and(|it| it.config().template.contains("enable_thinking"));
        if self.thinking.is_some() && !reads_it {
            note("--thinking has no effect, as no chat template with that switch is in use");
        }
    }

    fn sampling_over(&self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(base.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            loop_penalty: self.loop_penalty.unwrap_or(base.loop_penalty),
            seed: self.seed,
        }
    }
}

pub(super) fn read_json(path: &Path) -> Result<Value, Failure> {
    serde_json::from_str(&prompt_file::read_text(path)?)
        .map_err(|error| Failure::failed(format!("{} is not JSON: {error}", path.display())))
}
