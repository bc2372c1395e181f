//! Android's log. An app's stderr leads nowhere.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

type Write = unsafe extern "C" fn(c_int, *const c_char, *const c_char) -> c_int;

const WARNING_PRIORITY: c_int = 5;

/// Opened at run time, so that linking needs no stub for it.
static LIBRARY: LazyLock<Option<libloading::Library>> =
    // SAFETY: it is a library of the system, which every process has loaded already.
    LazyLock::new(|| unsafe { libloading::Library::new("liblog.so") }.ok());

/// Logs a warning under the tag `ptero`. On any other system it does nothing.
pub fn warn(text: &str) {
    if cfg!(target_os = "android")
        && let Some(library) = &*LIBRARY
        && let Ok(text) = CString::new(text)
    {
        // SAFETY: this is the function's type in Android's public interface, and both texts are
        // C strings.
        unsafe {
            if let Ok(write) = library.get::<Write>(b"__android_log_write") {
                write(WARNING_PRIORITY, c"ptero".as_ptr(), text.as_ptr());
            }
        }
    }
}
