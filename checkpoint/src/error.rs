use std::io;
use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, problem};

/// Why a model could not be found or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// The system could not read a file.
    Io { path: PathBuf, cause: io::Error },
    /// A file of weights could not be read.
    #[error(transparent)]
    Weights(#[from] ptero_weights::Error),
    /// A file could not be had from the hub.
    #[error(transparent)]
    Hub(#[from] ptero_hub::Error),
    /// The tokenizer or its settings could not be read.
    #[error(transparent)]
    Tokenizer(#[from] ptero_tokenizer::Error),
    /// The name is neither a path nor an id.
    NoSuchModel { model: String },
    /// The model's folder or repository lacks a file.
    MissingFile { place: String, wanted: Box<Problem> },
    /// A file of the model says something that cannot be.
    BadConfig { path: PathBuf, reason: Box<Problem> },
    /// The model is valid, but needs something that ptero lacks.
    Unsupported {
        path: PathBuf,
        feature: Box<Problem>,
    },
    /// The weights are quantized, as the named setting says.
    Quantized { path: PathBuf, setting: String },
    /// The weights do not fit the configuration.
    Mismatch {
        weights: PathBuf,
        config: PathBuf,
        reason: String,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Io { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::Weights(error) => error.problem(),
            Self::Hub(error) => error.problem(),
            Self::Tokenizer(error) => error.problem(),
            Self::Quantized { path, setting } => problem!(
                path.display(), ": ptero does not support quantized checkpoints ({setting})";
                "use the model's float weights"
            ),
            Self::NoSuchModel { model } => problem!(
                "`{model}` is no file or folder, nor a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            ),
            Self::MissingFile { place, wanted } => wanted.clone().after(format!("{place} has no ")),
            Self::BadConfig { path, reason } => reason.clone().within(path.display()),
            Self::Unsupported { path, feature } => {
                let problem = feature.clone().after("ptero does not support ");
                problem.within(path.display())
            }
            Self::Mismatch {
                weights,
                config,
                reason,
            } => problem!(
                weights.display(), " {reason}";
                "check that ", config.display(), " belongs to these weights"
            ),
        }
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io {
            path: path.into(),
            cause,
        }
    }

    pub(crate) fn bad_config(path: &Path, reason: impl Into<Problem>) -> Self {
        Self::BadConfig {
            path: path.into(),
            reason: Box::new(reason.into()),
        }
    }

    pub(crate) fn unsupported(path: &Path, feature: impl Into<Problem>) -> Self {
        Self::Unsupported {
            path: path.into(),
            feature: Box::new(feature.into()),
        }
    }
}
