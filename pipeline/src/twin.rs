//! The program for the CPU, loaded so that it can be checked.

use std::path::{Path, PathBuf};

use ptero_backend_cpu::{CpuBackend, CpuTarget};
use ptero_exir::{Graph, Partitioned, Preprocess, Preprocessed, Tensor};
use ptero_problem::problem;
use ptero_runner_llama::Manifest;
use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;

use crate::calls;
use crate::error::Error;
use crate::network::Network;

/// A network's methods, whose shards are compiled. It refers to their files.
pub(crate) struct Lowered {
    pub methods: Vec<Network>,
    pub partitioned: Partitioned,
    pub shards: Vec<Preprocessed>,
}

impl Lowered {
    /// Packs `methods` for the CPU, into `folder`.
    pub fn for_cpu(methods: Vec<Network>, folder: &Path) -> Result<Self, Error> {
        let target = CpuTarget::new();
        let partitioned = ptero_exir::partition(&graphs(&methods), &[&target], &[])?;
        let mut shards = Vec::new();
        for (index, shard) in partitioned.shards().iter().enumerate() {
            let folder = folder.join(format!("shard{index}"));
            std::fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
            shards.push(target.preprocess(&shard.graphs, &folder)?);
        }
        Ok(Self {
            methods,
            partitioned,
            shards,
        })
    }

    pub fn is_for_npu(&self) -> bool {
        let mut shards = self.shards.iter();
        shards.any(|it| it.backend_id == ptero_backend_qnn::BACKEND_ID)
    }

    pub fn emit_into(&self, program: &mut ProgramBuilder) -> Result<(), Error> {
        let shards = self.shards.clone();
        Ok(ptero_exir::emit_into(program, &self.partitioned, shards)?)
    }

    /// Writes a program with only these methods, and what a runner needs to call them.
    pub fn write_alone(
        &self,
        path: &Path,
        add_metadata: impl Fn(&Network, &mut ProgramBuilder),
    ) -> Result<(), Error> {
        let mut program = ProgramBuilder::new();
        self.emit_into(&mut program)?;
        add_metadata(&self.methods[0], &mut program);
        let mut manifest = Manifest::new("", 0);
        manifest.set_methods(self.methods.iter().map(Network::roles).collect());
        program.add_named_data(Manifest::KEY, manifest.to_bytes());
        program.write_to_path(path)?;
        Ok(())
    }
}

pub(crate) fn graphs(methods: &[Network]) -> Vec<Graph> {
    methods.iter().map(|it| it.graph().clone()).collect()
}

/// The twin takes as many threads as the rest of an export.
pub(crate) fn cpu_backend() -> Result<CpuBackend, Error> {
    let options = ptero_backend_cpu::Options::default().with_threads(rayon::current_num_threads());
    Ok(CpuBackend::new(options).map_err(ptero_exir::Error::external)?)
}

/// The quantized network as a program for the CPU, which rounds wherever the NPU does.
pub struct Twin {
    lowered: Lowered,
    program: Program,
    backend: CpuBackend,
    _file: Temporary,
}

struct Temporary(PathBuf);

impl Drop for Temporary {
    fn drop(&mut self) {
        // This only frees its room early. It goes with the scratch folder in any case.
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Twin {
    /// Writes the program to `path` for as long as the twin lives.
    pub(crate) fn load(
        lowered: Lowered,
        path: PathBuf,
        add_metadata: impl Fn(&Network, &mut ProgramBuilder),
    ) -> Result<Self, Error> {
        lowered.write_alone(&path, add_metadata)?;
        Ok(Self {
            lowered,
            program: Program::open(&path)?,
            backend: cpu_backend()?,
            _file: Temporary(path),
        })
    }

    pub(crate) fn into_lowered(self) -> Lowered {
        self.lowered
    }

    /// The program, for a kind that has a runner of its own.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The backend that runs it.
    pub fn backend(&self) -> &dyn ptero_runtime::Backend {
        &self.backend
    }

    pub(crate) fn method(&self, name: &str) -> Result<&Network, Error> {
        let mut methods = self.lowered.methods.iter();
        let missing = || Error::Mismatch(problem!("the twin has no method `{name}`"));
        let found = methods.find(|it| it.graph().name() == name);
        found.ok_or_else(missing)
    }

    /// Calls `method` with the inputs of each of `samples`, which may be real values.
    pub fn call(&self, method: &str, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>, Error> {
        let graph = self.method(method)?.graph();
        let inputs = samples.iter().map(|it| calls::encode(graph, it));
        let inputs = inputs.collect::<Result<_, _>>()?;
        let outputs = calls::run(&self.program, &[&self.backend], method, inputs)?;
        let outputs = outputs.into_iter();
        outputs.map(|it| calls::decode(graph, it)).collect()
    }
}
