//! The crate's error type.

use ptero_problem::{Explain, Problem, problem};

/// Why the backend could not start, load a blob or run it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// The instruction set, the threads or the memory could not be had.
    #[error(transparent)]
    Cpu(#[from] ptero_cpu::Error),
    /// The weights are not in the program.
    #[error(transparent)]
    Data(#[from] ptero_runtime::schema::Error),
    /// The graph has nodes or types that this backend lacks.
    Unsupported(Vec<String>),
    /// The blob has another version of the format.
    Version(String),
    /// The blob contradicts itself or its program.
    Damaged(String),
    /// A call's shapes or buffers do not fit the graph.
    Arguments(String),
    /// The graph's intermediate tensors are too large.
    TooLarge {
        /// What it needs.
        bytes: u64,
        /// What a delegate may have.
        limit: u64,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Cpu(error) => error.problem(),
            Self::Data(error) => error.problem(),
            Self::Unsupported(names) => problem!(
                "ptero does not have ", names.join(", ");
                "run this file with ExecuTorch's own runtime"
            ),
            Self::Version(found) => problem!(
                "an XNNPACK graph is in the format `{found}`, and ptero reads `XN01`";
                "export the model again with ExecuTorch 0.5 to 1.6"
            ),
            Self::Damaged(how) => problem!(
                "an XNNPACK graph is damaged ({how})";
                "download or export the file again"
            ),
            Self::Arguments(how) => problem!("the arguments do not fit an XNNPACK graph: {how}"),
            Self::TooLarge { bytes, limit } => problem!(
                "an XNNPACK graph needs {bytes} bytes of working memory, above the limit of {limit}";
                "export the model with a smaller `max_seq_length`"
            ),
        }
    }
}

impl Error {
    pub(crate) fn damaged(reason: impl Into<String>) -> Self {
        Self::Damaged(reason.into())
    }
}
