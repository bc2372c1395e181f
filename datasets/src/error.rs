use std::io;
use std::path::PathBuf;

use ptero_problem::{Explain, Problem, problem};

/// Why a file of samples could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// The system could not read a file.
    Io { path: PathBuf, cause: io::Error },
    /// The text has more than `limit` bytes.
    TooLarge { path: PathBuf, limit: u64 },
    /// The bytes are in another encoding, or are no text at all.
    NotText { path: PathBuf, line: usize },
    /// A line of a text file holds no valid sample.
    BadSample {
        path: PathBuf,
        line: usize,
        reason: Box<Problem>,
    },
    /// A row of a Parquet file holds no valid sample.
    BadRow {
        path: PathBuf,
        row: usize,
        reason: Box<Problem>,
    },
    /// The file breaks the rules of its format.
    Damaged {
        path: PathBuf,
        format: &'static str,
        reason: String,
    },
    /// The file is in a format that is not read.
    Unsupported {
        path: PathBuf,
        what: &'static str,
        fix: &'static str,
    },
    /// A data set could not be had from the hub.
    #[error(transparent)]
    Hub(#[from] ptero_hub::Error),
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Io { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::TooLarge { path, limit } => {
                let mebibytes = limit >> 20;
                problem!(
                    path.display(),
                    " is larger than {mebibytes} MiB, the limit for such a file"
                )
            }
            Self::NotText { path, line } => problem!(
                path.display(), ": line {line} is not UTF-8, nor UTF-16 with a byte order mark";
                "save it as UTF-8"
            ),
            Self::BadSample { path, line, reason } => {
                (reason.clone()).within(format_args!("{}, line {line}", path.display()))
            }
            Self::BadRow { path, row, reason } => {
                (reason.clone()).within(format_args!("{}, row {row}", path.display()))
            }
            Self::Damaged {
                path,
                format,
                reason,
            } => problem!(
                "cannot read ", path.display(), " as {format} ({reason})";
                "check that it is complete, or save it as JSON Lines"
            ),
            Self::Unsupported { path, what, fix } => problem!(path.display(), " is {what}"; *fix),
            Self::Hub(error) => error.problem(),
        }
    }
}
