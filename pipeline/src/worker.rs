//! Every call into Qualcomm's library, as a job that can run in a child process.

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ptero_backend_qnn::export::{Compiled, Compiler, Options};
use ptero_backend_qnn::{BACKEND_ID, QnnBackend, Sdk};
use ptero_exir::{Graph, Partitioner, Support, Tensor, store};
use ptero_runtime::{Backend, Program};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::calls::{self, Arguments};
use crate::error::Error;
use crate::machine::peak_memory;
use crate::report::CpuNode;
use crate::twin::cpu_backend;

pub(crate) const PROGRAM_FILE: &str = "program.pte";
const OUTCOME_FILE: &str = "outcome.json";
const VALUES_FILE: &str = "values.tensor";

/// Calls on the emulator that a kind of network makes with its own runner. They may be sent to
/// another process.
pub trait Emulation: Serialize + DeserializeOwned {
    /// Loads `program` on `backends`, and gives the results, one row after the other.
    fn run(&self, program: &Program, backends: &[&dyn Backend]) -> Result<Vec<f32>, Error>;
}

/// For a worker whose kinds of network have no runner of their own.
impl Emulation for () {
    fn run(&self, _: &Program, _: &[&dyn Backend]) -> Result<Vec<f32>, Error> {
        Ok(Vec::new())
    }
}

/// Runs jobs here, or hands them to the program that `command` names.
#[derive(Clone, Debug)]
pub(crate) struct Worker {
    pub command: Option<Vec<OsString>>,
    pub sdk: PathBuf,
    pub verbose: bool,
}

/// One method of a program, on Qualcomm's emulator.
pub struct Emulator<'a> {
    pub(crate) worker: &'a Worker,
    /// Holds the [program](PROGRAM_FILE).
    pub(crate) folder: &'a Path,
    pub(crate) graph: &'a Graph,
    pub(crate) name: &'a str,
}

#[derive(Serialize, Deserialize)]
struct Job<E> {
    sdk: PathBuf,
    verbose: bool,
    /// Holds the job's files.
    folder: PathBuf,
    task: Task<E>,
}

#[derive(Serialize, Deserialize)]
enum Task<E> {
    /// Compiles the graphs that are saved in the folder.
    Compile(Options),
    /// Lists the nodes of those graphs that the NPU does not take.
    Validate(Options),
    /// Calls a method of the program in the folder. The arguments are in files there.
    Call {
        method: String,
        calls: usize,
        inputs: usize,
    },
    /// Hands that program to a kind's own runner.
    Emulate(E),
}

#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    compiled: Option<Compiled>,
    refused: Vec<CpuNode>,
    peak_memory: Option<u64>,
}

/// Does one job for the export that started this process as its
/// [worker](crate::Options::worker). The job comes on stdin, and the process exits at once if the
/// export ends first.
pub fn serve_as_worker<E: Emulation>() -> Result<(), Error> {
    let mut line = String::new();
    let read = io::stdin().lock().read_line(&mut line);
    let job = read.and_then(|_| Ok(serde_json::from_str::<Job<E>>(&line)?));
    let job = job.map_err(Error::io("read a job from", Path::new("stdin")))?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    let mut outcome = job.run()?;
    outcome.peak_memory = peak_memory();
    let path = job.folder.join(OUTCOME_FILE);
    let json = serde_json::to_vec(&outcome).expect("plain data");
    fs::write(&path, json).map_err(Error::io("write", &path))
}

impl Emulator<'_> {
    /// The method's name in the program.
    pub fn method(&self) -> &str {
        self.name
    }

    /// Calls the method with the inputs of each of `samples`, which may be real values.
    pub fn call(&self, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>, Error> {
        for (call, sample) in samples.iter().enumerate() {
            let inputs = calls::encode(self.graph, sample)?;
            write_arguments(self.folder, "input", call, inputs)?;
        }
        let task: Task<()> = Task::Call {
            method: self.name.into(),
            calls: samples.len(),
            inputs: self.graph.inputs().len(),
        };
        self.worker.run(&self.doing(), self.folder, task)?;
        let outputs = |call| {
            let bytes = read_arguments(self.folder, "output", call, self.graph.outputs().len())?;
            calls::decode(self.graph, bytes)
        };
        (0..samples.len()).map(outputs).collect()
    }

    /// Gives what `emulation` gives on the program.
    pub fn run(&self, emulation: impl Emulation) -> Result<Vec<f32>, Error> {
        let task = Task::Emulate(emulation);
        self.worker.run(&self.doing(), self.folder, task)?;
        Ok(store::open_tensor(&self.folder.join(VALUES_FILE))?.load_real()?)
    }

    fn doing(&self) -> String {
        format!("running {} on Qualcomm's emulator", self.name)
    }
}

impl Worker {
    /// Validates and compiles one shard of every method. Also gives the memory that a child
    /// process took for it.
    pub fn compile(
        &self,
        doing: &str,
        graphs: &[Graph],
        options: Options,
        folder: &Path,
    ) -> Result<(Compiled, Option<u64>), Error> {
        store::save_graphs(folder, graphs)?;
        let outcome = self.run(doing, folder, Task::<()>::Compile(options))?;
        let missing = || failure(doing, "the worker gave no binary");
        Ok((outcome.compiled.ok_or_else(missing)?, outcome.peak_memory))
    }

    /// The nodes that the NPU does not take in one of `graphs`.
    pub fn validate(
        &self,
        graphs: &[Graph],
        options: Options,
        folder: &Path,
    ) -> Result<Vec<CpuNode>, Error> {
        store::save_graphs(folder, graphs)?;
        let doing = format!("asking which nodes {} takes", options.soc);
        Ok(self
            .run(&doing, folder, Task::<()>::Validate(options))?
            .refused)
    }

    fn run<E: Emulation>(
        &self,
        doing: &str,
        folder: &Path,
        task: Task<E>,
    ) -> Result<Outcome, Error> {
        let job = Job {
            sdk: self.sdk.clone(),
            verbose: self.verbose,
            folder: folder.to_owned(),
            task,
        };
        let outcome = match self.command.as_deref() {
            Some([program, arguments @ ..]) => {
                let threads = rayon::current_num_threads().to_string();
                let mut command = Command::new(program);
                command.args(arguments).env("RAYON_NUM_THREADS", threads);
                job.delegate(&mut command).map_err(|it| it.to_string())
            }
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

impl<E: Emulation> Job<E> {
    fn delegate(&self, command: &mut Command) -> io::Result<Outcome> {
        let line = serde_json::to_string(self)?;
        let log = match self.verbose {
            true => Stdio::inherit(),
            false => Stdio::piped(),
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
        let json = fs::read(self.folder.join(OUTCOME_FILE))?;
        Ok(serde_json::from_slice(&json)?)
    }

    fn run(&self) -> Result<Outcome, Error> {
        ptero_backend_qnn::diagnostics::set_verbose(self.verbose);
        let mut outcome = Outcome::default();
        let folder = &self.folder;
        match &self.task {
            Task::Compile(options) => outcome.compiled = Some(self.compile(*options)?),
            Task::Validate(options) => outcome.refused = self.validate(*options)?,
            Task::Call {
                method,
                calls,
                inputs,
            } => {
                let calls = (0..*calls).map(|call| read_arguments(folder, "input", call, *inputs));
                let calls = calls.collect::<Result<_, _>>()?;
                let results = self.with_program(|program, backends| {
                    calls::run(program, backends, method, calls)
                })?;
                for (call, outputs) in results.into_iter().enumerate() {
                    write_arguments(folder, "output", call, outputs)?;
                }
            }
            Task::Emulate(emulation) => {
                let values =
                    self.with_program(|program, backends| emulation.run(program, backends))?;
                let values = Tensor::from_f32([values.len()], values)?;
                store::write_tensor(&folder.join(VALUES_FILE), &values)?;
            }
        }
        Ok(outcome)
    }

    fn validate(&self, options: Options) -> Result<Vec<CpuNode>, Error> {
        let compiler = Compiler::new(&Sdk::find(Some(&self.sdk))?, options)?;
        let mut refused = Vec::new();
        for graph in store::load_graphs(&self.folder)? {
            for (id, node) in graph.nodes().filter(|(_, node)| !node.inputs.is_empty()) {
                if let Support::No(reason) = compiler.supports(&graph, id)? {
                    refused.push(CpuNode {
                        name: node.name.clone(),
                        operator: node.op.name().into(),
                        reason,
                    });
                }
            }
        }
        Ok(refused)
    }

    fn compile(&self, options: Options) -> Result<Compiled, Error> {
        let compiler = Compiler::new(&Sdk::find(Some(&self.sdk))?, options)?;
        let graphs = store::load_graphs(&self.folder)?;
        // ExecuTorch has no kernels for what the NPU refuses, so each node must pass.
        ptero_exir::partition(&graphs, &[&compiler], &[])?;
        Ok(compiler.compile(&graphs, &self.folder)?)
    }

    /// Gives `work` the program in the folder, and the backends for the NPU's and the twin's parts.
    fn with_program<T>(
        &self,
        work: impl FnOnce(&Program, &[&dyn Backend]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let program = Program::open(self.folder.join(PROGRAM_FILE))?;
        let is_sharded = program.methods().iter().any(|method| {
            let delegates = method.delegates.iter();
            delegates.filter(|it| it.id == BACKEND_ID).count() > 1
        });
        let qnn = QnnBackend::new()
            .with_sdk(&self.sdk)
            .with_one_context_at_a_time(is_sharded);
        work(&program, &[&qnn, &cpu_backend()?])
    }
}

fn write_arguments(folder: &Path, side: &str, call: usize, all: Arguments) -> Result<(), Error> {
    for (index, bytes) in all.into_iter().enumerate() {
        let path = folder.join(format!("{side}{call}-{index}"));
        fs::write(&path, bytes).map_err(Error::io("write", &path))?;
    }
    Ok(())
}

fn read_arguments(
    folder: &Path,
    side: &str,
    call: usize,
    count: usize,
) -> Result<Arguments, Error> {
    let paths = (0..count).map(|index| folder.join(format!("{side}{call}-{index}")));
    let read = |path: PathBuf| fs::read(&path).map_err(Error::io("read", &path));
    paths.map(read).collect()
}
