//! Finds or builds the two binaries.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

/// One of ptero's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `ptero`.
    Ptero,
    /// `ptero-run`.
    Runner,
}

impl Binary {
    /// The program in `PTERO_TEST_BIN_DIR` if that is set, or else as cargo builds it, once.
    pub fn path(self) -> &'static Path {
        static PATHS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
        let (package, name) = match self {
            Self::Ptero => ("ptero-export-llama", "ptero"),
            Self::Runner => ("ptero-runner-llama", "ptero-run"),
        };
        PATHS[self as usize].get_or_init(|| match env::var_os("PTERO_TEST_BIN_DIR") {
            Some(folder) => {
                let path = Path::new(&folder).join(name).canonicalize();
                path.unwrap_or_else(|error| panic!("no {name} in PTERO_TEST_BIN_DIR: {error}"))
            }
            None => build(package, name),
        })
    }
}

fn build(package: &str, name: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--all-features", "-p", package, "--bin", name]);
    cargo.arg("--message-format=json-render-diagnostics");
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Build scripts watch the variables that cargo gave this test, and would run again.
    for (variable, _) in env::vars_os() {
        let text = variable.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&variable);
        }
    }
    let output = cargo.output().expect("cargo starts");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{name} does not build:\n{log}");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
        .expect("cargo names the executable")
}
