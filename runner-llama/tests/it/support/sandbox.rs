//! Runs `ptero-run` in a folder of its own, with no SDK unless a test names one.

#![allow(unsafe_code)]

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ptero_runtime::schema::ProgramBuilder;
use serde_json::Value;
use tempfile::TempDir;

use super::toy::Toy;
use super::{assert_contains, required_path};

pub struct Sandbox {
    folder: TempDir,
    sdk: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("données ").tempdir();
        Self {
            folder: folder.unwrap(),
            sdk: None,
        }
    }

    /// Holds `toy.pte`.
    pub fn with_toy(toy: Toy) -> Self {
        let sandbox = Self::new();
        toy.write(sandbox.path());
        sandbox
    }

    /// Holds a `toy.pte` whose cache the runner keeps.
    pub fn with_cached_toy(toy: Toy) -> Self {
        let sandbox = Self::new();
        sandbox.write_program("toy.pte", &toy.cached_builder());
        sandbox
    }

    /// With a toy whose answer never ends.
    pub fn with_endless_toy() -> Self {
        Self::with_toy(Toy {
            context: 1 << 20,
            endless: true,
            ..Toy::default()
        })
    }

    pub fn with_sdk() -> Self {
        Self {
            sdk: Some(required_path("QNN_SDK_ROOT")),
            ..Self::new()
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path().join(name), content).unwrap();
    }

    pub fn write_program(&self, name: &str, program: &ProgramBuilder) {
        self.write(name, program.to_vec().unwrap());
    }

    pub fn read(&self, name: &str) -> String {
        let bytes = std::fs::read(self.path().join(name)).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    pub fn files(&self) -> Vec<String> {
        let entries = self.path().read_dir().unwrap();
        let mut names: Vec<_> = entries
            .map(|it| it.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// The arguments are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ptero-run"));
        command.args(arguments.split(' ')).current_dir(self.path());
        command.env_clear().env("HOME", self.path());
        command.envs(self.sdk.iter().map(|sdk| ("QNN_SDK_ROOT", sdk)));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            // A shell makes its background jobs ignore Ctrl-C, and children inherit that.
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        command
    }

    pub fn spawn(&self, arguments: &str) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(self.spawn(arguments))
    }

    pub fn run_with_input(&self, arguments: &str, input: &str) -> Outcome {
        let mut child = self.spawn(arguments);
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        Outcome::of(child)
    }
}

impl Outcome {
    /// Waits for the process, which must not panic or die of a signal.
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self {
            status: (output.status.code()).unwrap_or_else(|| panic!("{}: {stderr}", output.status)),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr,
        }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, 0, "{self:?}");
        self
    }

    /// The one object on the stdout of a successful run.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(self, status: i32, message: &[&str]) {
        assert_eq!((self.status, &*self.stdout), (status, ""), "{self:?}");
        assert_contains(&self.stderr, message);
    }
}

pub fn signal(child: &Child, signal: i32) {
    // SAFETY: `kill` takes no pointer, and the child has not been reaped.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}
