//! Loads ExecuTorch programs and runs their methods on pluggable backends.
