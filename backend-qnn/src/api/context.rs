//! A loaded context binary, and the graphs in it.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::{GraphInfo, Profiler, RpcBuffer, Session, TensorInfo, call, with_configs};
use crate::CallError;
use crate::sys::{self, Custom, context_option};

/// The API of SDK 2.36, from which on the option is taken to be known.
const IO_ESTIMATION_API_MINOR: u32 = 27;

pub struct Context {
    pub session: Arc<Session>,
    pub(super) handle: sys::Handle,
    /// The context that owns the spill-fill buffer, which must be freed last.
    _leader: Option<Arc<Context>>,
}

// SAFETY: QNN's handles are not tied to a thread, and `enter` lets one thread use them at a time.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Contexts that never run at the same time, and so share one spill-fill buffer.
pub struct SpillFillGroup {
    /// `None` starts a group.
    pub leader: Option<Arc<Context>>,
    pub bytes: u64,
}

impl Context {
    /// Loads a binary. The library copies it, so the bytes can be released afterwards.
    pub fn load(
        session: Arc<Session>,
        binary: &[u8],
        group: Option<SpillFillGroup>,
    ) -> Result<Self, CallError> {
        let option = group.as_ref().map(|group| {
            let leader = group
                .leader
                .as_ref()
                .map_or(0, |leader| leader.handle.expose_provenance() as u64);
            let words =
                [leader, leader >> 32, group.bytes, group.bytes >> 32].map(|word| word as u32);
            Custom::aligned(context_option::SPILL_FILL_GROUP, &words)
        });
        // Leaves room on the DSP for the inputs and outputs, whose registration may fail otherwise.
        let library = &session.library;
        let has_option = !library.is_emulator && library.api_minor >= IO_ESTIMATION_API_MINOR;
        // Qualcomm's own runner leaves it off on an NPU with several cores.
        let estimate = (has_option && session.cores <= 1)
            .then(|| Custom::aligned(context_option::IO_MEMORY_ESTIMATION, &[1]));
        let options: Vec<_> = option.into_iter().chain(estimate).collect();
        let mut handle = null_mut();
        let busy = session.busy();
        // SAFETY: the session's handles are alive, and the options and bytes outlive the call.
        with_configs(&options, None, |configs| unsafe {
            let Session {
                backend,
                device,
                library,
                ..
            } = &*session;
            let (bytes, len) = (binary.as_ptr(), binary.len() as u64);
            call!(
                LOAD_CONTEXT,
                library.htp.context_from_binary,
                *backend,
                *device,
                configs,
                bytes,
                len,
                &mut handle,
                null_mut()
            )
        })?;
        drop(busy);
        Ok(Self {
            session,
            handle,
            _leader: group.and_then(|group| group.leader),
        })
    }

    /// An empty context to compile graphs into.
    pub fn create(session: Arc<Session>, share_weights: bool) -> Result<Self, CallError> {
        let option = share_weights.then(|| Custom::aligned(context_option::WEIGHT_SHARING, &[1]));
        let mut handle = null_mut();
        session.for_own_chip(|| {
            // SAFETY: the session's handles are alive, and the options outlive the call.
            with_configs(option.as_slice(), None, |configs| unsafe {
                call!(
                    CREATE_CONTEXT,
                    session.library.htp.context_create,
                    session.backend,
                    session.device,
                    configs,
                    &mut handle
                )
            })
        })?;
        Ok(Self {
            session,
            handle,
            _leader: None,
        })
    }

    /// The context binary of the graphs compiled so far.
    pub fn serialize(&self) -> Result<Vec<u8>, CallError> {
        let htp = &self.session.library.htp;
        let (mut size, mut written) = (0, 0);
        return_free_memory();
        // SAFETY: the handle is alive, and the buffer has the size that the library is told.
        self.session.compiling(|| unsafe {
            call!(SERIALIZE, htp.context_binary_size, self.handle, &mut size)?;
            return_free_memory();
            let mut binary = vec![0; size as usize];
            call!(
                SERIALIZE,
                htp.context_binary,
                self.handle,
                binary.as_mut_ptr(),
                size,
                &mut written
            )?;
            binary.truncate(written as usize);
            Ok(binary)
        })
    }

    /// Lets the NPU use `tensor` in place, at `offset` in `buffer`.
    pub fn register(
        self: &Arc<Self>,
        tensor: &TensorInfo,
        buffer: Arc<RpcBuffer>,
        offset: usize,
    ) -> Result<Registration, CallError> {
        let shared = sys::SharedBuffer {
            kind: sys::SHARED_BUFFER,
            size: buffer.len() as u64,
            fd: buffer.fd(),
            offset: offset as u64,
        };
        let descriptor = sys::MemoryDescriptor {
            rank: tensor.dims.len() as u32,
            dims: tensor.dims.as_ptr(),
            shape_config: null(),
            data_type: tensor.data_type,
            kind: sys::MEMORY_CUSTOM,
            shared: &shared,
            padding: 0,
        };
        let mut handle = null_mut();
        // SAFETY: the descriptor outlives the call, and the registration keeps the buffer alive.
        unsafe {
            call!(
                REGISTER_MEMORY,
                self.session.library.htp.memory_register,
                self.handle,
                &descriptor,
                1,
                &mut handle
            )?
        };
        Ok(Registration {
            context: self.clone(),
            handle,
            _buffer: buffer,
        })
    }
}

/// Serializing sets an export's peak with several copies of the binary. Each is too large for the
/// gaps that compiling has left in the heap, which glibc would keep.
fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: graphs and registrations keep their context alive, so nothing uses the handle.
        let _ = unsafe {
            call!(
                RELEASE,
                self.session.library.htp.context_free,
                self.handle,
                null_mut()
            )
        };
    }
}

/// A tensor in memory that the NPU shares.
pub struct Registration {
    context: Arc<Context>,
    handle: sys::Handle,
    _buffer: Arc<RpcBuffer>,
}

// SAFETY: as for `Context`.
unsafe impl Send for Registration {}
// SAFETY: as for `Context`.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and its context is alive.
        let _ = unsafe {
            call!(
                RELEASE,
                self.context.session.library.htp.memory_deregister,
                &self.handle,
                1
            )
        };
    }
}

/// Where a tensor of a graph is.
#[derive(Clone, Copy)]
pub enum Memory<'a> {
    Plain(*mut u8),
    Shared(&'a Registration),
}

/// A graph that is ready to run. Its tensors are numbered inputs first, then outputs.
pub struct Graph {
    pub context: Arc<Context>,
    handle: sys::Handle,
    info: GraphInfo,
    /// Points into `info`.
    tensors: Vec<sys::Tensor>,
}

// SAFETY: the handle is as for `Context`, and the tensors point to heap data that `self` owns.
unsafe impl Send for Graph {}

impl Graph {
    pub fn retrieve(context: Arc<Context>, info: GraphInfo) -> Result<Self, CallError> {
        let name = CString::new(info.name.as_str()).unwrap_or_default();
        let mut handle = null_mut();
        // SAFETY: the context is alive, and the name is a C string.
        unsafe {
            call!(
                RETRIEVE_GRAPH,
                context.session.library.htp.graph_retrieve,
                context.handle,
                name.as_ptr(),
                &mut handle
            )?
        };
        let inputs = info
            .inputs
            .iter()
            .map(|tensor| tensor.raw(sys::role::INPUT));
        let tensors = inputs
            .chain(
                info.outputs
                    .iter()
                    .map(|tensor| tensor.raw(sys::role::OUTPUT)),
            )
            .collect();
        Ok(Self {
            context,
            handle,
            info,
            tensors,
        })
    }

    pub fn info(&self) -> &GraphInfo {
        &self.info
    }

    pub fn bind(&mut self, index: usize, memory: Memory<'_>) {
        let bytes = self.info.tensor(index).bytes;
        let tensor = &mut self.tensors[index];
        (tensor.memory_kind, tensor.memory, tensor.memory_size) = match memory {
            Memory::Plain(data) => (sys::MEMORY_RAW, data.cast(), bytes),
            Memory::Shared(registration) => (sys::MEMORY_HANDLE, registration.handle, 0),
        };
    }

    /// # Safety
    /// Every tensor must be bound to live memory of its size, and nothing else may use an output's.
    pub unsafe fn execute(&mut self, profiler: Option<&Profiler>) -> Result<(), CallError> {
        let (inputs, outputs) = self.tensors.split_at_mut(self.info.inputs.len());
        let (input_count, output_count) = (inputs.len() as u32, outputs.len() as u32);
        let profile = profiler.map_or(null_mut(), Profiler::handle);
        let execute = self.context.session.library.htp.graph_execute;
        let _busy = self.context.session.busy();
        // SAFETY: the caller vouches for the memory; the rest of each tensor came from the binary.
        unsafe {
            call!(
                EXECUTE,
                execute,
                self.handle,
                inputs.as_ptr(),
                input_count,
                outputs.as_mut_ptr(),
                output_count,
                profile,
                null_mut()
            )
        }
    }
}

impl GraphInfo {
    /// A tensor by its number, inputs first.
    pub fn tensor(&self, index: usize) -> &TensorInfo {
        self.inputs
            .get(index)
            .unwrap_or_else(|| &self.outputs[index - self.inputs.len()])
    }
}
