//! Runs language models from .pte files on Qualcomm's NPU or the CPU.

#[cfg(feature = "cli")]
pub mod cli;
mod error;
mod logits;
mod manifest;
mod sampler;

pub use error::Error;
pub use logits::Logits;
pub use manifest::{Manifest, ManifestError, Quality};
pub use sampler::{Sampler, Sampling};
