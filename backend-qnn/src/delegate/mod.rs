//! The runtime's backend.

mod binding;
#[cfg(all(test, feature = "export", target_os = "linux"))]
mod device_tests;
mod graph;
mod loader;
mod prepared;
pub mod recovery;
mod residence;
mod shared_memory;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use graph::GraphDelegate;
use loader::Loader;
use ptero_runtime::{Backend, BackendError, Buffer, Delegate, DelegateRequest};
use shared_memory::SharedMemory;

use crate::api::{RpcAllocator, logcat};
use crate::{BACKEND_ID, Performance, diagnostics};

/// Longer than any gap between the calls of one answer.
const IDLE_TIME: Duration = Duration::from_millis(300);

/// Runs QNN delegates: on the NPU, or on x86 on Qualcomm's emulator.
///
/// Making one does nothing; the libraries are found and loaded, into this process, along with the
/// first delegate. The NPU's clocks are released whenever it has been idle for 300 ms, and the NPU
/// itself when the last method is dropped. A call [survives a restart](recovery) of the DSP.
pub struct QnnBackend {
    loader: Loader,
    use_shared_buffers: bool,
    one_context_at_a_time: bool,
    shared: OnceLock<Option<Arc<SharedMemory>>>,
}

impl Default for QnnBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl QnnBackend {
    /// A backend that [finds](crate::Sdk::find) the SDK by itself.
    pub fn new() -> Self {
        let backend = Self {
            loader: Loader {
                sdk: None,
                cache: None,
                performance: None,
                idle_time: IDLE_TIME,
                warn: Arc::new(|_| {}),
                state: Arc::default(),
            },
            use_shared_buffers: true,
            one_context_at_a_time: false,
            shared: OnceLock::new(),
        };
        backend.with_warnings(diagnostics::warn)
    }

    /// Uses the SDK in this folder.
    #[must_use]
    pub fn with_sdk(mut self, path: impl Into<PathBuf>) -> Self {
        self.loader.sdk = Some(path.into());
        self
    }

    /// Keeps the binaries of graphs that are prepared on the device in this folder. The default is
    /// `prepared` in the [cache](crate::cache_dir), or on Android in the temporary folder.
    #[must_use]
    pub fn with_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.loader.cache = Some(folder.into());
        self
    }

    /// Votes for these clocks, not for those that the file names (as a rule, burst).
    #[must_use]
    pub fn with_performance(mut self, performance: Performance) -> Self {
        self.loader.performance = Some(performance);
        self
    }

    /// Whether [`Backend::allocate`] gives memory that the NPU shares. On a device it does by default.
    #[must_use]
    pub fn with_shared_buffers(mut self, use_shared_buffers: bool) -> Self {
        self.use_shared_buffers = use_shared_buffers;
        self
    }

    /// Whether each delegate loads its context for every call and frees it afterwards. A sharded
    /// file then needs only the memory of its largest shard, and is far too slow for chat.
    #[must_use]
    pub fn with_one_context_at_a_time(mut self, one_context_at_a_time: bool) -> Self {
        self.one_context_at_a_time = one_context_at_a_time;
        self
    }

    /// Sends warnings, such as a fall-back to plain memory, to `warn` instead of
    /// [`diagnostics::warn`]. On Android they go to logcat too.
    #[must_use]
    pub fn with_warnings(mut self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.loader.warn = Arc::new(move |warning| {
            logcat::warn(warning);
            warn(warning);
        });
        self
    }

    fn shared_memory(&self) -> Option<&Arc<SharedMemory>> {
        let has_dsp = !cfg!(target_arch = "x86_64");
        let open = || {
            Arc::new(SharedMemory::new(
                RpcAllocator::open(),
                self.loader.warn.clone(),
            ))
        };
        self.shared
            .get_or_init(|| (self.use_shared_buffers && has_dsp).then(open))
            .as_ref()
    }
}

impl Backend for QnnBackend {
    fn id(&self) -> &str {
        BACKEND_ID
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        let shared = self.shared_memory().cloned();
        let mut delegate = GraphDelegate::new(self.loader.clone(), request, shared)?;
        if self.one_context_at_a_time {
            delegate.unload();
        }
        Ok(Box::new(delegate))
    }

    fn allocate(&self, len: usize) -> Result<Buffer, BackendError> {
        Ok(self
            .shared_memory()
            .and_then(|shared| shared.allocate(len))
            .map_or_else(|| Buffer::zeroed(len), Ok)?)
    }
}
