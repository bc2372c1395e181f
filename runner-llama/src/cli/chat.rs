//! `chat`: a conversation in the terminal.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::args::BackendArgs;
use super::console::{self, Stream, note};
use super::generation_args::GenerationArgs;
use super::supervisor::Interrupt;
use super::{Failure, output, run, saved};
use crate::model::is_vacant;
use crate::{
    Error, ErrorKind, Generation, LoadOptions, Message, Model, Picture, Prompt, Severity, Stop,
};

const HELP: &str = "/reset starts over, /quit or Ctrl-D ends, and Ctrl-C stops an answer";
const IMAGE_HELP: &str = "/image FILE adds a picture to your next message";
const MAX_LINE_BYTES: usize = 16 << 20;

/// The arguments of `chat`.
#[derive(Args, Clone, Debug)]
pub struct Chat {
    /// The model, a .pte file or a catalog
    file: PathBuf,
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The conversation so far, as a JSON list of messages in OpenAI's form
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    messages: Option<PathBuf>,
    /// A picture in JPEG, PNG or WebP, shown before the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Go on with the conversation in this file if it exists, and save it there after each turn
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Chat {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        let mut settings = self.generation.settings(None)?;
        let mut history = run::read_history(self.system.as_deref(), self.messages.as_deref())?;
        let pictures = run::fill_places(&mut history, run::read_pictures(&self.image)?)?;
        let state = self.state.as_deref();
        state.map(output::check_folder).transpose()?;
        self.backend.check_trace([state])?;
        let options = LoadOptions {
            tokenizer: self.tokenizer.clone(),
            cache_bytes: Some(0),
            ..LoadOptions::default()
        };
        self.backend.with_model(&self.file, options, |model| {
            if !self.image.is_empty() && !model.takes_pictures() {
                return Err(Error::NoImageEncoder.into());
            }
            model.tokenizer().ok_or(Error::NoTokenizer)?;
            model.chat_template().ok_or(Error::NoChatTemplate)?;
            let is_interactive = io::stdin().is_terminal();
            if is_interactive {
                settings.use_model_sampling();
            }
            let generation = settings.generation(model, true)?;
            let mut session = Session {
                chat: self.open(model, history.unwrap_or_default(), &generation)?,
                model,
                generation,
                pictures,
                state,
                is_interactive,
            };
            session.converse()
        })
    }

    /// The saved conversation, or else a new one of the `given` messages.
    fn open(
        &self,
        model: &mut Model,
        given: Vec<Message>,
        generation: &Generation,
    ) -> Result<crate::Chat, Failure> {
        // A template may refuse a beginning that it takes with a question after it.
        let context = model.context_len();
        if let Ok(tokens) = model.count_tokens(Prompt::Messages(&given), generation)
            && !given.is_empty()
            && tokens >= context
        {
            return Err(Error::ContextExceeded { tokens, context }.into());
        }
        let Some(path) = &self.state else {
            return Ok(crate::Chat::from_messages(given));
        };
        let is_new = is_vacant(path);
        let chat = saved::open_chat(model, path, &given)?;
        if !is_new {
            let messages = chat.messages().len();
            note(format_args!(
                "restored {messages} messages from {}",
                path.display()
            ));
        }
        Ok(chat)
    }
}

struct Session<'a> {
    model: &'a mut Model,
    chat: crate::Chat,
    generation: Generation,
    /// The pictures for the next message.
    pictures: Vec<Picture>,
    state: Option<&'a Path>,
    is_interactive: bool,
}

impl Session<'_> {
    fn converse(&mut self) -> Result<(), Failure> {
        let mut input = Input::open()?;
        if self.is_interactive {
            self.help();
        }
        // A Ctrl-C that comes just after an answer has ended must not end the chat.
        let late_interrupt = self.is_interactive.then(Interrupt::catch);
        if let Some((_, cancel)) = &late_interrupt {
            self.generation.cancel = cancel.clone();
        }
        let awaits_answer = |last: &Message| last.role == "user" || last.role == "tool";
        if self.chat.messages().last().is_some_and(awaits_answer) && self.open_call().is_none() {
            self.answer(None)?;
        } else if self.state.is_some_and(is_vacant) {
            self.save()?;
        }
        while let Some(line) = input.next_line()? {
            let line = line.trim_start_matches('\u{FEFF}').trim();
            match command(line) {
                None if line.is_empty() => {}
                None => {
                    let text = line
                        .strip_prefix('/')
                        .filter(|rest| command(rest).is_some());
                    let text = text.unwrap_or(line).to_owned();
                    let pictures = std::mem::take(&mut self.pictures);
                    self.answer(run::question(Some(text), pictures))?;
                }
                Some(("quit" | "exit", "")) => break,
                Some(("help", "")) => self.help(),
                Some(("image", path)) => self.add_picture(path)?,
                Some(("reset", "")) => {
                    self.chat.reset();
                    self.pictures.clear();
                    if self.state.is_none() {
                        self.model.decoder_mut().reset();
                    }
                    self.save()?;
                    note("the conversation starts over");
                }
                Some(("tool", result)) => self.take_result(result)?,
                Some((name, _)) => console::labelled(
                    Severity::Error,
                    format_args!(
                        "unknown command `/{name}`, so this line was not sent; to send it, start \
                         it with two slashes. {HELP}"
                    ),
                ),
            }
        }
        if !self.pictures.is_empty() {
            note("no message followed the last picture, so the model has not seen it");
        }
        Ok(())
    }

    fn help(&self) {
        note(HELP);
        if self.model.takes_pictures() {
            note(IMAGE_HELP);
        }
    }

    /// A script ends at a picture that cannot be read, as its next question would be about that.
    fn add_picture(&mut self, typed: &str) -> Result<(), Failure> {
        let picture = match self.model.takes_pictures() {
            false => Err(Error::NoImageEncoder),
            true if typed.is_empty() => Err(Error::Setting(IMAGE_HELP.into())),
            true => Picture::open(typed_path(typed)).map_err(Error::from),
        };
        match picture {
            Ok(picture) => {
                let size = picture.size();
                note(format_args!(
                    "a picture of {size} pixels goes with your next message"
                ));
                self.pictures.push(picture);
            }
            Err(error) if self.is_interactive => {
                console::labelled(Severity::Error, super::explained(&error));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Answers once the last open call has its result.
    fn take_result(&mut self, result: &str) -> Result<(), Failure> {
        let Some((id, is_last)) = self.open_call() else {
            console::labelled(Severity::Error, "no tool call awaits a result");
            return Ok(());
        };
        let message = Message::tool(id, result);
        if is_last {
            return self.answer(Some(message));
        }
        self.chat.push(message);
        self.save()
    }

    /// The id of the first call that has no result yet, and whether it is the last.
    fn open_call(&self) -> Option<(String, bool)> {
        let mut messages = self.chat.messages().iter().rev().enumerate();
        let (results, caller) = messages.find(|(_, message)| message.role != "tool")?;
        let calls = caller.extra.get("tool_calls")?.as_array()?;
        let id = calls.get(results)?["id"].as_str()?;
        Some((id.into(), results + 1 == calls.len()))
    }

    fn answer(&mut self, message: Option<Message>) -> Result<(), Failure> {
        let (_interrupt, cancel) = Interrupt::catch();
        // Saving computes what the cache lacks, which Ctrl-C stops too.
        self.generation.cancel = cancel;
        let has_pictures = message.iter().flat_map(Message::pictures).next().is_some();
        let mut chat = self.chat.clone();
        message.into_iter().for_each(|message| chat.push(message));
        let mut stream = Stream::new(false);
        let answer = chat.reply(self.model, &self.generation, |token| stream.push(token));
        let printed = stream.finish();
        let answer = match answer {
            Err(error) if self.is_interactive && is_about_the_message(&error) => {
                console::labelled(Severity::Error, super::explained(&error));
                if has_pictures {
                    note("neither the message nor its pictures were kept");
                }
                return Ok(());
            }
            answer => answer?,
        };
        self.chat = chat;
        self.save()?;
        printed?;
        match answer.stop {
            Stop::Cancelled => note("the answer was stopped"),
            Stop::MaxNewTokens => note("the answer was cut at --max-new-tokens"),
            _ => {}
        }
        let context = self.model.context_len();
        let used = self
            .chat
            .count_tokens(self.model, &self.generation)?
            .min(context);
        let (percent, dim) = (100 * used / context, anstyle::Style::new().dimmed());
        console::say(format_args!(
            "{dim}[context {used}/{context}, {percent}% full]{dim:#}"
        ));
        run::conclude_answer(self.model, &answer)?;
        if !answer.tool_calls.is_empty() {
            note("give each call's result in turn, as /tool RESULT");
        }
        Ok(())
    }

    fn save(&mut self) -> Result<(), Failure> {
        let save = |path| saved::save_chat(&mut self.chat, self.model, &self.generation, path);
        self.state.map_or(Ok(()), save)
    }
}

/// Whether the chat can go on with another message.
fn is_about_the_message(error: &Error) -> bool {
    error.kind() == ErrorKind::Context || matches!(error, Error::Picture { .. })
}

/// A path as people type it, or as a terminal writes it for a file that is dropped on it: in
/// quotes, or with a backslash before each space.
fn typed_path(typed: &str) -> PathBuf {
    if Path::new(typed).exists() {
        return typed.into();
    }
    let within = |quote| typed.strip_prefix(quote)?.strip_suffix(quote);
    let mut plain = String::new();
    match within('\'').or_else(|| within('"')) {
        Some(quoted) => plain.push_str(quoted),
        None => {
            let mut characters = typed.chars();
            while let Some(character) = characters.next() {
                plain.extend(if character == '\\' {
                    characters.next()
                } else {
                    Some(character)
                });
            }
        }
    }
    match plain.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => plain.into(),
    }
}

/// The name and the argument of a line such as `/tool 12 degrees`. A path is no command.
fn command(line: &str) -> Option<(&str, &str)> {
    let rest = line.strip_prefix('/')?;
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let is_name = !name.is_empty()
        && name
            .chars()
            .all(|it| it.is_alphanumeric() || "-_?".contains(it));
    is_name.then_some((name, argument.trim_start()))
}

enum Input {
    Terminal(Box<DefaultEditor>),
    Pipe(io::StdinLock<'static>),
}

impl Input {
    fn open() -> Result<Self, Failure> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(io::stdin().lock()));
        }
        // The editor draws on the terminal itself, so a redirected stdout gets only the answers.
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let editor = DefaultEditor::with_config(config.auto_add_history(true).build());
        Ok(Self::Terminal(Box::new(editor.map_err(unreadable)?)))
    }

    fn next_line(&mut self) -> Result<Option<String>, Failure> {
        match self {
            Self::Pipe(stdin) => {
                let mut line = Vec::new();
                let read = stdin
                    .take(MAX_LINE_BYTES as u64 + 1)
                    .read_until(b'\n', &mut line);
                match read.map_err(unreadable)? {
                    0 => Ok(None),
                    1..=MAX_LINE_BYTES => String::from_utf8(line).map(Some).map_err(unreadable),
                    _ => Err(unreadable("it is over 16 MiB, which no context holds")),
                }
            }
            Self::Terminal(editor) => match editor.readline("> ") {
                Ok(line) => Ok(Some(line)),
                Err(ReadlineError::Interrupted) => Ok(Some("/help".into())),
                Err(ReadlineError::Eof) => Ok(None),
                Err(error) => Err(unreadable(error)),
            },
        }
    }
}

fn unreadable(error: impl std::fmt::Display) -> Failure {
    Failure::failed(format!("cannot read the next message: {error}"))
}
