use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, problem};

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a tokenizer or a chat template could not be loaded or used.
///
/// Each message is complete: it includes its cause, so there is no `source` to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// A file could not be read.
    Io {
        path: PathBuf,
        cause: std::io::Error,
    },
    /// Another error, with the file that it was found in.
    InFile { path: PathBuf, cause: Box<Error> },
    /// The file is the stand-in that Git keeps for a large file.
    LfsPointer,
    /// The file is a web page.
    HtmlPage,
    /// The content matches none of the supported formats.
    UnknownFormat,
    /// The file breaks the rules of its format.
    Malformed { what: &'static str, reason: String },
    /// The file is valid but needs something that this crate does not implement.
    Unsupported { feature: String },
    /// An input is over one of the limits in [`crate::limits`].
    Limit { what: &'static str, limit: usize },
    /// The tokenizer's own regular expression gave up on a text.
    Split { reason: String },
    /// The tokenizer belongs to another model.
    VocabularyMismatch { tokenizer: usize, model: usize },
    /// No built-in chat template has this name.
    UnknownTemplate { name: String, known: String },
    /// A chat template did not compile, raised an exception, or ran into a limit.
    Template { reason: String },
    /// The bytes are in another encoding, or are no text at all.
    NotText { line: usize },
    /// The chat format needs a token that was added without resizing the model.
    NoEmbedding {
        token: String,
        id: u32,
        model: usize,
    },
    /// A chat template has no content.
    EmptyTemplate,
    /// A picture's URL does not hold the picture.
    PictureUrl { reason: &'static str },
    /// The prompt does not have one place for each of the conversation's pictures.
    PicturePlaces { pictures: usize, places: usize },
    /// The caller stopped the rendering of a chat template.
    Cancelled,
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Io { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::InFile { path, cause } => cause.problem().within(path.display()),
            Self::LfsPointer => problem!(
                "this is a Git LFS pointer, not the file itself";
                "fetch it with `git lfs pull`"
            ),
            Self::HtmlPage => problem!(
                "this is an HTML page, probably a login or error page saved by a failed download";
                "download the raw file again"
            ),
            Self::UnknownFormat => problem!(
                "this is not a tokenizer";
                "give a tokenizer.json, a tiktoken or SentencePiece tokenizer.model, or a tokenizer.bin"
            ),
            Self::Malformed { what, reason } => problem!(
                "invalid {what}: {reason}";
                "check that this is the right file and that it is complete"
            ),
            Self::Unsupported { feature } => problem!("{feature} is not supported"),
            Self::Limit { what, limit } => problem!("{what} is over the limit of {limit}"),
            Self::Split { reason } => {
                problem!("the tokenizer's split pattern failed on this text: {reason}")
            }
            Self::VocabularyMismatch { tokenizer, model } => problem!(
                "the tokenizer has {tokenizer} tokens but the model has a vocabulary of {model}";
                "use the tokenizer that came with the model"
            ),
            Self::UnknownTemplate { name, known } => {
                problem!("there is no built-in chat template `{name}`"; "choose one of {known}")
            }
            Self::Template { reason } => problem!("chat template: {reason}"),
            Self::NotText { line } => problem!(
                "line {line} is not UTF-8, nor UTF-16 with a byte order mark";
                "save it as UTF-8"
            ),
            Self::NoEmbedding { token, id, model } => problem!(
                "the chat format uses the token {token} ({id}), but the model has only {model} embeddings";
                "resize them and train again, or use the tokenizer files that came with the model"
            ),
            Self::PictureUrl { reason } => problem!(
                "a picture's URL {reason}";
                "send the file itself, as in `data:image/jpeg;base64,...`"
            ),
            Self::PicturePlaces { pictures, places } => problem!(
                "the conversation has {pictures} pictures, and the prompt has a place for {places}";
                "put pictures in a user's message, for a model that takes them"
            ),
            Self::Cancelled => problem!("the rendering of the chat template was cancelled"),
            Self::EmptyTemplate => problem!(
                "the chat template is empty";
                "restore it, or delete it for a model that does not chat"
            ),
        }
    }
}

impl Error {
    pub(crate) fn malformed(what: &'static str, reason: impl ToString) -> Self {
        Self::Malformed {
            what,
            reason: reason.to_string(),
        }
    }

    pub(crate) fn unsupported(feature: impl Into<String>) -> Self {
        Self::Unsupported {
            feature: feature.into(),
        }
    }

    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self::InFile {
            path: path.to_owned(),
            cause: Box::new(self),
        }
    }
}
