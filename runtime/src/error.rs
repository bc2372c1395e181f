//! What can go wrong in loading or running a method.

use crate::BackendError;

/// Why a method could not be loaded or run. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program has no method of that name.
    #[error("the program has no method `{name}`; it has: {}", available.join(", "))]
    NoSuchMethod {
        /// The name that was asked for.
        name: String,
        /// The program's methods.
        available: Vec<String>,
    },
    /// The method needs a backend that was not given.
    #[error(
        "method `{method}` needs the backend {backend}, {}",
        backend_advice(backend)
    )]
    MissingBackend {
        /// The method's name.
        method: String,
        /// The backend's id.
        backend: String,
    },
    /// The method needs operators that this runtime lacks.
    #[error(
        "method `{method}` needs operators that ptero does not have: {}; run this file with \
         ExecuTorch's own runtime, or export the model again with `ptero export`",
        operators.join(", ")
    )]
    UnknownOperators {
        /// The method's name.
        method: String,
        /// Their full names.
        operators: Vec<String>,
    },
    /// The method cannot be loaded as it is.
    #[error("cannot load method `{method}`: {problem}")]
    Load {
        /// The method's name.
        method: String,
        /// The cause and the mend.
        problem: String,
    },
    /// A backend failed.
    #[error("{backend} failed in method `{method}`: {cause}")]
    Backend {
        /// The method's name.
        method: String,
        /// The backend's id.
        backend: String,
        /// The backend's own error, which can be downcast.
        cause: BackendError,
    },
    /// The caller's buffers do not fit the method.
    #[error("cannot call method `{method}`: {problem}")]
    Binding {
        /// The method's name.
        method: String,
        /// Which buffer is wrong, and how.
        problem: String,
    },
    /// An instruction outside the delegates failed.
    #[error("method `{method}` failed at instruction {instruction} ({name}): {problem}")]
    Instruction {
        /// The method's name.
        method: String,
        /// The instruction's position.
        instruction: usize,
        /// The operator's name, or the kind of instruction.
        name: String,
        /// What went wrong.
        problem: String,
    },
    /// A delegate asked for its arguments in a way that the file does not allow.
    #[error(
        "the delegate's arguments do not fit it: {0}; the file is damaged, so download or export it again"
    )]
    Arguments(String),
    /// An [`OwnedTensor`](crate::OwnedTensor) was made or read with the wrong shape or type.
    #[error("{0}")]
    Tensor(String),
    /// The system has too little memory.
    #[error(
        "cannot allocate {bytes} bytes; close other programs, or use a smaller model or context"
    )]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
}

fn backend_advice(id: &str) -> &'static str {
    const EXECUTORCH_ONLY: [&str; 7] = [
        "xnnpack",
        "vulkan",
        "coreml",
        "mps",
        "neuropilot",
        "ethos",
        "openvino",
    ];
    let id = id.to_ascii_lowercase();
    if EXECUTORCH_ONLY.iter().any(|name| id.starts_with(name)) {
        "which ptero does not have; run this file with ExecuTorch's own runtime, or export the \
         model again with `ptero export` (with the option `backend=cpu` for a file that runs on any CPU)"
    } else {
        "which this program does not provide; use a runner that has it (in code, pass it to \
         `Method::load`), or export the model again with `ptero export`"
    }
}
