//! Every call into Qualcomm's library, as a job that can run in a child process.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ptero_backend_qnn::export::{Compiled, Compiler, Options};
use ptero_backend_qnn::{BACKEND_ID, QnnBackend, Sdk};
use ptero_exir::{Tensor, store};
use ptero_problem::problem;
use ptero_runner_llama::Decoder;
use ptero_runtime::{Backend, Method, OwnedTensor, Program};
use serde::{Deserialize, Serialize};

use super::size::peak_memory;
use crate::Error;

pub(super) const PROGRAM_FILE: &str = "program.pte";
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
    /// Of the program that is in the folder, as is the next.
    Emulate(Emulation),
    /// One call of this method, from the files `input<N>` to the files `output<N>`.
    Call(String),
}

/// Tokens for one method of a decoder on the emulator.
#[derive(Serialize, Deserialize)]
pub(super) struct Emulation {
    pub method: String,
    /// The tokens in one call.
    pub width: usize,
    /// The first `cached` of them are in the file `cache`.
    pub tokens: Vec<u32>,
    pub cached: usize,
    pub cache: PathBuf,
    /// The first position whose logits are wanted.
    pub first_kept: usize,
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

    /// The wanted logits of the [program](PROGRAM_FILE) in `folder`, one row after the other.
    pub fn emulate(&self, folder: &Path, emulation: Emulation) -> Result<Vec<f32>, Error> {
        let doing = format!("running {} on Qualcomm's emulator", emulation.method);
        self.run(&doing, folder, Task::Emulate(emulation))?;
        Ok(store::open_tensor(&folder.join(LOGITS_FILE))?.load_real()?)
    }

    /// The bytes of the `outputs` of one call of the [program](PROGRAM_FILE) in `folder`.
    pub fn call(&self, folder: &Path, method: &str, outputs: usize) -> Result<Vec<Vec<u8>>, Error> {
        self.run(
            "comparing the layers' outputs",
            folder,
            Task::Call(method.into()),
        )?;
        read_numbered(folder, "output", outputs)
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
                .delegate(Command::new(program).args(arguments).env(
                    "RAYON_NUM_THREADS",
                    rayon::current_num_threads().to_string(),
                ))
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
        fix: None,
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
            Task::Emulate(emulation) => self.with_program(|program, backends| {
                self.emulate(emulation, Decoder::load(program, backends)?)
            })?,
            Task::Call(method) => {
                self.with_program(|program, backends| self.call(program, method, backends))?
            }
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

    /// Gives `work` the program in the folder, and the backends for the NPU's and the twin's parts.
    fn with_program(
        &self,
        work: impl FnOnce(&Program, &[&dyn Backend]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let program = Program::open(self.folder.join(PROGRAM_FILE))?;
        let is_sharded = program.methods().iter().any(|method| {
            let delegates = method.delegates.iter();
            delegates.filter(|it| it.id == BACKEND_ID).count() > 1
        });
        let qnn = QnnBackend::new()
            .with_sdk(&self.sdk)
            .with_one_context_at_a_time(is_sharded);
        let cpu = super::twin::backend()?;
        work(&program, &[&qnn, &cpu])
    }

    fn emulate(&self, emulation: &Emulation, mut decoder: Decoder) -> Result<(), Error> {
        let Emulation { method, cache, .. } = emulation;
        let (cached, new) = emulation.tokens.split_at(emulation.cached);
        let read = |file| decoder.read_cache(cached, &mut BufReader::new(file));
        File::open(cache)
            .and_then(read)
            .map_err(Error::io("read", cache))?;
        let mut logits = Vec::new();
        for call in new.chunks(emulation.width) {
            let start = decoder.tokens().len();
            decoder.feed_each(call, |index, row| {
                if start + index >= emulation.first_kept {
                    row.append_to(&mut logits);
                }
            })?;
            if let Some(other) = decoder
                .last_method()
                .filter(|it| start == cached.len() && it != method)
            {
                return Err(Error::Mismatch(problem!(
                    "the runner took {other} in its place"
                )));
            }
        }
        let logits = Tensor::from_f32([logits.len()], logits)?;
        store::write_tensor(&self.folder.join(LOGITS_FILE), &logits)?;
        Ok(())
    }

    fn call(&self, program: &Program, name: &str, backends: &[&dyn Backend]) -> Result<(), Error> {
        let runtime = |error| Error::Runner(ptero_runner_llama::Error::Runtime(error));
        let mut method = Method::load(program, name, backends).map_err(runtime)?;
        let declared = &method.meta().inputs;
        let bytes = read_numbered(&self.folder, "input", declared.len())?;
        let inputs = declared.iter().zip(bytes);
        let inputs = inputs.map(|(info, bytes)| OwnedTensor::from_bytes(info.clone(), &bytes));
        let inputs = inputs.collect::<Result<Vec<_>, _>>().map_err(runtime)?;
        for (index, output) in method.run(&inputs).map_err(runtime)?.iter().enumerate() {
            let path = self.folder.join(format!("output{index}"));
            std::fs::write(&path, output.bytes()).map_err(Error::io("write", &path))?;
        }
        Ok(())
    }
}

fn read_numbered(folder: &Path, stem: &str, count: usize) -> Result<Vec<Vec<u8>>, Error> {
    let paths = (0..count).map(|index| folder.join(format!("{stem}{index}")));
    let read = |path: PathBuf| std::fs::read(&path).map_err(Error::io("read", &path));
    paths.map(read).collect()
}
