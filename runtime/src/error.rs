//! What can go wrong in loading or running a method.

use ptero_problem::{Explain, Problem, option_set, problem};

use crate::BackendError;

/// Why a method could not be loaded or run. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// The program lacks some of its data, or its file has changed.
    #[error(transparent)]
    Program(#[from] ptero_program_schema::Error),
    /// The program has no method of that name.
    NoSuchMethod {
        /// The name that was asked for.
        name: String,
        /// The program's methods.
        available: Vec<String>,
    },
    /// The method needs a backend that was not given.
    MissingBackend {
        /// The method's name.
        method: String,
        /// The backend's id.
        backend: String,
    },
    /// The method needs operators that this runtime lacks.
    UnknownOperators {
        /// The method's name.
        method: String,
        /// Their full names.
        operators: Vec<String>,
    },
    /// The method cannot be loaded as it is.
    Load {
        /// The method's name.
        method: String,
        /// The cause and the mend.
        problem: String,
    },
    /// A backend failed.
    Backend {
        /// The method's name.
        method: String,
        /// The backend's id.
        backend: String,
        /// The backend's own error, which can be downcast.
        cause: BackendError,
    },
    /// The caller's buffers do not fit the method.
    Binding {
        /// The method's name.
        method: String,
        /// Which buffer is wrong, and how.
        problem: String,
    },
    /// An instruction outside the delegates failed.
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
    Arguments(String),
    /// An [`OwnedTensor`](crate::OwnedTensor) was made or read with the wrong shape or type.
    Tensor(String),
    /// The system has too little memory.
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Program(error) => error.problem(),
            Self::NoSuchMethod { name, available } => {
                let available = available.join(", ");
                problem!("the program has no method `{name}`; it has: {available}")
            }
            Self::MissingBackend { method, backend } => missing_backend(method, backend),
            Self::UnknownOperators { method, operators } => problem!(
                "method `{method}` needs operators that ptero does not have: ", operators.join(", ");
                "run this file with ExecuTorch's own runtime, or export the model again with `ptero export`"
            ),
            Self::Load { method, problem } => problem!("cannot load method `{method}`: {problem}"),
            Self::Backend {
                method,
                backend,
                cause,
            } => problem!("{backend} failed in method `{method}`: {cause}"),
            Self::Binding { method, problem } => {
                problem!("cannot call method `{method}`: {problem}")
            }
            Self::Instruction {
                method,
                instruction,
                name,
                problem,
            } => problem!(
                "method `{method}` failed at instruction {instruction} ({name}): {problem}"
            ),
            Self::Arguments(how) => problem!(
                "the delegate's arguments do not fit it: {how}";
                "the file is damaged, so download or export it again"
            ),
            Self::Tensor(how) => problem!(how),
            Self::OutOfMemory { bytes } => problem!(
                "cannot allocate {bytes} bytes";
                "close other programs, or use a smaller model or context"
            ),
        }
    }
}

fn missing_backend(method: &str, backend: &str) -> Problem {
    const EXECUTORCH_ONLY: [&str; 6] =
        ["vulkan", "coreml", "mps", "neuropilot", "ethos", "openvino"];
    let id = backend.to_ascii_lowercase();
    if EXECUTORCH_ONLY.iter().any(|name| id.starts_with(name)) {
        problem!(
            "method `{method}` needs the backend {backend}, which ptero does not have";
            "run this file with ExecuTorch's own runtime, or export the model again with \
             `ptero export` (with ", option_set("backend", "cpu"), " for a file that runs on any CPU)"
        )
    } else {
        problem!(
            "method `{method}` needs the backend {backend}, which this program does not provide";
            "use a runner that has it (in code, pass it to `Method::load`), or export the model \
             again with `ptero export`"
        )
    }
}
