//! Tests through the crate's public interface.

mod formats;
#[cfg(feature = "export")]
mod layer;
mod sdk;
#[cfg(feature = "export")]
mod several_chips;
mod shared_data;
#[cfg(feature = "export")]
mod soc_guide;

use std::path::PathBuf;

/// A folder or program that a test needs from outside the repository.
fn required(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("this test needs {variable} to be set"))
        .into()
}

fn emulator() -> ptero_backend_qnn::QnnBackend {
    ptero_backend_qnn::QnnBackend::new().with_sdk(required("QNN_SDK_ROOT"))
}
