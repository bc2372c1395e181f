//! The backend as the runtime sees it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ptero_cpu::{Isa, Options, Processor};
use ptero_runtime::{Backend, BackendError, Call, Delegate, DelegateRequest};

use crate::machine::{Machine, Workspace};
use crate::packed::Packer;
use crate::plan::Plan;
use crate::{BACKEND_ID, Error, blob};

/// Runs the delegates that ExecuTorch exported for XNNPACK.
///
/// All of them, and all clones of the backend, share one set of threads and one workspace, and
/// take turns on them. Weights that several delegates use are packed once.
#[derive(Clone)]
pub struct XnnpackBackend {
    shared: Arc<Shared>,
    memory_limit: u64,
}

struct Shared {
    processor: Processor,
    packer: Packer,
    workspace: Mutex<Workspace>,
}

impl Shared {
    fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl XnnpackBackend {
    /// Starts the threads. They sleep while there is no work.
    pub fn new(options: Options) -> Result<Self, Error> {
        let processor = Processor::new(options)?;
        let shared = Shared {
            packer: Packer::new(processor.clone()),
            processor,
            workspace: Mutex::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            memory_limit: 8 << 30,
        })
    }

    /// Sets the most bytes that the tensors within one delegate may need. The default is 8 GiB.
    #[must_use]
    pub fn with_memory_limit(self, memory_limit: u64) -> Self {
        Self {
            memory_limit,
            ..self
        }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.shared.processor.cpu().isa()
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.shared.processor.pool().threads()
    }
}

impl fmt::Debug for XnnpackBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "XnnpackBackend({:?})", self.shared.processor)
    }
}

impl Backend for XnnpackBackend {
    fn id(&self) -> &str {
        BACKEND_ID
    }

    fn missing_operators(&self, blob: &[u8]) -> Vec<String> {
        // Loading a blob that cannot be read says what is wrong with it.
        blob::decode(blob)
            .map(|graph| graph.missing)
            .unwrap_or_default()
    }

    fn processor(&self) -> Option<&Processor> {
        Some(&self.shared.processor)
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        let graph = blob::decode(&request.blob)?;
        if !graph.missing.is_empty() {
            return Err(Error::Unsupported(graph.missing).into());
        }
        let plan = Plan::new(&graph, request, &self.shared.packer)?;
        let examples = graph.values.iter().map(|value| value.shape).collect();
        let machine = Machine::new(
            plan,
            examples,
            self.memory_limit,
            &mut self.shared.workspace(),
        )?;
        Ok(Box::new(XnnpackDelegate {
            machine,
            shared: self.shared.clone(),
        }))
    }
}

struct XnnpackDelegate {
    machine: Machine,
    shared: Arc<Shared>,
}

impl Delegate for XnnpackDelegate {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        self.machine
            .run(call, &self.shared.processor, &mut self.shared.workspace())
    }
}
