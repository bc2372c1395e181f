//! Memory from FastRPC, which the NPU reads and writes without a copy.

#![allow(unsafe_code)]

use std::path::Path;
use std::ptr::NonNull;

use super::library::open_forever;
use crate::{Error, Result, sys};

const LIBRARY: &str = "libcdsprpc.so";

#[derive(Clone, Copy)]
pub struct RpcAllocator(pub(super) sys::RpcFunctions);

impl RpcAllocator {
    /// Opens the vendor's FastRPC library, from the loader's path.
    pub fn open() -> Result<Self> {
        let library = open_forever(Path::new(LIBRARY))?;
        let missing = |error: libloading::Error| Error::Library {
            path: LIBRARY.into(),
            reason: error.to_string(),
        };
        // SAFETY: these are the functions' types in FastRPC's public interface.
        unsafe {
            Ok(Self(sys::RpcFunctions {
                alloc: *library.get(b"rpcmem_alloc").map_err(missing)?,
                alloc2: library.get(b"rpcmem_alloc2").ok().map(|symbol| *symbol),
                free: *library.get(b"rpcmem_free").map_err(missing)?,
                to_fd: *library.get(b"rpcmem_to_fd").map_err(missing)?,
            }))
        }
    }

    /// Zeroed memory that starts on a page, or `None` if the system has none to give.
    pub fn allocate(&self, len: usize) -> Option<RpcBuffer> {
        let (heap, flags) = (sys::RPC_SYSTEM_HEAP, sys::RPC_DEFAULT_FLAGS);
        // SAFETY: the allocator returns null or `len` bytes, which the buffer then owns.
        unsafe {
            let data = NonNull::new(match self.0.alloc2 {
                Some(alloc2) => alloc2(heap, flags, len),
                None => (self.0.alloc)(heap, flags, len.try_into().ok()?),
            })?;
            let buffer = RpcBuffer {
                data: data.cast(),
                len,
                fd: (self.0.to_fd)(data.as_ptr()),
                allocator: *self,
            };
            buffer.data.write_bytes(0, len);
            (buffer.fd >= 0).then_some(buffer)
        }
    }
}

pub struct RpcBuffer {
    data: NonNull<u8>,
    len: usize,
    fd: i32,
    allocator: RpcAllocator,
}

// SAFETY: the buffer hands out only a raw pointer, and any thread may free it.
unsafe impl Send for RpcBuffer {}
// SAFETY: as above.
unsafe impl Sync for RpcBuffer {}

impl RpcBuffer {
    pub fn as_ptr(&self) -> *mut u8 {
        self.data.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn fd(&self) -> i32 {
        self.fd
    }
}

impl Drop for RpcBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory came from this allocator, and registrations keep the buffer alive.
        unsafe { (self.allocator.0.free)(self.as_ptr().cast()) }
    }
}
