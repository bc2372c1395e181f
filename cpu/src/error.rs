//! The crate's error type.

use ptero_problem::{Explain, Problem, problem};

use crate::Isa;
use crate::pool::Pool;

/// Why an instruction set, threads or memory could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// The options name an instruction set that this CPU lacks.
    MissingIsa {
        /// The one asked for.
        isa: Isa,
    },
    /// The variable `PTERO_ISA` names no instruction set of this CPU.
    UnknownIsa {
        /// Its value.
        name: String,
    },
    /// The options ask for no threads, or for too many.
    ThreadCount {
        /// The number asked for.
        threads: usize,
    },
    /// The system refused a thread.
    Spawn(std::io::Error),
    /// The system refused memory.
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::MissingIsa { isa } => {
                problem!("this CPU has no {isa}"; "its best instruction set is ", Isa::best().to_string())
            }
            Self::UnknownIsa { name } => {
                let names: Vec<_> = Isa::available().map(|isa| isa.to_string()).collect();
                problem!("PTERO_ISA is `{name}`"; "unset it, or give one of ", names.join(", "))
            }
            Self::ThreadCount { threads } => {
                problem!("cannot run on {threads} threads"; "choose 1 to ", Pool::MAX_THREADS.to_string())
            }
            Self::Spawn(cause) => problem!("cannot start a thread ({cause})"; "try fewer threads"),
            Self::OutOfMemory { bytes } => problem!(
                "cannot allocate {bytes} bytes";
                "free some memory or use a smaller model"
            ),
        }
    }
}
