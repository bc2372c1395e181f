//! What can go wrong in reading or writing a program.

use std::io;
use std::path::PathBuf;

use ptero_problem::{Explain, Problem, option, problem};

/// Why a program could not be read or written. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// A file could not be opened or read.
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The program could not be written.
    Write {
        /// The file's path, or "the program" for a stream.
        target: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The bytes are some other kind of file.
    NotAProgram {
        /// What the bytes look like.
        found: &'static str,
        /// What to do about it.
        advice: &'static str,
    },
    /// The format is one that this version does not know.
    Unsupported(String),
    /// The file ends before the program does.
    Truncated {
        /// The least length that the file's contents call for.
        expected: u64,
        /// Its length.
        actual: u64,
    },
    /// The file contradicts itself, or does not match its checksums.
    Damaged(String),
    /// The file was changed in place after it was opened.
    Changed {
        /// The file.
        path: PathBuf,
    },
    /// A `.ptd` file cannot be used.
    DataFile {
        /// The file.
        path: PathBuf,
        /// Why not.
        reason: String,
    },
    /// Weights are neither in the program nor in one of its `.ptd` files.
    MissingData {
        /// Their key.
        key: String,
        /// How many `.ptd` files were searched.
        data_files: usize,
    },
    /// The program exceeds one of the [`limits`](crate::limits).
    Limit(String),
    /// A method breaks the format's rules.
    InvalidMethod {
        /// The method's name.
        method: String,
        /// The rule that it breaks.
        problem: String,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Read { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::Write { target, cause } => match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => problem!(
                    "cannot write {target}: {cause}";
                    "the disk is full, so free some space or write to another one"
                ),
                io::ErrorKind::NotFound => {
                    problem!("cannot write {target}: {cause}"; "create its folder first")
                }
                _ => problem!("cannot write {target}: {cause}"),
            },
            Self::NotAProgram { found, advice } => {
                problem!("this is not a .pte program: it is {found}"; *advice)
            }
            Self::Unsupported(what) => problem!(
                "the program uses {what}, which this version of ptero cannot read";
                "update ptero or export the model again"
            ),
            Self::Truncated { expected, actual } => problem!(
                "the file is cut short: it has {actual} bytes of at least {expected}";
                "the download or copy did not finish, so fetch it again"
            ),
            Self::Damaged(how) => {
                problem!("the program is damaged: {how}"; "download or export it again")
            }
            Self::Changed { path } => problem!(
                path.display(), " was overwritten or cut short while it was in use";
                "load it again, and to replace a file that is in use, rename the new one over it"
            ),
            Self::DataFile { path, reason } => problem!(
                "cannot take weights from ", path.display(), ": {reason}";
                "use a whole copy of the .ptd file that was exported with the program"
            ),
            Self::MissingData { key, data_files: 0 } => problem!(
                "the program's weights, such as `{key}`, are kept in a separate .ptd file";
                "name it with ", option("data")
            ),
            Self::MissingData { key, .. } => problem!(
                "the weights `{key}` are neither in the program nor in the .ptd files given";
                "name each .ptd file that was exported with it, with ", option("data")
            ),
            Self::Limit(limit) => problem!(
                "the program exceeds a limit that no real model comes near: {limit}";
                "it is probably damaged, so download or export it again"
            ),
            Self::InvalidMethod { method, problem } => {
                problem!("method `{method}` is not valid: {problem}")
            }
        }
    }
}
