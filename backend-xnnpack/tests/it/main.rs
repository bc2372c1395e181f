//! Tests through the crate's public interface.

mod graphs;
mod models;
mod nodes;
mod shared_data;
mod xnnpack_exports;

use std::path::PathBuf;

use ptero_backend_xnnpack::{Options, XnnpackBackend};

/// A folder or program that a test needs from outside the repository.
fn required(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("this test needs {variable} to be set"))
        .into()
}

fn backend(threads: usize) -> XnnpackBackend {
    XnnpackBackend::new(Options::default().with_threads(threads)).unwrap()
}
