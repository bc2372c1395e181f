use std::io;
use std::path::PathBuf;

/// Why a text or calibration file could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is larger than {} MiB, the limit for such a file", path.display(), limit >> 20)]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{}: {reason}", path.display())]
    Encoding { path: PathBuf, reason: String },
    #[error("{}, line {line}: {reason}", path.display())]
    BadSample {
        path: PathBuf,
        line: usize,
        reason: String,
    },
    #[error("{}, row {row}: {reason}", path.display())]
    BadRow {
        path: PathBuf,
        row: usize,
        reason: String,
    },
    #[error("cannot read {} as {format} ({reason}); check that it is complete, or save it as JSON Lines", path.display())]
    Damaged {
        path: PathBuf,
        format: &'static str,
        reason: String,
    },
    #[error("{} is {what}; {fix}", path.display())]
    Unsupported {
        path: PathBuf,
        what: &'static str,
        fix: &'static str,
    },
    #[error(transparent)]
    Hub(#[from] crate::hub::Error),
}
