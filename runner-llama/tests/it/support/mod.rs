//! Small programs, and ways to run `ptero-run` on them.

pub mod digest;
pub mod hybrid;
pub mod idle;
pub mod layout;
pub mod sandbox;
pub mod server;
pub mod sighted;
pub mod toy;
pub mod toy_encoder;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use layout::Layout;
use ptero_backend_qnn::{BACKEND_ID, SPEC_KEY, Spec};
use ptero_runtime::schema::{CompileSpec, ProgramBuilder};
use serde_json::Value;

pub const SMALL: Layout = Layout {
    layers: 2,
    heads: 2,
    head_size: 3,
    vocab: 8,
    context: 20,
    prefill: Some(6),
    ..Layout::QWEN3
};

pub fn required_path(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable);
    path.unwrap_or_else(|| panic!("set {variable}")).into()
}

/// What a script in `tests/oracle` prints for `job`.
pub fn oracle(script: &str, job: &Value) -> Value {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracle");
    let mut python = Command::new(required_path("PTERO_TEST_PYTHON"));
    python.arg(folder.join(script));
    python.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut python = python.spawn().unwrap();
    serde_json::to_writer(python.stdin.take().unwrap(), job).unwrap();
    serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap()
}

/// A QNN program whose context binary has a header and the compiler's build id, and no graph.
pub fn hollow_qnn_program(spec: &Spec, sdk_version: &str) -> ProgramBuilder {
    let build_id = format!("\0v{sdk_version}.250724175447_124859\0");
    let mut binary = vec![0; 40];
    (binary[3], binary[7], binary[16]) = (2, 3, build_id.len() as u8);
    binary.extend(build_id.bytes());
    qnn_program(spec, binary)
}

pub fn qnn_program(spec: &Spec, blob: Vec<u8>) -> ProgramBuilder {
    let (key, value) = (SPEC_KEY.into(), spec.to_bytes());
    SMALL.builder(BACKEND_ID, blob, vec![CompileSpec { key, value }])
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

/// For the tiny models that ExecuTorch exported.
pub fn tokenizer_of_512() -> String {
    let added: Vec<_> = (0..256).map(|index| format!("<|{index}|>")).collect();
    toy::byte_tokenizer(&Vec::from_iter(added.iter().map(String::as_str)))
}
