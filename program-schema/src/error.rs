//! What can go wrong in reading or writing a program.

use std::io;
use std::path::PathBuf;

/// Why a program could not be read or written. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be opened or read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The program could not be written.
    #[error("cannot write {target}: {cause}{}", write_advice(cause))]
    Write {
        /// The file's path, or "the program" for a stream.
        target: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The bytes are some other kind of file.
    #[error("this is not a .pte program: it is {found}; {advice}")]
    NotAProgram {
        /// What the bytes look like.
        found: &'static str,
        /// What to do about it.
        advice: &'static str,
    },
    /// The format is one that this version does not know.
    #[error(
        "the program uses {0}, which this version of ptero cannot read; update ptero or export the model again"
    )]
    Unsupported(String),
    /// The file ends before the program does.
    #[error(
        "the file is cut short: it has {actual} bytes of at least {expected}; the download or copy did not finish, so fetch it again"
    )]
    Truncated {
        /// The least length that the file's contents call for.
        expected: u64,
        /// Its length.
        actual: u64,
    },
    /// The file contradicts itself.
    #[error("the program is damaged: {0}; download or export it again")]
    Damaged(String),
    /// The program exceeds one of the [`limits`](crate::limits).
    #[error(
        "the program exceeds a limit that no real model comes near: {0}; it is probably damaged, so download or export it again"
    )]
    Limit(String),
    /// A method breaks the format's rules.
    #[error("method `{method}` is not valid: {problem}")]
    InvalidMethod {
        /// The method's name.
        method: String,
        /// The rule that it breaks.
        problem: String,
    },
}

fn write_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; the disk is full, so free some space or write to another one"
        }
        io::ErrorKind::NotFound => "; create its folder first",
        _ => "",
    }
}
