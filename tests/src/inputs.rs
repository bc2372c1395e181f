//! What tests need from outside the repository. Each function panics if its variable is unset.

use std::path::PathBuf;

/// Qualcomm's libraries.
pub fn sdk() -> PathBuf {
    required("QNN_SDK_ROOT")
}

/// The folder of files that other people's tools wrote.
pub fn shared_data() -> PathBuf {
    required("PTERO_TEST_DATA")
}

/// A Python with `executorch` and `transformers`.
pub fn python() -> PathBuf {
    required("PTERO_TEST_PYTHON")
}

/// The folder of SmolLM2-135M-Instruct.
pub fn real_model() -> PathBuf {
    required("PTERO_TEST_MODEL")
}

/// The folder of Granite 4.0 350M, which calls tools.
pub fn tool_model() -> PathBuf {
    required("PTERO_TEST_TOOL_MODEL")
}

/// The wheel that `cargo xtask wheel` built.
pub fn wheel() -> PathBuf {
    required("PTERO_TEST_WHEEL")
}

fn required(name: &str) -> PathBuf {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    let value = value.unwrap_or_else(|| panic!("{name} is not set; `cargo xtask test` sets it"));
    value.into()
}
