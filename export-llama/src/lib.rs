//! Exports language models to ExecuTorch programs for Qualcomm's NPU.
