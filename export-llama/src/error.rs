//! The crate's error type.

use ptero_pipeline::Report;
use ptero_problem::{Explain, Problem};

/// Why an export or an evaluation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// An option cannot be honoured.
    Option(Problem),
    /// The quantized model is too far from the float one, so no program was written.
    Rejected(Box<Report>),
    /// The files or texts given do not go together.
    Mismatch(Problem),
    /// The model could not be found or read.
    #[error(transparent)]
    Checkpoint(#[from] ptero_checkpoint::Error),
    /// A program from `torch.export` could not be imported.
    #[error(transparent)]
    Import(#[from] ptero_pt2::Error),
    /// A file of samples or a data set could not be read.
    #[error(transparent)]
    Text(#[from] ptero_datasets::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Tokenizer(#[from] ptero_tokenizer::Error),
    /// A program could not be run.
    #[error(transparent)]
    Runner(#[from] ptero_runner_llama::Error),
    /// Any other failure to quantize, compile or write.
    #[error(transparent)]
    Pipeline(ptero_pipeline::Error),
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Option(problem) | Self::Mismatch(problem) => problem.clone(),
            Self::Rejected(report) => report.rejection(),
            Self::Checkpoint(error) => error.problem(),
            Self::Import(error) => error.problem(),
            Self::Text(error) => error.problem(),
            Self::Tokenizer(error) => error.problem(),
            Self::Runner(error) => error.problem(),
            Self::Pipeline(error) => error.problem(),
        }
    }
}

impl From<ptero_pipeline::Error> for Error {
    fn from(error: ptero_pipeline::Error) -> Self {
        match error {
            ptero_pipeline::Error::Option(problem) => Self::Option(problem),
            ptero_pipeline::Error::Rejected(report) => Self::Rejected(report),
            ptero_pipeline::Error::Mismatch(problem) => Self::Mismatch(problem),
            ptero_pipeline::Error::Runner(error) => Self::Runner(error),
            other => Self::Pipeline(other),
        }
    }
}

impl From<ptero_exir::Error> for Error {
    fn from(error: ptero_exir::Error) -> Self {
        Self::Pipeline(error.into())
    }
}

impl From<ptero_backend_qnn::Error> for Error {
    fn from(error: ptero_backend_qnn::Error) -> Self {
        Self::Pipeline(error.into())
    }
}

/// For what fails while the pipeline calls the decoder back.
impl From<Error> for ptero_pipeline::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Option(problem) => Self::Option(problem),
            Error::Rejected(report) => Self::Rejected(report),
            Error::Runner(error) => Self::Runner(error),
            Error::Pipeline(error) => error,
            other => Self::Mismatch(other.problem()),
        }
    }
}
