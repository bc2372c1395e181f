//! The crate's error type.

/// Why the backend could not start, load a blob or run it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The instruction set, the threads or the memory could not be had.
    #[error(transparent)]
    Cpu(#[from] ptero_cpu::Error),
    /// The blob has another version of the format.
    #[error(
        "the file is in CPU format {found}, and this build reads format {supported}; export it again with this version of ptero"
    )]
    Version {
        /// The blob's version.
        found: u32,
        /// This build's.
        supported: u32,
    },
    /// The blob is not as it was written.
    #[error("the file is damaged ({reason}); download or export it again")]
    Damaged {
        /// What is wrong with it.
        reason: String,
    },
    /// The graph's intermediate tensors are too large.
    #[error(
        "the graph needs {bytes} bytes of working memory, above the limit of {limit}; export it with a shorter prefill or context"
    )]
    TooLarge {
        /// What it needs.
        bytes: u64,
        /// What a delegate may have.
        limit: u64,
    },
    /// A call's buffers do not fit the graph.
    #[error("argument {index} needs {bytes} bytes at an address that is a multiple of {alignment}")]
    Argument {
        /// Its position among the inputs and outputs.
        index: usize,
        /// Its size.
        bytes: usize,
        /// The size of its elements.
        alignment: usize,
    },
    /// A gather was given an index outside its table.
    #[error("index {index} is outside a table of {rows} rows")]
    IndexOutOfRange {
        /// The index.
        index: i32,
        /// The table's length.
        rows: usize,
    },
}

impl Error {
    pub(crate) fn damaged(reason: impl Into<String>) -> Self {
        Self::Damaged {
            reason: reason.into(),
        }
    }
}
