//! Survives a read of a mapped file whose page is gone.
//!
//! When a file shrinks or its disk goes away, such a read raises `SIGBUS`, which ends the process.
//! For the maps that are registered here, the handler puts zeros in the page's place and records
//! the fault, so that the reader can throw its result away. Any other `SIGBUS` goes to the handler
//! that was there before.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};

/// A link of a list that only grows, so that the handler can walk it without a lock.
#[derive(Default)]
struct Entry {
    is_taken: AtomicBool,
    /// Zero while the entry describes no map.
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Entry>>,
}

static FIRST: OnceLock<Box<Entry>> = OnceLock::new();
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Protects one map. It must be dropped before the map is.
pub(crate) struct FaultGuard(&'static Entry);

impl FaultGuard {
    /// `map` is a whole read-only map.
    pub fn new(map: &[u8]) -> Self {
        install_handler();
        let mut entry: &'static Entry = FIRST.get_or_init(Box::default);
        while entry.is_taken.swap(true, SeqCst) {
            entry = entry.next.get_or_init(Box::default);
        }
        entry.has_faulted.store(false, SeqCst);
        entry.len.store(map.len(), SeqCst);
        entry.start.store(map.as_ptr().expose_provenance(), SeqCst);
        Self(entry)
    }

    /// Whether the map has been replaced by zeros.
    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

fn install_handler() {
    static ONCE: Once = Once::new();
    // SAFETY: the structs are plain data that outlive the calls, and the handler makes only
    // system calls and atomic accesses.
    ONCE.call_once(|| unsafe {
        let mut previous = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &mut previous);
        PREVIOUS.get_or_init(|| previous);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    });
}

extern "C" fn on_bus_error(signal: c_int, info: &libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives an address with each fault, which a positive code marks.
    if info.si_code > 0 && replace_map_at(unsafe { info.si_addr() }.addr()) {
        return;
    }
    let Some(previous) = PREVIOUS.get() else {
        return;
    };
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, &libc::siginfo_t, *mut c_void);
    // SAFETY: the flag says which of the two signatures the earlier handler has.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, std::ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}

/// Replaces the registered map that holds `address` by zeros, and says whether there is one.
fn replace_map_at(address: usize) -> bool {
    std::iter::successors(FIRST.get(), |entry| entry.next.get()).any(|entry| {
        let start = entry.start.load(SeqCst);
        let len = entry.len.load(SeqCst);
        // Another thread may have given the entry to another map between the two loads.
        if start == 0 || address.wrapping_sub(start) >= len || entry.start.load(SeqCst) != start {
            return false;
        }
        entry.has_faulted.store(true, SeqCst);
        let start = std::ptr::with_exposed_provenance_mut(start);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is one of our maps, which the faulting thread keeps alive. It stays
        // readable at the same address.
        unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    })
}
