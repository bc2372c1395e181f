//! Sends what the library prints by itself to the log.
//!
//! It prints through C's `stdout` and `stderr`, which glibc lets a program replace. Rust does not
//! use those streams, so unlike a redirection of the file descriptors this leaves the output of
//! other Rust threads alone.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};

use libc::FILE;

#[repr(C)]
struct StreamFunctions {
    read: usize,
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    // A C pointer variable has the layout of an `AtomicPtr`.
    safe static stdout: AtomicPtr<FILE>;
    safe static stderr: AtomicPtr<FILE>;
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        functions: StreamFunctions,
    ) -> *mut FILE;
}

static STREAMS: [&AtomicPtr<FILE>; 2] = [&stdout, &stderr];
static SINKS: OnceLock<[AtomicPtr<FILE>; 2]> = OnceLock::new();
static CAPTURING: AtomicBool = AtomicBool::new(false);

/// While this lives, C's standard streams lead to the log. Only one may live at a time.
pub struct Quiet {
    originals: [*mut FILE; 2],
}

impl Quiet {
    pub fn begin() -> Self {
        let sinks = SINKS.get_or_init(|| [0, 1].map(|stream| AtomicPtr::new(open_sink(stream))));
        CAPTURING.store(true, SeqCst);
        let originals = [0, 1].map(|n| match sinks[n].load(SeqCst) {
            sink if sink.is_null() => STREAMS[n].load(SeqCst),
            sink => STREAMS[n].swap(sink, SeqCst),
        });
        Self { originals }
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        for (stream, original) in STREAMS.iter().zip(self.originals) {
            // SAFETY: the stream is one of our sinks, which are never closed, or the original.
            unsafe { libc::fflush(stream.swap(original, SeqCst)) };
        }
        CAPTURING.store(false, SeqCst);
    }
}

fn open_sink(stream: usize) -> *mut FILE {
    let functions = StreamFunctions {
        read: 0,
        write,
        seek: 0,
        close: 0,
    };
    // SAFETY: the mode is a C string, and glibc accepts null for the functions that we leave out.
    unsafe {
        let sink = fopencookie(without_provenance_mut(stream), c"w".as_ptr(), functions);
        if !sink.is_null() {
            libc::setvbuf(sink, null_mut(), libc::_IOLBF, 0);
        }
        sink
    }
}

/// A C++ runtime that was loaded along with the library keeps the sink as its `std::cout`, so
/// between calls the sink passes text on.
unsafe extern "C" fn write(stream: *mut c_void, text: *const c_char, len: usize) -> isize {
    if CAPTURING.load(SeqCst) {
        // SAFETY: glibc passes `len` readable bytes.
        super::log::record(
            unsafe { std::slice::from_raw_parts(text.cast(), len) },
            false,
        );
        len as isize
    } else {
        // SAFETY: as above; streams 0 and 1 are descriptors 1 and 2.
        unsafe { libc::write(stream.addr() as c_int + 1, text.cast(), len) }.max(0)
    }
}
