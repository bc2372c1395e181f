//! Options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use ptero_backend_qnn::Performance;
use ptero_runtime::Profiler;

use super::console::{self, note};
use super::{Failure, profile, supervisor};
use crate::{Generation, LoadOptions, Model, Severity};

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

/// How an answer is produced.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Generation")]
pub(super) struct GenerationArgs {
    /// The longest answer [default: until a stop token or a full context]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// 0 always takes the best token; more gives more variety
    #[arg(
        long,
        value_name = "T",
        default_value_t = 0.0,
        allow_negative_numbers = true
    )]
    temperature: f32,
    /// Draw from the K best tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the best tokens that together hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Whether a model such as Qwen3 reasons before it answers [default: the template's choice]
    #[arg(long)]
    thinking: Option<Switch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl GenerationArgs {
    pub fn generation(&self) -> Result<Generation, Failure> {
        let mut generation = Generation {
            max_new_tokens: self.max_new_tokens,
            ..Generation::default()
        };
        generation.template.enable_thinking = self.thinking.map(|it| it == Switch::On);
        let sampling = &mut generation.sampling;
        sampling.temperature = self.temperature;
        sampling.top_k = self.top_k.unwrap_or(0);
        sampling.top_p = self.top_p.unwrap_or(1.0);
        sampling.seed = self.seed;
        crate::Sampler::new(*sampling)?;
        let draws = self.top_k.is_some() || self.top_p.is_some() || self.seed.is_some();
        if draws && self.temperature == 0.0 {
            note("--top-k, --top-p and --seed have no effect without a --temperature above 0");
        }
        Ok(generation)
    }

    /// Says so if `--thinking` cannot change the prompt.
    pub fn check_thinking(&self, model: &Model, uses_template: bool) {
        let template = model.chat_template().filter(|_| uses_template);
        let reads_it = template.is_some_and(|it| it.config().template.contains("enable_thinking"));
        if self.thinking.is_some() && !reads_it {
            note("--thinking has no effect, as no chat template with that switch is in use");
        }
    }
}
