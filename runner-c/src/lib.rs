//! `libptero.so`: the C interface of ptero's language model runner.
//!
//! `include/ptero.h` is generated from this crate, and `examples/chat.c` uses it. Rust programs
//! use [`ptero_runner_llama`] instead.
//!
//! A call that fails returns a [`PteroStatus`], and leaves its message for [`ptero_last_error`].
//! No panic leaves the library.
//!
//! ```
//! use std::ffi::CStr;
//! use ptero::{PteroStatus, ptero_last_error, ptero_load};
//!
//! let mut model = std::ptr::null_mut();
//! // SAFETY: the path is a C string, and `model` can be written.
//! let status = unsafe { ptero_load(c"absent.pte".as_ptr(), std::ptr::null(), &mut model) };
//! assert_eq!(status, PteroStatus::Failed);
//! // SAFETY: the message is a C string until the next call fails.
//! let message = unsafe { CStr::from_ptr(ptero_last_error()) };
//! assert!(message.to_string_lossy().contains("absent.pte"));
//! ```

#![allow(unsafe_code)]

mod conversation;
mod embedder;
mod model;
mod module;
mod options;
mod picture;
mod selftest;
mod status;

pub use conversation::{
    ptero_context_length, ptero_count_tokens, ptero_free_json, ptero_get_messages, ptero_reply,
    ptero_reply_with_pictures, ptero_restore_state, ptero_save_state, ptero_set_messages,
};
pub use embedder::{
    PteroEmbedder, PteroEmbeddings, ptero_embed, ptero_embedder_cancel, ptero_embedder_describe,
    ptero_embedder_free, ptero_embedder_load, ptero_embeddings_free, ptero_rerank,
};
pub use model::{
    PteroAnswer, PteroModel, PteroStop, PteroTokenCallback, ptero_backend, ptero_cancel,
    ptero_free, ptero_generate, ptero_load, ptero_reset, ptero_warnings,
};
pub use module::{
    PteroModule, PteroTensor, ptero_module_backend, ptero_module_call, ptero_module_free,
    ptero_module_load, ptero_module_warnings,
};
pub use options::{PteroGenerateOptions, PteroLoadOptions};
pub use picture::{PteroPicture, ptero_takes_pictures};
pub use selftest::{PteroSelftest, ptero_selftest};
pub use status::{PteroStatus, ptero_last_error, ptero_last_fix};
