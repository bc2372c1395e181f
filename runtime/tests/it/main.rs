//! Tests through the public interface.

mod backend_guide;
mod bad_programs;
mod delegates;
mod executorch;
mod instructions;
mod plans;
mod shared_data;

use std::fmt::Debug;
use std::path::PathBuf;

use ptero_runtime::Error;

fn required_path(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("set {variable} to run this test"))
        .into()
}

#[track_caller]
fn assert_fails(result: Result<impl Debug, Error>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(
        message.contains(expected),
        "`{message}` does not say `{expected}`"
    );
}
