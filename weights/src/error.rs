use std::io;
use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, problem};

/// Why a file of weights could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// The system could not read a file.
    Io { path: PathBuf, cause: io::Error },
    /// The file is something else than a checkpoint.
    WrongKindOfFile { path: PathBuf, found: Box<Problem> },
    /// The file ends too early.
    Truncated { path: PathBuf, evidence: String },
    /// The file breaks the rules of its format.
    Damaged { path: PathBuf, reason: String },
    /// An index lists a shard that is not there.
    MissingShard { index: PathBuf, shard: String },
    /// The file is valid, but needs something that this crate lacks.
    Unsupported {
        path: PathBuf,
        feature: Box<Problem>,
    },
    /// A weight is infinite or not a number.
    NotFinite {
        path: PathBuf,
        name: String,
        value: f32,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Io { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::WrongKindOfFile { path, found } => {
                found.clone().after(format!("{} is ", path.display()))
            }
            Self::Truncated { path, evidence } => {
                problem!(path.display(), " is cut short: {evidence}"; "download it again")
            }
            Self::Damaged { path, reason } => {
                problem!(path.display(), " is damaged: {reason}"; "download it again")
            }
            Self::MissingShard { index, shard } => {
                problem!(index.display(), " lists {shard}, which is not beside it"; "download it")
            }
            Self::Unsupported { path, feature } => {
                let problem = feature.clone().after("ptero does not support ");
                problem.within(path.display())
            }
            Self::NotFinite { path, name, value } => problem!(
                path.display(),
                ": the weight `{name}` holds {value}, so the checkpoint is damaged, or overflowed when it was saved"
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

    pub(crate) fn wrong_kind(path: &Path, found: impl Into<Problem>) -> Self {
        Self::WrongKindOfFile {
            path: path.into(),
            found: Box::new(found.into()),
        }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged {
            path: path.into(),
            reason: reason.to_string(),
        }
    }

    pub(crate) fn unsupported(path: &Path, feature: impl Into<Problem>) -> Self {
        Self::Unsupported {
            path: path.into(),
            feature: Box::new(feature.into()),
        }
    }
}
