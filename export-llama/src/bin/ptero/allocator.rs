//! The program's allocator.

#![allow(unsafe_code)]

/// Calibration frees and takes large blocks all the time, and the system's allocator gives each
/// back to the kernel.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Gives freed memory back to the system. The allocator does so by itself only while it is in use,
/// and not while this process waits for Qualcomm's compiler.
pub fn release_free_memory() {
    // SAFETY: the function has no preconditions.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// `mi_option_purge_delay`, which the bindings do not name.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;

/// From now on, keeps freed memory for as long as a layer takes. The kernel would spend a tenth of
/// calibration's time on clearing the same pages again.
pub fn keep_free_memory() {
    set_purge_delay(20_000);
}

/// From now on, gives freed memory back at once. Qualcomm's library has an allocator of its own,
/// and cannot use what ours keeps.
pub fn keep_no_free_memory() {
    set_purge_delay(0);
}

fn set_purge_delay(milliseconds: std::ffi::c_long) {
    // SAFETY: the option is one aligned word. Other threads only read it, and may see either value.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, milliseconds) }
}
