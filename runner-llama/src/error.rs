//! The crate's error type.

use std::path::PathBuf;

use ptero_problem::{Explain, Problem, Text, option, option_set, problem, text};
use ptero_runtime::schema::Error as ProgramError;
use ptero_tokenizer::Error as TokenizerError;

use crate::{Finding, ManifestError, StateError};

/// Why a model could not be loaded or run. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// The file is not a readable program.
    Program {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: ProgramError,
    },
    /// The file's manifest cannot be read.
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// The program has none of the methods of a language model.
    NoLanguageModel {
        /// The first few methods that it has.
        methods: Vec<String>,
    },
    /// A method is not called in any known way.
    Contract {
        /// The method's name.
        method: String,
        /// What does not fit.
        problem: String,
    },
    /// The file holds another kind of model than the call needs, or one that cannot be called.
    WrongModel(Problem),
    /// The checks before loading found that the file cannot run here.
    CannotRun {
        /// Each reason, with its fix.
        findings: Vec<Finding>,
    },
    /// An NPU file could not be loaded, and it names a twin for the CPU.
    TryTwin {
        /// Why it could not.
        cause: Box<Error>,
        /// Where the twin should be: beside the file.
        twin: PathBuf,
    },
    /// A method could not be loaded or run.
    #[error(transparent)]
    Runtime(#[from] ptero_runtime::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Tokenizer(#[from] ptero_tokenizer::Error),
    /// There is no memory for the cache or the logits.
    Allocation {
        /// The size asked for.
        bytes: u64,
        /// Why not.
        cause: String,
    },
    /// Text was given, and nothing can encode it.
    NoTokenizer,
    /// A conversation was given, and nothing can lay it out.
    NoChatTemplate,
    /// There is no token to run.
    EmptyPrompt,
    /// The tokens do not fit the context.
    ContextExceeded {
        /// The tokens, earlier ones included.
        tokens: usize,
        /// The most that fit.
        context: usize,
    },
    /// A text to embed, or a document with its query, has more tokens than the model takes.
    TextTooLong {
        /// Which of the texts it is, counted from 0.
        index: usize,
        /// Its tokens, with the prompt and the special ones.
        tokens: usize,
        /// The most that the model takes.
        max_tokens: usize,
    },
    /// An option does not suit this model.
    Option {
        /// The option's name.
        name: &'static str,
        /// Why not.
        problem: Problem,
    },
    /// A picture cannot be read.
    Picture {
        /// Which of the prompt's pictures, counted from 1.
        number: Option<usize>,
        /// Why not.
        cause: ptero_picture::Error,
    },
    /// A picture was given, and the file has nothing to read it with.
    NoImageEncoder,
    /// The prompt does not fit the context with its pictures.
    PictureDoesNotFit {
        /// The prompt's tokens.
        tokens: usize,
        /// How many of them the pictures take.
        picture_tokens: usize,
        /// The most that fit.
        context: usize,
        /// The most tiles for each picture that leave room for an answer, if any number does.
        max_tiles: Option<usize>,
        /// The prompt's tokens with so many tiles, or else with one.
        tokens_then: usize,
    },
    /// A token id is outside the vocabulary.
    UnknownToken {
        /// The id.
        id: u32,
        /// The vocabulary's size.
        vocab: usize,
    },
    /// A setting is out of its range.
    Setting(String),
    /// A field of some JSON is unknown, or has a value that cannot be used.
    Field {
        /// The field's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A schema or a regular expression is wrong, or asks for what cannot be enforced.
    Constraint(String),
    /// A keyword of a JSON schema cannot be enforced, or an answer is not valid under it.
    Schema(Problem),
    /// [`Cancel`](crate::Cancel) stopped a step. An answer tells of it by its `stop` instead.
    Cancelled,
    /// A saved state cannot be written or restored.
    State {
        /// The state's file.
        path: PathBuf,
        /// Why not.
        cause: StateError,
    },
}

/// Whose fault an [`Error`] is. Each interface has a status or an exception for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The model's file is missing or damaged, or lacks what the call needs.
    File,
    /// The file cannot run here, or the backend failed.
    Device,
    /// The prompt does not fit the context.
    Context,
    /// A setting, an option or a message cannot be used.
    Option,
    /// A schema or a regular expression is wrong, or cannot be enforced.
    Schema,
    /// A saved state cannot be written or restored.
    State,
    /// Anything else.
    Other,
}

impl From<ptero_picture::Error> for Error {
    fn from(cause: ptero_picture::Error) -> Self {
        let number = None;
        Self::Picture { number, cause }
    }
}

impl Error {
    pub(crate) fn in_picture(index: usize, cause: ptero_picture::Error) -> Self {
        let number = Some(index + 1);
        Self::Picture { number, cause }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Program { .. }
            | Self::Manifest(_)
            | Self::NoLanguageModel { .. }
            | Self::Contract { .. }
            | Self::WrongModel(_)
            | Self::NoTokenizer
            | Self::NoChatTemplate => ErrorKind::File,
            Self::CannotRun { .. } | Self::Runtime(_) | Self::Allocation { .. } => {
                ErrorKind::Device
            }
            Self::TryTwin { cause, .. } => cause.kind(),
            Self::ContextExceeded { .. } | Self::PictureDoesNotFit { .. } => ErrorKind::Context,
            Self::TextTooLong { .. } => ErrorKind::Context,
            Self::EmptyPrompt
            | Self::Option { .. }
            | Self::Picture { .. }
            | Self::NoImageEncoder
            | Self::Tokenizer(
                TokenizerError::PictureUrl { .. } | TokenizerError::PicturePlaces { .. },
            )
            | Self::UnknownToken { .. }
            | Self::Setting(_)
            | Self::Field { .. } => ErrorKind::Option,
            Self::Constraint(_) | Self::Schema(_) => ErrorKind::Schema,
            Self::State { .. } => ErrorKind::State,
            Self::Tokenizer(_) | Self::Cancelled => ErrorKind::Other,
        }
    }
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Program {
                cause: cause @ ProgramError::Read { .. },
                ..
            } => cause.problem(),
            Self::Program { path, cause } => cause.problem().within(path.display()),
            Self::Manifest(error) => error.problem(),
            Self::NoLanguageModel { methods } => problem!(
                "this program is no language model: it has no `kv_forward`, `prefill_forward` or \
                 `forward`, only [", methods.join(", "), "]";
                "`inspect` shows what it holds"
            ),
            Self::Contract { method, problem } => problem!(
                "method `{method}` is not called like a language model that ptero knows: {problem}";
                "export the model with `ptero export`"
            ),
            Self::CannotRun { findings } => match findings.as_slice() {
                [only] => only.problem(),
                several => {
                    let lines = several.iter().map(|finding| finding.problem().message());
                    Problem::new(Text::join(lines, "\n"))
                }
            },
            Self::TryTwin { cause, twin } => {
                let mut problem = cause.problem();
                let twin = text!["\nThe same model runs on the CPU from ", twin_hint(twin)];
                problem
                    .fix
                    .as_mut()
                    .unwrap_or(&mut problem.cause)
                    .push(twin);
                problem
            }
            Self::Runtime(error) => runtime_problem(error),
            Self::Tokenizer(error) => error.problem(),
            Self::Allocation { bytes, cause } => problem!(
                "cannot allocate {bytes} bytes for the model's inputs and outputs: {cause}"
            ),
            Self::NoTokenizer => problem!(
                "the file holds no tokenizer";
                "name the model's with ", option("tokenizer"),
                ", or give the prompt as token ids with ", option("prompt_ids")
            ),
            Self::NoChatTemplate => problem!(
                "the model has no chat template, so it takes no system prompt and holds no conversation";
                "give it a plain prompt to continue, or use the model's instruction-tuned variant"
            ),
            Self::EmptyPrompt => problem!("the prompt is empty"; "give it at least one token"),
            Self::ContextExceeded { tokens, context } => problem!(
                "the prompt has {tokens} tokens and the file's context holds {context}";
                "shorten the prompt, or export the model with a longer context (", option("context"), ")"
            ),
            Self::TextTooLong {
                index,
                tokens,
                max_tokens,
            } => problem!(
                "the text at index {index} comes to {tokens} tokens and the model takes {max_tokens}";
                "split it, or have its end cut off with ", option("truncate")
            ),
            Self::WrongModel(problem) | Self::Option { problem, .. } => problem.clone(),
            Self::Picture { number, cause } => match number {
                Some(number) => cause.problem().within(format_args!("picture {number}")),
                None => cause.problem(),
            },
            Self::NoImageEncoder => problem!(
                "the file holds no image encoder, so the model cannot see pictures";
                "leave the picture out, or export a model that takes pictures, such as \
                 HuggingFaceTB/SmolVLM-256M-Instruct"
            ),
            Self::PictureDoesNotFit {
                tokens,
                picture_tokens,
                context,
                max_tiles,
                tokens_then,
            } => {
                let fix = match max_tiles {
                    Some(tiles) => text![
                        "give ",
                        option_set("max_tiles", tiles),
                        ", with which it has {tokens_then}"
                    ],
                    None => text![
                        "with one tile for each picture it still has {tokens_then}, so give fewer \
                         pictures or less text"
                    ],
                };
                problem!(
                    "the prompt has {tokens} tokens, {picture_tokens} of them for pictures, and the \
                     file's context holds {context} with the answer";
                    fix, ", or export the model with a longer context (", option("context"), ")"
                )
            }
            Self::UnknownToken { id, vocab } => problem!(
                "token id {id} is outside the model's vocabulary";
                "ids must be below {vocab}"
            ),
            Self::Setting(problem) => problem!(problem),
            Self::Field { name, problem } => problem!("cannot use `{name}`: {problem}"),
            Self::Constraint(problem) => {
                problem!("cannot hold the answer to this schema or regular expression: {problem}")
            }
            Self::Schema(problem) => problem
                .clone()
                .within("cannot hold the answer to this schema"),
            Self::Cancelled => problem!("the request was cancelled"),
            Self::State { path, cause } => cause.problem().within(path.display()),
        }
    }
}

fn twin_hint(twin: &std::path::Path) -> String {
    if twin.is_file() {
        twin.display().to_string()
    } else {
        format!("{}, which the export wrote; copy it here", twin.display())
    }
}

/// The runtime holds a backend's error without knowing its type, and so without its fix.
fn runtime_problem(error: &ptero_runtime::Error) -> Problem {
    if let ptero_runtime::Error::Backend {
        method,
        backend,
        cause,
    } = error
    {
        let qnn = cause.downcast_ref().map(ptero_backend_qnn::Error::problem);
        let xnnpack = || {
            cause
                .downcast_ref()
                .map(ptero_backend_xnnpack::Error::problem)
        };
        if let Some(problem) = qnn.or_else(xnnpack) {
            return problem.within(format_args!("{backend} failed in method `{method}`"));
        }
    }
    error.problem()
}
