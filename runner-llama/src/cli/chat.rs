//! `chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::args::{BackendArgs, GenerationArgs};
use super::console::{self, Stream, note};
use super::supervisor::Interrupt;
use super::{Failure, run};
use crate::{Error, Generation, LoadOptions, Model, Severity, Stop};

const HELP: &str = "/reset starts over, /quit or Ctrl-D ends, and Ctrl-C stops an answer";

/// The arguments of `chat`.
#[derive(Args, Clone, Debug)]
pub struct Chat {
    /// The model, a .pte file
    file: PathBuf,
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Chat {
    pub(super) fn run(self) -> Result<(), Failure> {
        let generation = self.generation.generation()?;
        let options = LoadOptions {
            tokenizer: self.tokenizer.clone(),
            ..LoadOptions::default()
        };
        self.backend.with_model(&self.file, options, |model| {
            model.tokenizer().ok_or(Error::NoTokenizer)?;
            model.chat_template().ok_or(Error::NoChatTemplate)?;
            self.generation.check_thinking(model, true);
            converse(model, crate::Chat::new(self.system.as_deref()), &generation)
        })
    }
}

fn converse(
    model: &mut Model,
    mut chat: crate::Chat,
    generation: &Generation,
) -> Result<(), Failure> {
    let mut input = Input::open()?;
    let interactive = matches!(input, Input::Terminal(_));
    if interactive {
        note(HELP);
    }
    // A terminal signals the supervisor too, whose copy can arrive after the answer has stopped.
    let _late_interrupt = interactive.then(Interrupt::catch);
    while let Some(line) = input.next_line()? {
        match line.trim_start_matches('\u{FEFF}').trim() {
            "" => {}
            "/quit" | "/exit" => break,
            "/help" => note(HELP),
            "/reset" => {
                chat.reset();
                model.decoder_mut().reset();
                note("the conversation starts over");
            }
            message => {
                let (_interrupt, cancel) = Interrupt::catch();
                let generation = &Generation {
                    cancel,
                    ..generation.clone()
                };
                let mut stream = Stream::new(false);
                let answer = chat.send(model, message, generation, |token| stream.push(token));
                stream.finish()?;
                let answer = match answer {
                    Err(error @ Error::ContextExceeded { .. }) if interactive => {
                        console::labelled(Severity::Error, error);
                        continue;
                    }
                    answer => answer?,
                };
                if answer.stop == Stop::Cancelled {
                    note("the answer was stopped");
                }
                match answer.dropped_turns {
                    0 => {}
                    1 => note("the context was full, so the oldest turn was dropped"),
                    turns => note(format_args!(
                        "the context was full, so the {turns} oldest turns were dropped"
                    )),
                }
                run::summarize(model, &answer);
            }
        }
    }
    Ok(())
}

enum Input {
    Terminal(Box<DefaultEditor>),
    Pipe(io::Lines<io::StdinLock<'static>>),
}

impl Input {
    fn open() -> Result<Self, Failure> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(io::stdin().lines()));
        }
        // The editor draws on the terminal itself, so a redirected stdout gets only the answers.
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let editor = DefaultEditor::with_config(config.auto_add_history(true).build());
        Ok(Self::Terminal(Box::new(editor.map_err(unreadable)?)))
    }

    fn next_line(&mut self) -> Result<Option<String>, Failure> {
        match self {
            Self::Pipe(lines) => lines.next().transpose().map_err(unreadable),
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
