//! `run`: one prompt, one answer.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use ptero_tokenizer::Message;

use super::args::BackendArgs;
use super::console::{self, Stream, note};
use super::generation_args::{GenerationArgs, read_json};
use super::{Failure, output, prompt_file, saved};
use crate::model::place_pictures;
use crate::{Answer, Error, Generation, LoadOptions, Model, Picture, Prompt, Stop, Token};

/// The arguments of `run`.
#[derive(Args, Clone, Debug)]
#[command(group = ArgGroup::new("input"))]
#[command(group = ArgGroup::new("any_input").required(true).multiple(true)
    .args(["prompt", "prompt_file", "prompt_ids", "messages", "image"]))]
#[command(group = ArgGroup::new("untemplated").multiple(true)
    .args(["raw", "prompt_ids"]).conflicts_with_all(["messages", "tools", "image"]))]
pub struct Run {
    /// The model, a .pte file or a catalog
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
    /// A picture in JPEG, PNG or WebP, shown before the message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "prompt_ids"], allow_hyphen_values = true)]
    system: Option<String>,
    /// The conversation so far, as a JSON list of messages in OpenAI's form
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    messages: Option<PathBuf>,
    /// Restore the conversation and its cache from this file if it exists, and save them to it
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Skip the chat template, and read special-token text as those tokens
    #[arg(long)]
    raw: bool,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Print one JSON object and stream nothing
    #[arg(long)]
    json: bool,
    /// Add each token's log-probability to the JSON, with those of the N likeliest tokens
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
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
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        let settings = self.generation.settings(self.logprobs)?;
        let is_templated = !self.raw && self.prompt_ids.is_none();
        prompt_file::note_typed_line_breaks("--prompt", &self.prompt);
        prompt_file::note_typed_line_breaks("--system", &self.system);
        let text = match &self.prompt_file {
            Some(path) => Some(prompt_file::read_text(path)?),
            None => self.prompt.clone(),
        };
        let mut history = read_history(self.system.as_deref(), self.messages.as_deref())?;
        let has_pictures = !self.image.is_empty();
        let pictures = fill_places(&mut history, read_pictures(&self.image)?)?;
        let state = self.state.as_deref();
        state.map(output::check_folder).transpose()?;
        (self.backend).check_trace([state, self.prompt_file.as_deref()])?;
        let options = LoadOptions {
            tokenizer: self.tokenizer.clone(),
            cache_bytes: Some(0),
            ..LoadOptions::default()
        };
        self.backend.with_model(&self.file, options, |model| {
            let generation = settings.generation(model, is_templated)?;
            let mut stream = Stream::new(model.tokenizer().is_none());
            let mut on_token = |token: Token<'_>| match self.json {
                true => ControlFlow::Continue(()),
                false => stream.push(token),
            };
            let has_messages = history.is_some() || has_pictures;
            let is_chat = is_templated && (has_messages || model.chat_template().is_some());
            let answer = match is_chat {
                true => {
                    let question = question(text, pictures);
                    self.reply(model, history, question, &generation, &mut on_token)
                }
                false => self.complete(model, text, &generation, &mut on_token),
            };
            stream.finish()?;
            let answer = answer?;
            if self.json {
                let backend = model.backend().to_string();
                return console::print_json(&WithBackend { answer, backend });
            }
            conclude_answer(model, &answer)
        })
    }

    /// Answers through the chat template, after the turns of the saved conversation.
    fn reply(
        &self,
        model: &mut Model,
        history: Option<Vec<Message>>,
        question: Option<Message>,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Failure> {
        let Some(path) = &self.state else {
            let mut messages = history.unwrap_or_default();
            messages.extend(question);
            return Ok(model.generate(Prompt::Messages(&messages), generation, on_token)?);
        };
        let given = history.unwrap_or_default();
        let mut chat = saved::open_chat(model, path, &given)?;
        match question {
            Some(question) => chat.push(question),
            None if chat.messages().len() > given.len() => {
                return Err(Failure::failed(format!(
                    "the conversation in {} already goes on after these messages; add a --prompt, \
                     or name another file",
                    path.display()
                )));
            }
            None => {}
        }
        let answer = match self.messages {
            Some(_) => chat.reply_to_all(model, generation, on_token)?,
            None => chat.reply(model, generation, on_token)?,
        };
        saved::save_chat(&mut chat, model, generation, path)?;
        Ok(answer)
    }

    /// Continues a prompt that is no conversation, so a state holds only its cache.
    fn complete(
        &self,
        model: &mut Model,
        text: Option<String>,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Failure> {
        let text = text.unwrap_or_default();
        let prompt = match &self.prompt_ids {
            Some(ids) => Prompt::Ids(ids),
            None if self.raw => Prompt::Raw(&text),
            None => Prompt::User(&text),
        };
        if let Some(path) = &self.state {
            saved::open_cache(model, path)?;
        }
        let answer = model.generate(prompt, generation, on_token)?;
        if let Some(path) = &self.state {
            saved::save_cache(model, path)?;
        }
        Ok(answer)
    }
}

/// The messages that `--system` or `--messages` gives, if either does.
pub(super) fn read_history(
    system: Option<&str>,
    file: Option<&Path>,
) -> Result<Option<Vec<Message>>, Failure> {
    let Some(path) = file else {
        return Ok(system.map(|system| vec![Message::system(system)]));
    };
    let messages = crate::messages_from_json(&read_json(path)?);
    let in_file = |error| Failure::failed(format!("{}: {error}", path.display()));
    messages.map(Some).map_err(in_file)
}

/// The files of `--image`. Their headers are checked before the model is loaded.
pub(super) fn read_pictures(paths: &[PathBuf]) -> Result<Vec<Picture>, Error> {
    paths.iter().map(|path| Ok(Picture::open(path)?)).collect()
}

/// Puts the pictures into the parts `{"type": "image"}` of `--messages`. If it has none, they are
/// returned for the next message.
pub(super) fn fill_places(
    history: &mut Option<Vec<Message>>,
    pictures: Vec<Picture>,
) -> Result<Vec<Picture>, Error> {
    let has_place = |it: &Message| it.pictures().any(|picture| picture.bytes.is_empty());
    match history {
        Some(messages) if messages.iter().any(has_place) => {
            place_pictures(messages, pictures).map(|()| Vec::new())
        }
        _ => Ok(pictures),
    }
}

/// The user's message, if there is a text or a picture for one.
pub(super) fn question(text: Option<String>, pictures: Vec<Picture>) -> Option<Message> {
    let text = text.or_else(|| pictures.first().map(|_| String::new()))?;
    let pictures = pictures.into_iter();
    Some(pictures.fold(Message::user(text), Message::with_picture))
}

/// Prints an answer's tool calls. Then reports on stderr what cut it short, and its speed.
pub(super) fn conclude_answer(model: &Model, answer: &Answer) -> Result<(), Failure> {
    answer.tool_calls.iter().try_for_each(console::print_json)?;
    match answer.dropped_turns {
        0 => {}
        1 => note("the context was full, so the oldest turn was dropped from the prompt"),
        turns => note(format_args!(
            "the context was full, so the {turns} oldest turns were dropped from the prompt"
        )),
    }
    if answer.stop == Stop::ContextFull {
        note(format_args!(
            "the answer ends here because the context of {} tokens is full",
            model.context_len()
        ));
    }
    let own_limit = model.default_generation().max_new_tokens;
    if answer.stop == Stop::MaxNewTokens && own_limit == Some(answer.token_ids.len()) {
        note("the answer was cut at the model's own limit; --max-new-tokens sets another");
    }
    if answer.stop == Stop::Repetition {
        note("the answer was cut here, because the model was stuck repeating itself");
    }
    answer.notes.iter().for_each(note);
    let (stats, dim) = (answer.stats, anstyle::Style::new().dimmed());
    let speed = |rate: f64| match rate > 0.0 {
        true => format!(" at {rate:.1} tokens/s"),
        false => String::new(),
    };
    let seconds = stats.image_encoding.as_secs_f64();
    let tiles = match stats.encoded_tiles {
        0 => String::new(),
        1 => format!("1 tile in {seconds:.1} s, "),
        tiles => format!("{tiles} tiles in {seconds:.1} s, "),
    };
    console::say(format_args!(
        "{dim}[{}: {tiles}{} prompt tokens{}, {} new{}]{dim:#}",
        model.backend(),
        stats.prompt_tokens - stats.reused_tokens,
        speed(stats.prefill_tokens_per_s()),
        answer.token_ids.len(),
        speed(stats.decode_tokens_per_s()),
    ));
    Ok(())
}

/// What `--json` prints.
#[derive(serde::Serialize)]
struct WithBackend {
    #[serde(flatten)]
    answer: Answer,
    backend: String,
}
