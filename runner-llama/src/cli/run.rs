//! `run`: one prompt, one answer.

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use ptero_tokenizer::Message;
use serde_json::json;

use super::args::{BackendArgs, GenerationArgs};
use super::console::{self, Stream, note};
use super::{Failure, prompt_file};
use crate::{Answer, LoadOptions, Model, Prompt, Stop};

/// The arguments of `run`.
#[derive(Args, Clone, Debug)]
#[command(group = ArgGroup::new("input").required(true))]
pub struct Run {
    /// The model, a .pte file
    file: PathBuf,
    /// The user's message
    #[arg(
        short,
        long,
        value_name = "TEXT",
        group = "input",
        allow_hyphen_values = true
    )]
    prompt: Option<String>,
    /// Read the message from a UTF-8 or UTF-16 file, or from stdin for -
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// The whole prompt as token ids, such as 1,2,3; needs no tokenizer
    #[arg(long, value_name = "IDS", group = "input", value_delimiter = ',', value_parser = token_id)]
    prompt_ids: Option<Vec<u32>>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "prompt_ids"], allow_hyphen_values = true)]
    system: Option<String>,
    /// Skip the chat template, and read special-token text as those tokens
    #[arg(long)]
    raw: bool,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Print one JSON object and stream nothing
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

fn token_id(text: &str) -> Result<u32, &'static str> {
    let id = text.trim().parse();
    id.map_err(|_| "expected whole numbers with commas between them")
}

impl Run {
    pub(super) fn run(self) -> Result<(), Failure> {
        let generation = self.generation.generation()?;
        let text = match &self.prompt_file {
            Some(path) => prompt_file::read_text(path)?,
            None => self.prompt.clone().unwrap_or_default(),
        };
        let messages;
        let prompt = match (&self.prompt_ids, &self.system) {
            (Some(ids), _) => Prompt::Ids(ids),
            (_, Some(system)) => {
                messages = [Message::system(system), Message::user(&text)];
                Prompt::Messages(&messages)
            }
            _ if self.raw => Prompt::Raw(&text),
            _ => Prompt::User(&text),
        };
        let options = LoadOptions {
            tokenizer: self.tokenizer.clone(),
            ..LoadOptions::default()
        };
        self.backend.with_model(&self.file, options, |model| {
            let uses_template = matches!(prompt, Prompt::User(_) | Prompt::Messages(_));
            self.generation.check_thinking(model, uses_template);
            if self.json {
                let answer = model.generate(prompt, &generation, |_| ControlFlow::Continue(()))?;
                return console::print_json(&to_json(model, &answer));
            }
            let mut stream = Stream::new(model.tokenizer().is_none());
            let answer = model.generate(prompt, &generation, |token| stream.push(token));
            stream.finish()?;
            summarize(model, &answer?);
            Ok(())
        })
    }
}

fn to_json(model: &Model, answer: &Answer) -> serde_json::Value {
    json!({
        "text": answer.text,
        "token_ids": answer.token_ids,
        "backend": model.backend(),
        "stop": answer.stop,
        "prompt_tokens": answer.stats.prompt_tokens,
        "prefill_tokens_per_s": answer.stats.prefill_tokens_per_s(),
        "decode_tokens_per_s": answer.stats.decode_tokens_per_s(),
    })
}

/// Reports an answer's speed on stderr, and whether the context cut it short.
pub(super) fn summarize(model: &Model, answer: &Answer) {
    if answer.stop == Stop::ContextFull {
        note(format_args!(
            "the answer ends here because the context of {} tokens is full",
            model.decoder().context_len()
        ));
    }
    let (stats, dim) = (answer.stats, anstyle::Style::new().dimmed());
    let speed = |rate: f64| match rate > 0.0 {
        true => format!(" at {rate:.1} tokens/s"),
        false => String::new(),
    };
    console::say(format_args!(
        "{dim}[{}: {} prompt tokens{}, {} new{}]{dim:#}",
        model.backend(),
        stats.prompt_tokens - stats.reused_tokens,
        speed(stats.prefill_tokens_per_s()),
        answer.token_ids.len(),
        speed(stats.decode_tokens_per_s()),
    ));
}
