//! Verified zero-copy reader and streaming writer for ExecuTorch's .pte format.
