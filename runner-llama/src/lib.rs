//! Runs language models from .pte files on Qualcomm's NPU or the CPU.
