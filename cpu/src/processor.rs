//! An instruction set together with the threads that run it.

use std::fmt;
use std::sync::Arc;

use crate::pool::{Pool, default_threads};
use crate::{Cpu, Error, Isa};

/// How kernels run on the CPU. No option changes a result.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The number of threads, the caller's included. By default, one for each usable core
    /// that is not one of a phone's little ones.
    pub threads: Option<usize>,
    /// The instruction set. By default, the one that the variable `PTERO_ISA` names, or else
    /// [`Isa::best`].
    pub isa: Option<Isa>,
}

impl Options {
    /// Sets [`threads`](Self::threads).
    #[must_use]
    pub fn with_threads(self, threads: impl Into<Option<usize>>) -> Self {
        let threads = threads.into();
        Self { threads, ..self }
    }

    /// Sets [`isa`](Self::isa).
    #[must_use]
    pub fn with_isa(self, isa: impl Into<Option<Isa>>) -> Self {
        let isa = isa.into();
        Self { isa, ..self }
    }
}

/// An instruction set and threads. Clones share the threads and take turns on them.
#[derive(Clone)]
pub struct Processor {
    cpu: Cpu,
    pool: Arc<Pool>,
}

impl Processor {
    /// Starts the threads. They sleep while there is no work.
    pub fn new(options: Options) -> Result<Self, Error> {
        let isa = options.isa.map_or_else(Isa::from_env, Ok)?;
        let cpu = Cpu::new(isa).ok_or(Error::MissingIsa { isa })?;
        let threads = options
            .threads
            .unwrap_or_else(|| default_threads().min(Pool::MAX_THREADS));
        let pool = Arc::new(Pool::new(threads)?);
        Ok(Self { cpu, pool })
    }

    /// The best instruction set, on the caller's thread alone.
    pub fn single_threaded() -> Self {
        let options = Options::default().with_threads(1).with_isa(Isa::best());
        Self::new(options).expect("no thread is started, and the instruction set was detected")
    }

    /// The instruction set.
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The threads.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} threads", self.cpu.isa(), self.pool.threads())
    }
}
