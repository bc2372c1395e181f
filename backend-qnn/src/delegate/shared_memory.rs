//! Hands out buffers that the NPU shares, and recognises them when they come back as arguments.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ptero_runtime::Buffer;

use crate::api::{Context, Registration, RpcAllocator, RpcBuffer, TensorInfo, lock};

pub type Warn = Arc<dyn Fn(&str) + Send + Sync>;

pub struct SharedMemory {
    allocator: Option<RpcAllocator>,
    buffers: Mutex<Vec<Weak<Lease>>>,
    warn: Warn,
    warned: OnceLock<()>,
}

impl SharedMemory {
    pub fn new(allocator: crate::Result<RpcAllocator>, warn: Warn) -> Self {
        let memory = Self {
            allocator: allocator.as_ref().ok().copied(),
            buffers: Mutex::default(),
            warn,
            warned: OnceLock::new(),
        };
        if let Err(error) = allocator {
            memory.fall_back(&error);
        }
        memory
    }

    pub fn allocate(&self, len: usize) -> Option<Buffer> {
        let Some(buffer) = self.allocator.filter(|_| len > 0)?.allocate(len) else {
            self.fall_back(&format_args!("FastRPC could not allocate {len} bytes"));
            return None;
        };
        let buffer = Arc::new(Lease(Arc::new(buffer)));
        let mut buffers = lock(&self.buffers);
        buffers.retain(|buffer| buffer.strong_count() > 0);
        buffers.push(Arc::downgrade(&buffer));
        Some(Buffer::from_memory(Owner(buffer)))
    }

    /// The buffer that holds these bytes, and where they start in it.
    fn containing(&self, address: usize, len: usize) -> Option<(Arc<Lease>, usize)> {
        lock(&self.buffers)
            .iter()
            .filter_map(Weak::upgrade)
            .find_map(|lease| {
                let offset = address.checked_sub(lease.0.as_ptr().addr())?;
                (offset.checked_add(len)? <= lease.0.len()).then_some((lease, offset))
            })
    }

    fn fall_back(&self, cause: &dyn std::fmt::Display) {
        self.warned.get_or_init(|| {
            (self.warn)(&format!("using plain memory, which is copied to the NPU on every call and is slower: {cause}"));
        });
    }
}

/// Lives as long as the caller holds the buffer. Registrations keep the memory a little longer.
struct Lease(Arc<RpcBuffer>);

/// The only way to the bytes of a buffer from Rust.
struct Owner(Arc<Lease>);

impl Deref for Owner {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is initialized and alive, and the NPU writes it only during a call
        // that has borrowed it mutably.
        unsafe { std::slice::from_raw_parts(self.0.0.as_ptr(), self.0.0.len()) }
    }
}

impl DerefMut for Owner {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and each buffer has one owner.
        unsafe { std::slice::from_raw_parts_mut(self.0.0.as_ptr(), self.0.0.len()) }
    }
}

/// What one context has been told about shared buffers. Each view of one is registered once.
#[derive(Default)]
pub struct Registry {
    /// Sorted by address.
    views: Vec<View>,
}

struct View {
    address: usize,
    data_type: u32,
    dims: Vec<u32>,
    lease: Weak<Lease>,
    /// `None` if the library refused it.
    registration: Option<Registration>,
}

impl Registry {
    /// The registration of `tensor` at `address`, if that is in a shared buffer.
    pub fn get(
        &mut self,
        memory: &SharedMemory,
        context: &Arc<Context>,
        tensor: &TensorInfo,
        address: usize,
    ) -> Option<&Registration> {
        let key = (address, tensor.data_type, &tensor.dims);
        let index = match self
            .views
            .binary_search_by(|view| (view.address, view.data_type, &view.dims).cmp(&key))
        {
            Ok(index) => index,
            Err(index) => {
                let (lease, offset) = memory.containing(address, tensor.bytes as usize)?;
                let registration = context
                    .register(tensor, lease.0.clone(), offset)
                    .inspect_err(|error| memory.fall_back(error))
                    .ok();
                self.views.insert(
                    index,
                    View {
                        address,
                        data_type: tensor.data_type,
                        dims: tensor.dims.clone(),
                        lease: Arc::downgrade(&lease),
                        registration,
                    },
                );
                index
            }
        };
        self.views[index].registration.as_ref()
    }

    /// Lets go of the buffers that their owners have dropped.
    pub fn prune(&mut self) {
        self.views.retain(|view| view.lease.strong_count() > 0);
    }
}
