use std::io;
use std::path::{Path, PathBuf};

use crate::{hub, text};

/// Why a model could not be found or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Text(#[from] text::Error),
    #[error(transparent)]
    Hub(#[from] hub::Error),
    #[error(
        "`{model}` is no file or folder, nor a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    NoSuchModel { model: String },
    #[error("{place} has no {wanted}")]
    MissingFile { place: String, wanted: String },
    #[error("{} is {found}", path.display())]
    WrongKindOfFile { path: PathBuf, found: &'static str },
    #[error("{} is cut short: {evidence}; download it again", path.display())]
    Truncated { path: PathBuf, evidence: String },
    #[error("{} is damaged: {reason}; download it again", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{}: {reason}", path.display())]
    BadConfig { path: PathBuf, reason: String },
    #[error("{}: ptero does not support {feature}", path.display())]
    Unsupported { path: PathBuf, feature: String },
    #[error("{} {reason}; check that {} belongs to these weights", weights.display(), config.display())]
    Mismatch {
        weights: PathBuf,
        config: PathBuf,
        reason: String,
    },
    #[error("{}: the weight `{name}` holds {value}; the checkpoint is damaged, or overflowed when it was saved", path.display())]
    NotFinite {
        path: PathBuf,
        name: String,
        value: f32,
    },
}

impl Error {
    pub(super) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io {
            path: path.into(),
            cause,
        }
    }

    pub(super) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged {
            path: path.into(),
            reason: reason.to_string(),
        }
    }

    pub(super) fn unsupported(path: &Path, feature: impl Into<String>) -> Self {
        Self::Unsupported {
            path: path.into(),
            feature: feature.into(),
        }
    }
}
