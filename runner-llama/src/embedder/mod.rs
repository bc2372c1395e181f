//! Models that embed texts, or score pairs of them.

mod batch;
mod config;
mod head;
mod input;

pub use batch::EncoderBatch;
pub use config::{DenseActivation, EncoderConfig, EncoderStep, EncoderTask, Pooling};
pub use head::EncoderHead;
pub use input::EncoderInput;
