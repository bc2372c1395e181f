//! Tests through the public interface.

mod bad_files;
mod checksums;
mod executorch;
mod large_files;
mod round_trip;
mod sample;
mod shared_data;
mod writing;

use std::path::PathBuf;

fn required_path(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("set {variable} to run this test"))
        .into()
}

fn position_of(needle: &[u8], bytes: &[u8]) -> usize {
    bytes
        .windows(needle.len())
        .position(|window| window == needle)
        .expect("the bytes are there")
}
