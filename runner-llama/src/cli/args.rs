//! Options that several commands share.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ptero_backend_qnn::Performance;
use ptero_runtime::Profiler;

use super::output::{self, Kind};
use super::{Failure, console, profile, supervisor};
use crate::{Embedder, Error, Finding, LoadOptions, Model, Severity, Speculation};

/// Set, it makes a CPU file draft as the NPU would, for the benchmark that counts the NPU's calls.
const AS_NPU_VARIABLE: &str = "PTERO_DRAFT_AS_NPU";

/// Where and how a model runs.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Backend")]
pub(super) struct BackendArgs {
    /// Threads for a CPU file [default: all cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// A .ptd file with the weights of an ExecuTorch file; repeat it for more [default: the one
    /// named like the .pte file]
    #[arg(long, value_name = "FILE")]
    pub data: Vec<PathBuf>,
    /// Qualcomm's SDK, or a folder with its libraries [default: QNN_SDK_ROOT, the cache,
    /// LD_LIBRARY_PATH]
    #[arg(long, value_name = "DIR")]
    pub qnn_sdk: Option<PathBuf>,
    /// The NPU's clocks while it works [default: burst]
    #[arg(long, value_name = "MODE", value_parser = performance_parser())]
    pub performance: Option<Performance>,
    /// Draft tokens from the text so far, to save calls; the answer stays the same [default: auto,
    /// which is lookup where it costs nothing]
    #[arg(long, value_name = "HOW", value_parser = ["auto", "off", "lookup"])]
    pub speculate: Option<String>,
    /// Draft them with this small model, which has the same tokenizer
    #[arg(long, value_name = "FILE", conflicts_with = "speculate")]
    pub draft: Option<PathBuf>,
    /// The most memory for the caches of earlier prompts [default for serve: 256, or a full
    /// context's cache if that is more]
    #[arg(long, value_name = "MIB")]
    pub cache_mb: Option<usize>,
    /// Print the time by method and operator, and write a Chrome trace
    #[arg(long, value_name = "TRACE", num_args = 0..=1, default_missing_value = "ptero-trace.json")]
    pub profile: Option<PathBuf>,
    /// Show the log of Qualcomm's library
    #[arg(short, long)]
    pub verbose: bool,
}

fn performance_parser() -> impl TypedValueParser<Value = Performance> {
    PossibleValuesParser::new(Performance::ALL.map(|(_, name)| name)).try_map(|typed| {
        let known = Performance::ALL.iter().find(|(_, name)| *name == typed);
        known.map(|&(mode, _)| mode).ok_or("unknown mode")
    })
}

impl BackendArgs {
    /// Refuses a trace that would replace a file of another kind, or one of the command's `others`.
    pub fn check_trace<'a>(
        &self,
        others: impl IntoIterator<Item = Option<&'a Path>>,
    ) -> Result<(), Failure> {
        let others = others.into_iter().flatten();
        let check = |trace| output::check("--profile", trace, Kind::Trace, others);
        self.profile.as_deref().map_or(Ok(()), check)
    }

    /// `options`, with what these flags set.
    pub fn over(&self, options: LoadOptions) -> LoadOptions {
        let cache_bytes = self.cache_mb.map(|mib| mib.saturating_mul(1 << 20));
        LoadOptions {
            threads: self.threads,
            data: self.data.clone(),
            qnn_sdk: self.qnn_sdk.clone(),
            performance: self.performance,
            speculation: match (&self.draft, self.speculate.as_deref()) {
                (Some(path), _) => Speculation::Draft(path.clone()),
                (None, Some("lookup")) => Speculation::Lookup,
                (None, Some("off")) => Speculation::Off,
                (None, Some(_)) => Speculation::Auto,
                (None, None) => options.speculation.clone(),
            },
            draft_as_npu: std::env::var_os(AS_NPU_VARIABLE).is_some_and(|it| !it.is_empty()),
            cache_bytes: cache_bytes.or(options.cache_bytes),
            profiler: self.profile.is_some().then(Profiler::new),
            ..options
        }
    }

    /// Loads a model, runs `work` on it, and then reports the profile if one was asked for.
    pub fn with_model(
        &self,
        file: &Path,
        options: LoadOptions,
        work: impl FnOnce(&mut Model) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let load = |options: &LoadOptions| Model::load(file, options);
        self.with(file, options, load, Model::findings, work)
    }

    /// The same for an embedding model or a reranker.
    pub fn with_embedder(
        &self,
        file: &Path,
        work: impl FnOnce(&mut Embedder) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let load = |options: &LoadOptions| Embedder::load(file, options);
        self.with(file, LoadOptions::default(), load, Embedder::findings, work)
    }

    fn with<M>(
        &self,
        file: &Path,
        options: LoadOptions,
        load: impl FnOnce(&LoadOptions) -> Result<M, Error>,
        findings: impl FnOnce(&M) -> &[Finding],
        work: impl FnOnce(&mut M) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.check_trace([Some(file)])?;
        ptero_backend_qnn::diagnostics::set_verbose(self.verbose);
        let options = self.over(options);
        supervisor::step(format!("loading {}", file.display()));
        let mut model = load(&options)?;
        for finding in findings(&model) {
            if self.verbose || finding.severity > Severity::Note {
                console::finding(finding);
            }
        }
        supervisor::step("running the model");
        work(&mut model)?;
        if let Some((trace, profiler)) = self.profile.as_ref().zip(options.profiler) {
            profile::report(&profiler.take_events(), trace)?;
        }
        supervisor::step("releasing the model");
        Ok(())
    }
}
