//! The part of QNN's C interface that this crate calls, for 64-bit targets.
//!
//! C's tagged unions appear as a tag followed by the one variant that we use. Enumerations are
//! plain integers, as the library may return values that we do not know.

// Most fields are only ever read by the library, and some items only by the `export` feature.
#![allow(dead_code)]

mod device;
mod interface;
#[cfg(test)]
mod layout_tests;
mod system;
mod tensor;

pub use device::*;
pub use interface::*;
pub use system::*;
pub use tensor::*;

/// Zero on success; otherwise the low 16 bits are the error code.
pub type Status = u64;

/// An object that the library owns.
pub type Handle = *mut std::ffi::c_void;
