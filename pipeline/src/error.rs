//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, Text, problem};

use crate::event::size_text;
use crate::report::Report;

/// Why an export failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// An option cannot be honoured.
    Option(Problem),
    /// A recipe is not valid.
    #[non_exhaustive]
    Recipe {
        /// Its file.
        origin: String,
        /// What is wrong.
        reason: String,
    },
    /// A quantized network is too far from the float one, so no program was written.
    Rejected(Box<Report>),
    /// The things given do not go together.
    Mismatch(Problem),
    /// A disk is too small for the export.
    #[non_exhaustive]
    DiskSpace {
        /// Where.
        folder: PathBuf,
        /// The bytes needed.
        needed: u64,
        /// The bytes free.
        free: u64,
        /// How to use another disk.
        fix: Text,
    },
    /// A file could not be read or written.
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Qualcomm's compiler or emulator failed.
    #[non_exhaustive]
    Npu {
        /// The step.
        doing: String,
        /// What is known of the cause.
        reason: String,
        /// What may help.
        fix: Option<Text>,
    },
    /// A graph could not be built, run or lowered.
    #[error(transparent)]
    Graph(#[from] ptero_exir::Error),
    /// A graph could not be quantized.
    #[error(transparent)]
    Quantizer(#[from] ptero_quantizer::Error),
    /// Qualcomm's SDK could not be found or used.
    #[error(transparent)]
    Qnn(#[from] ptero_backend_qnn::Error),
    /// A program could not be read or written.
    #[error(transparent)]
    Program(#[from] ptero_runtime::schema::Error),
    /// A method could not be run.
    #[error(transparent)]
    Runtime(#[from] ptero_runtime::Error),
    /// The runner of a kind of network failed.
    #[error(transparent)]
    Runner(#[from] ptero_runner_llama::Error),
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Option(problem) | Self::Mismatch(problem) => problem.clone(),
            Self::Recipe { origin, reason } => problem!(
                "{origin} is no valid recipe (`ptero recipe 16a4w` prints one): ",
                reason.trim_end()
            ),
            Self::Rejected(report) => report.rejection(),
            Self::DiskSpace {
                folder,
                needed,
                free,
                fix,
            } => problem!(
                "the export needs about ", size_text(*needed), " of disk space in ",
                folder.display(), ", and ", size_text(*free), " is free";
                "make room, or ", fix
            ),
            Self::Io {
                action,
                path,
                cause,
            } => problem!("cannot {action} ", path.display(), ": {cause}"),
            Self::Npu { doing, reason, fix } => {
                let mut problem = problem!("{doing} failed: {reason}");
                problem.fix.clone_from(fix);
                problem
            }
            Self::Graph(error) => problem!("{error}"),
            Self::Quantizer(error) => problem!("{error}"),
            Self::Qnn(error) => error.problem(),
            Self::Program(error) => error.problem(),
            Self::Runtime(error) => error.problem(),
            Self::Runner(error) => error.problem(),
        }
    }
}

impl Error {
    /// For `map_err`: trying to `action` the file at `path` failed.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.to_owned(),
            cause,
        }
    }
}
