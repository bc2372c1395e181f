//! Runs the binaries in a folder of their own, apart from the user's caches and the network.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fmt, fs};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Binary, inputs};

/// An empty working folder and an empty home, both removed on drop.
#[derive(Debug)]
pub struct Sandbox {
    root: TempDir,
    sdk: Option<PathBuf>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Sandbox {
    /// A sandbox in which no SDK can be found.
    pub fn new() -> Self {
        let root = tempfile::tempdir().expect("a temporary folder");
        for name in ["work", "home", "tmp"] {
            fs::create_dir(root.path().join(name)).expect("a temporary folder");
        }
        Self { root, sdk: None }
    }

    /// A sandbox with Qualcomm's libraries.
    pub fn with_sdk() -> Self {
        Self {
            sdk: Some(inputs::sdk()),
            ..Self::new()
        }
    }

    /// A path in the working folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    /// The home folder, which holds the caches.
    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// Writes a file in the working folder.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap_or_else(|error| panic!("{name}: {error}"));
    }

    /// Reads a file in the working folder.
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Reads a JSON file in the working folder.
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The sorted names in the working folder, hidden ones included.
    pub fn names(&self) -> Vec<String> {
        let entries = self.path("").read_dir().expect("the working folder");
        let mut names: Vec<String> = entries
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
            .collect();
        names.sort();
        names
    }

    /// `ptero` with `arguments`, which are split as a shell would split them.
    pub fn ptero(&self, arguments: &str) -> Command {
        self.binary(Binary::Ptero, arguments)
    }

    /// `ptero-run` with `arguments`, which are split as a shell would split them.
    pub fn ptero_run(&self, arguments: &str) -> Command {
        self.binary(Binary::Runner, arguments)
    }

    fn binary(&self, binary: Binary, arguments: &str) -> Command {
        let mut command = self.command(binary.path());
        command.args(shlex::split(arguments).expect("balanced quotes"));
        command
    }

    /// Any program, in the working folder and with only the variables that it needs.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .envs(self.sdk.iter().map(|sdk| ("QNN_SDK_ROOT", sdk)))
            .env("HOME", self.home())
            .env("TMPDIR", self.root.path().join("tmp"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }
}

/// Runs a command to its end.
pub trait Run {
    /// Panics, showing all that the command printed, unless it exits with `status`.
    fn exits_with(&mut self, status: i32) -> Outcome;

    /// The same, for status 0.
    #[track_caller]
    fn succeeds(&mut self) -> Outcome {
        self.exits_with(0)
    }
}

impl Run for Command {
    #[track_caller]
    fn exits_with(&mut self, status: i32) -> Outcome {
        let output = self.output().expect("the program starts");
        let (actual, outcome) = (output.status, Outcome::from(output));
        let arguments: Vec<_> = self.get_args().collect();
        assert!(
            actual.code() == Some(status),
            "{arguments:?} ended with {actual}, not {status}\n{outcome}"
        );
        outcome
    }
}

/// What a command printed.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Its results.
    pub stdout: String,
    /// Its progress, notes and errors.
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}

impl Outcome {
    /// Stdout, which must be one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}\n{self}"))
    }

    /// The key `token_ids` of [`Self::json`].
    #[track_caller]
    pub fn token_ids(&self) -> Vec<u32> {
        serde_json::from_value(self.json()["token_ids"].take())
            .unwrap_or_else(|error| panic!("token_ids: {error}\n{self}"))
    }

    /// Panics unless stderr has each of `parts`.
    #[track_caller]
    pub fn says(&self, parts: &[&str]) -> &Self {
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in\n{self}");
        }
        self
    }

    /// Panics unless stderr has exactly one error, with each of `parts` in it, and no panic.
    #[track_caller]
    pub fn has_one_error(&self, parts: &[&str]) -> &Self {
        let errors: Vec<_> = self.stderr.split("error: ").skip(1).collect();
        let is_clean = errors.len() == 1 && !self.stderr.contains("panicked");
        assert!(is_clean, "not one error in\n{self}");
        for part in parts {
            assert!(errors[0].contains(part), "no {part:?} in\n{self}");
        }
        self
    }
}
