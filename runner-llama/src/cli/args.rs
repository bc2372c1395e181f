//! Options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ptero_backend_qnn::Performance;
use ptero_runtime::Profiler;

use super::console;
use super::{Failure, profile, supervisor};
use crate::{LoadOptions, Model, Severity, Speculation};

/// Where and how a model runs.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Backend")]
pub(super) struct BackendArgs {
    /// Threads for a CPU file [default: all cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Qualcomm's SDK, or a folder with its libraries [default: QNN_SDK_ROOT, the cache,
    /// LD_LIBRARY_PATH]
    #[arg(long, value_name = "DIR")]
    pub qnn_sdk: Option<PathBuf>,
    /// The NPU's clocks while the model is loaded [default: burst]
    #[arg(long, value_name = "MODE", value_parser = performance_parser())]
    pub performance: Option<Performance>,
    /// Guess tokens from the text so far, to save calls; the answer stays the same [default: off]
    #[arg(long, value_name = "HOW", value_parser = ["off", "lookup"])]
    pub speculate: Option<String>,
    /// Guess them with this small model, which has the same tokenizer
    #[arg(long, value_name = "FILE", conflicts_with = "speculate")]
    pub draft: Option<PathBuf>,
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
    /// Loads a model, runs `work` on it, and then reports the profile if one was asked for.
    pub fn with_model(
        &self,
        file: &std::path::Path,
        mut options: LoadOptions,
        work: impl FnOnce(&mut Model) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if let Some(trace) = &self.profile {
            if trace.extension().is_some_and(|it| it == "pte") {
                return Err(Failure::usage(format!(
                    "--profile would write its trace over {}; name a .json file",
                    trace.display()
                )));
            }
            console::check_writable(trace)?;
        }
        ptero_backend_qnn::diagnostics::set_verbose(self.verbose);
        options.threads = self.threads;
        options.qnn_sdk.clone_from(&self.qnn_sdk);
        options.performance = self.performance;
        options.speculation = match (&self.draft, self.speculate.as_deref()) {
            (Some(path), _) => Speculation::Draft(path.clone()),
            (None, Some("lookup")) => Speculation::Lookup,
            (None, _) => Speculation::Off,
        };
        options.profiler = self.profile.is_some().then(Profiler::new);
        supervisor::step(format!("loading {}", file.display()));
        let mut model = Model::load(file, &options)?;
        for finding in model.findings() {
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
