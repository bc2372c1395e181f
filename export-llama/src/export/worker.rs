//! Every call into Qualcomm's library, as a job that can run in a child process.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ptero_backend_qnn::export::{Compiled, Compiler, Options};
use ptero_backend_qnn::{QnnBackend, Sdk};
use ptero_exir::{Tensor, store};
use ptero_runner_llama::Decoder;
use ptero_runtime::Program;
use serde::{Deserialize, Serialize};

use super::size::peak_memory;
use crate::Error;

const OUTCOME_FILE: &str = "outcome.json";
const LOGITS_FILE: &str = "logits.tensor";

/// Runs jobs here, or hands them to the program that `command` names.
#[derive(Clone, Debug)]
pub(super) struct Worker {
    pub command: Option<Vec<OsString>>,
    pub sdk: PathBuf,
    pub verbose: bool,
}

#[derive(Serialize, Deserialize)]
struct Job {
    sdk: PathBuf,
    verbose: bool,
    /// Holds the job's files.
    folder: PathBuf,
    task: Task,
}

#[derive(Serialize, Deserialize)]
enum Task {
    /// Of the graphs that are saved in the folder.
    Compile(Options),
    Emulate(Emulation),
}

/// Tokens for a program on the emulator.
#[derive(Serialize, Deserialize)]
pub(super) struct Emulation {
    pub program: PathBuf,
    pub is_sharded: bool,
    pub prompt: Vec<u32>,
    /// Fed one at a time, after the prompt.
    pub steps: Vec<u32>,
}

#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    compiled: Option<Compiled>,
    peak_memory: Option<u64>,
}

/// Does one job for the export that started this process as its
/// [worker](crate::ExportOptions::worker). The job comes on stdin, and the process exits at once
/// if the export ends first.
pub fn serve_as_worker() -> Result<(), Error> {
    let mut line = String::new();
    let read = io::stdin().lock().read_line(&mut line);
    let job = read.and_then(|_| Ok(serde_json::from_str::<Job>(&line)?));
    let job = job.map_err(Error::io("read a job from", Path::new("stdin")))?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    let mut outcome = job.run()?;
    outcome.peak_memory = peak_memory();
    let path = job.folder.join(OUTCOME_FILE);
    std::fs::write(&path, serde_json::to_vec(&outcome).expect("plain data"))
        .map_err(Error::io("write", &path))
}

impl Worker {
    /// Validates and compiles one shard of every method. Also gives the memory that a child
    /// process took for it.
    pub fn compile(
        &self,
        doing: &str,
        graphs: &[ptero_exir::Graph],
        options: Options,
        folder: &Path,
    ) -> Result<(Compiled, Option<u64>), Error> {
        store::save_graphs(folder, graphs)?;
        let outcome = self.run(doing, folder, Task::Compile(options))?;
        let compiled = outcome
            .compiled
            .ok_or_else(|| failure(doing, "the worker gave no binary"))?;
        Ok((compiled, outcome.peak_memory))
    }

    /// The logits after each token, one row after the other.
    pub fn emulate(&self, emulation: Emulation, folder: &Path) -> Result<Vec<f32>, Error> {
        self.run(
            "running Qualcomm's emulator",
            folder,
            Task::Emulate(emulation),
        )?;
        Ok(store::open_tensor(&folder.join(LOGITS_FILE))?.load_real()?)
    }

    fn run(&self, doing: &str, folder: &Path, task: Task) -> Result<Outcome, Error> {
        let job = Job {
            sdk: self.sdk.clone(),
            verbose: self.verbose,
            folder: folder.to_owned(),
            task,
        };
        let outcome = match self.command.as_deref() {
            Some([program, arguments @ ..]) => job
                .delegate(Command::new(program).args(arguments))
                .map_err(|it| it.to_string()),
            _ => job.run().map_err(|it| it.to_string()),
        };
        outcome.map_err(|reason| failure(doing, &reason))
    }
}

fn failure(doing: &str, reason: &str) -> Error {
    Error::Npu {
        doing: doing.into(),
        reason: reason.into(),
    }
}

impl Job {
    fn delegate(&self, command: &mut Command) -> io::Result<Outcome> {
        let line = serde_json::to_string(self)?;
        let log = if self.verbose {
            Stdio::inherit()
        } else {
            Stdio::piped()
        };
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        // Kept open while the child runs. If it has died already, its status says why.
        let mut lifeline = child.stdin.take().expect("stdin is piped");
        let _ = writeln!(lifeline, "{line}");
        let ended = child.wait_with_output()?;
        if !ended.status.success() {
            let said = String::from_utf8_lossy(&ended.stderr);
            let said = said.strip_prefix("error: ").unwrap_or(&said);
            return Err(io::Error::other(match said.trim() {
                "" => format!("the worker process ended with {}", ended.status),
                said => said.to_owned(),
            }));
        }
        Ok(serde_json::from_slice(&std::fs::read(
            self.folder.join(OUTCOME_FILE),
        )?)?)
    }

    fn run(&self) -> Result<Outcome, Error> {
        ptero_backend_qnn::diagnostics::set_verbose(self.verbose);
        let mut outcome = Outcome::default();
        match &self.task {
            Task::Compile(options) => outcome.compiled = Some(self.compile(*options)?),
            Task::Emulate(emulation) => self.emulate(emulation)?,
        }
        Ok(outcome)
    }

    fn compile(&self, options: Options) -> Result<Compiled, Error> {
        let compiler = Compiler::new(&Sdk::find(Some(&self.sdk))?, options)?;
        let graphs = store::load_graphs(&self.folder)?;
        // ExecuTorch has no kernels for what the NPU refuses, so each node must pass.
        ptero_exir::partition(&graphs, &[&compiler], &[])?;
        Ok(compiler.compile(&graphs, &self.folder)?)
    }

    fn emulate(&self, emulation: &Emulation) -> Result<(), Error> {
        let backend = QnnBackend::new()
            .with_sdk(&self.sdk)
            .with_one_context_at_a_time(emulation.is_sharded);
        let mut decoder = Decoder::load(&Program::open(&emulation.program)?, &[&backend])?;
        let mut logits = Vec::new();
        let calls = [emulation.prompt.as_slice()]
            .into_iter()
            .chain(emulation.steps.chunks(1));
        for tokens in calls.filter(|tokens| !tokens.is_empty()) {
            decoder.feed_each(tokens, |_, row| row.append_to(&mut logits))?;
        }
        store::write_tensor(
            &self.folder.join(LOGITS_FILE),
            &Tensor::from_f32([logits.len()], logits)?,
        )?;
        Ok(())
    }
}
