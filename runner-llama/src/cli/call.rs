//! `call`: one method of any file, on NumPy's files.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use ptero_runtime::OwnedTensor;
use serde_json::json;

use super::args::BackendArgs;
use super::output::{self, Kind};
use super::{Failure, console, profile, supervisor};
use crate::{LoadOptions, Module, Severity, npy};

/// No method's tensors may need more.
const MAX_INPUT_BYTES: u64 = 8 << 30;

/// The arguments of `call`.
#[derive(Args, Clone, Debug)]
pub struct Call {
    /// Any .pte file
    file: PathBuf,
    /// The method [default: forward, or the only one]
    #[arg(long, value_name = "NAME")]
    method: Option<String>,
    /// A file for each input, in the method's order
    #[arg(long, value_name = "X.npy", num_args = 1..)]
    input: Vec<PathBuf>,
    /// The folder that gets 0.npy, 1.npy and so on
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Call {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        self.backend.check_trace(self.used_files().map(Some))?;
        if self.output.exists() && !self.output.is_dir() {
            let output = self.output.display();
            return Err(Failure::usage(format!(
                "--output names a folder, and {output} is a file"
            )));
        }
        let inputs: Vec<_> = self
            .input
            .iter()
            .map(|path| read(path))
            .collect::<Result<_, _>>()?;
        ptero_backend_qnn::diagnostics::set_verbose(self.backend.verbose);
        let options = self.backend.over(LoadOptions::default());
        supervisor::step(format!("loading {}", self.file.display()));
        let mut module = Module::load(&self.file, &options)?;
        for finding in module.findings() {
            if self.backend.verbose || finding.severity > Severity::Note {
                console::finding(finding);
            }
        }
        let method = match &self.method {
            Some(name) => name.clone(),
            None => module.default_method()?.to_owned(),
        };
        supervisor::step(format!("calling `{method}`"));
        let outputs = module.call(&method, &inputs)?;
        let paths = self.write(&outputs)?;
        if let Some((trace, profiler)) = self.backend.profile.as_ref().zip(options.profiler) {
            profile::report(&profiler.take_events(), trace)?;
        }

        let written = paths.iter().zip(outputs.iter().map(OwnedTensor::info));
        if self.json {
            let outputs = written.map(|(path, info)| {
                json!({"file": path.to_string_lossy(), "type": info.scalar_type.name(), "shape": info.shape})
            });
            let outputs: Vec<_> = outputs.collect();
            return console::print_json(
                &json!({"backend": module.backend(), "method": method, "outputs": outputs}),
            );
        }
        let mut text = String::new();
        for (path, info) in written {
            let _ = writeln!(text, "{}  {info}", path.display());
        }
        console::print(text)
    }

    fn used_files(&self) -> impl Iterator<Item = &Path> {
        let files = [&self.file]
            .into_iter()
            .chain(&self.input)
            .chain(&self.backend.data);
        files.map(PathBuf::as_path)
    }

    fn output_path(&self, index: usize) -> PathBuf {
        self.output.join(format!("{index}.npy"))
    }

    /// Writes none unless all of the files may be replaced.
    fn write(&self, outputs: &[OwnedTensor]) -> Result<Vec<PathBuf>, Failure> {
        std::fs::create_dir_all(&self.output).map_err(|error| {
            Failure::failed(format!("cannot create {}: {error}", self.output.display()))
        })?;
        let paths: Vec<_> = (0..outputs.len())
            .map(|index| self.output_path(index))
            .collect();
        for path in &paths {
            output::check("--output", path, Kind::Array, self.used_files())?;
        }
        for (path, tensor) in paths.iter().zip(outputs) {
            let lacking = || Failure::failed(format!("NumPy has no type for {}", tensor.info()));
            let bytes = npy::encode(tensor).ok_or_else(lacking)?;
            output::write(path, &bytes)?;
        }
        let stale = self.output_path(outputs.len());
        if stale.exists() {
            console::warn(format!("{} is not from this call", stale.display()));
        }
        Ok(paths)
    }
}

fn read(path: &Path) -> Result<OwnedTensor, Failure> {
    let bytes = ptero_files::read(path, MAX_INPUT_BYTES).map_err(|error| error.to_string());
    let tensor = bytes.and_then(|bytes| npy::parse(&bytes));
    tensor.map_err(|problem| Failure::failed(format!("cannot read {}: {problem}", path.display())))
}
