//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Report, checkpoint, text};

/// Why an export or an evaluation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option cannot be honoured.
    #[error("{0}")]
    Option(String),
    /// A recipe is not valid.
    #[error("{origin} is no valid recipe (`ptero recipe 16a4w` prints one): {}", reason.trim_end())]
    #[non_exhaustive]
    Recipe {
        /// Its file.
        origin: String,
        /// What is wrong.
        reason: String,
    },
    /// The quantized model is too far from the float one, so no program was written.
    #[error("{}", .0.rejection())]
    Rejected(Box<Report>),
    /// The files or texts given do not go together.
    #[error("{0}")]
    Mismatch(String),
    /// A disk is too small for the export.
    #[error(
        "the export needs about {} of disk space in {}, and {} is free; make room, or {mend}",
        crate::size_text(*needed), folder.display(), crate::size_text(*free)
    )]
    #[non_exhaustive]
    DiskSpace {
        /// Where.
        folder: PathBuf,
        /// The bytes needed.
        needed: u64,
        /// The bytes free.
        free: u64,
        /// How to use another disk.
        mend: &'static str,
    },
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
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
    #[error("{doing} failed: {reason}")]
    #[non_exhaustive]
    Npu {
        /// The step.
        doing: String,
        /// What is known of the cause.
        reason: String,
    },
    /// The model could not be found or read.
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    /// A text file could not be read.
    #[error(transparent)]
    Text(#[from] text::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Tokenizer(#[from] ptero_tokenizer::Error),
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
    /// A program could not be run.
    #[error(transparent)]
    Runner(#[from] ptero_runner_llama::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.to_owned(),
            cause,
        }
    }
}
