//! Exports language models to ExecuTorch programs for Qualcomm's NPU.

pub mod checkpoint;
pub mod hub;
pub mod text;
