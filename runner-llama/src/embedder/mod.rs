//! Models that embed texts, or score pairs of them.

mod config;
mod input;

pub use config::{EncoderConfig, EncoderTask, Pooling};
pub use input::EncoderInput;
