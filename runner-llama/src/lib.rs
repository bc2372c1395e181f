//! Runs language models from .pte files on Qualcomm's NPU or the CPU.

mod cancel;
#[cfg(feature = "cli")]
pub mod cli;
mod decoder;
mod error;
mod logits;
mod manifest;
mod sampler;

pub use cancel::Cancel;
pub use decoder::Decoder;
pub use error::Error;
pub use logits::Logits;
pub use manifest::{Manifest, ManifestError, Quality};
pub use sampler::{Sampler, Sampling};
