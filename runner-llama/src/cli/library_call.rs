//! Tells the supervisor which call into Qualcomm's library is under way.
//!
//! That changes twice for every shard of every token, so it goes through shared memory: no system
//! call, no allocation, and no process to wake.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::sync::atomic::{AtomicU8, Ordering};

use ptero_backend_qnn::diagnostics::Step;

const CAPACITY: usize = 128;

/// The call's description, ended by a zero byte.
#[repr(transparent)]
pub(super) struct LibraryCall([AtomicU8; CAPACITY]);

impl LibraryCall {
    /// An empty description, in memory that later forks share.
    pub fn shared() -> io::Result<&'static Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), CAPACITY, access, kind, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the mapping is zeroed, is never unmapped, and is only reached through atomics.
        Ok(unsafe { &*page.cast() })
    }

    pub fn set(&self, step: Option<&Step>) {
        let mut text = [0; CAPACITY];
        if let Some(step) = step {
            // A longer description is cut short.
            let _ = write!(&mut text[..], "{step}");
        }
        for (shared, byte) in self.0.iter().zip(text) {
            shared.store(byte, Ordering::Relaxed);
        }
    }

    /// Empty if the library was not running.
    pub fn get(&self) -> String {
        let bytes = self.0.iter().map(|byte| byte.load(Ordering::Relaxed));
        let bytes: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
