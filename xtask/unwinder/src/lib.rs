//! The `_Unwind_` functions that `catch_unwind` needs. `cargo xtask build` makes this a static
//! library, with link-time optimization so that no other symbol of it meets the program's.

#![no_std]
#![cfg(target_os = "android")]

extern crate unwinding;

#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn abort() -> !;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
