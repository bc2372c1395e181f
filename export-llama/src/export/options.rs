//! What a user may choose, and the choices once they have been checked against the model.

use std::ffi::OsString;
use std::path::PathBuf;

use ptero_backend_qnn::{Arch, Soc};
use ptero_problem::{Text, option, option_set, problem, text};
use serde::{Deserialize, Serialize};

use crate::checkpoint::SourceOptions;
use crate::{Error, Recipe};

/// What runs the exported file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Qualcomm's NPU, with a twin for the CPU beside it
    #[default]
    Qnn,
    /// The CPU alone, which needs no SDK
    Cpu,
}

/// Which methods a file has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// One method for the prompt and one for each new token
    #[default]
    Hybrid,
    /// One method, which reads the prompt token by token too
    Kv,
}

/// How much time quantizing may take for a better result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Effort {
    /// A quarter of the text, for a first look
    Quick,
    /// The recipe's amount of text
    #[default]
    Normal,
    /// Nearly three times the text, some of it the model's own
    High,
}

impl Effort {
    /// The calibration text, over the normal amount.
    pub(super) fn factor(self) -> f64 {
        match self {
            Self::Quick => 0.25,
            Self::Normal => 1.0,
            Self::High => 2.75,
        }
    }
}

/// What to aim for, in place of a recipe's bits a weight.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Goal {
    /// The least KL in a program of at most this size.
    FileBytes(u64),
    /// The least KL with at most so many bytes of weights read for each token.
    ReadBytes(u64),
    /// The smallest file with at most this KL on the held-out text. It may quantize three times.
    Kl(f64),
}

impl Goal {
    pub(super) fn option(self) -> &'static str {
        match self {
            Self::FileBytes(_) => "target_size",
            Self::ReadBytes(_) => "target_read",
            Self::Kl(_) => "target_kl",
        }
    }
}

/// The choices for an [`Export`](super::Export).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// What runs the file.
    pub backend: Backend,
    /// The chip. For the CPU it is optional, and only shapes the recipe.
    pub soc: Option<Soc>,
    /// The program's path. The default is `<model>-<chip>.pte` in the current folder.
    pub output: Option<PathBuf>,
    /// How to quantize.
    pub recipe: Recipe,
    /// How long to quantize.
    pub effort: Effort,
    /// A size or a KL, which takes the place of the recipe's bits a weight.
    pub goal: Option<Goal>,
    /// Which methods to make.
    pub mode: Mode,
    /// The most tokens of prompt and answer. The default is 4096, or the model's limit if less, with
    /// shorter lengths beside it where the chip lets methods share their weights.
    pub context: Option<usize>,
    /// Further lengths, each below `context`. A runner takes the shortest that holds the text.
    pub shorter_contexts: Vec<usize>,
    /// The tokens in one prefill call. The default is 128, or less in a short context.
    pub prefill: Option<usize>,
    /// The number of context binaries. The default gives the head its own, and keeps the others
    /// within about 1 GB and the host's memory.
    pub shards: Option<usize>,
    /// How hard Qualcomm's compiler works, from 1 to 3. The default is 1.
    pub optimization_level: Option<u8>,
    /// Text files to calibrate on, before the built-in text.
    pub calibration: Vec<PathBuf>,
    /// The KL divergence from the float model above which the export is rejected.
    pub max_kl: f64,
    /// The KL divergence of Qualcomm's emulator from the twin above which the export is rejected,
    /// and above which a device fails its selftest. The default is 0.03, or 0.05 on a v68 NPU.
    pub max_emulator_kl: Option<f64>,
    /// A folder for each layer's output on the twin and on the emulator, as NumPy files.
    pub dump_layers: Option<PathBuf>,
    /// Makes a file that the x86 emulator can load: its methods do not share their weights.
    pub emulator: bool,
    /// Seeds the rotations and the model's own calibration text.
    pub seed: u64,
    /// Where the model's files are.
    pub source: SourceOptions,
    /// The token before a plain prompt, in place of the tokenizer's.
    pub bos_id: Option<u32>,
    /// Tokens that end an answer, besides the model's own.
    pub stop_ids: Vec<u32>,
    /// Qualcomm's SDK, if it is not in the usual places.
    pub qnn_sdk: Option<PathBuf>,
    /// Allows Qualcomm's libraries to be downloaded if none are found.
    pub accept_qnn_license: bool,
    /// Where finished quantizations are kept for later exports. `None` keeps nothing.
    pub cache: Option<PathBuf>,
    /// A folder for the graph's text after each pass.
    pub dump_ir: Option<PathBuf>,
    /// A program and its arguments that call [`serve_as_worker`](crate::serve_as_worker). With it,
    /// Qualcomm's library runs in child processes, so a crash is an error and its memory returns.
    pub worker: Option<Vec<OsString>>,
    /// Lets the log of Qualcomm's library through to stderr.
    pub verbose: bool,
}

impl ExportOptions {
    /// The default of [`max_kl`](Self::max_kl).
    pub const DEFAULT_MAX_KL: f64 = 0.25;

    /// The defaults for the NPU of `soc`.
    pub fn for_npu(soc: Soc) -> Self {
        Self {
            backend: Backend::Qnn,
            soc: Some(soc),
            ..Self::for_cpu()
        }
    }

    /// The defaults for the CPU alone.
    pub fn for_cpu() -> Self {
        Self {
            backend: Backend::Cpu,
            soc: None,
            output: None,
            recipe: Recipe::default(),
            effort: Effort::Normal,
            goal: None,
            mode: Mode::Hybrid,
            context: None,
            shorter_contexts: Vec::new(),
            prefill: None,
            shards: None,
            optimization_level: None,
            calibration: Vec::new(),
            max_kl: Self::DEFAULT_MAX_KL,
            max_emulator_kl: None,
            dump_layers: None,
            emulator: false,
            seed: 0,
            source: SourceOptions::default(),
            bos_id: None,
            stop_ids: Vec::new(),
            qnn_sdk: None,
            accept_qnn_license: false,
            cache: ptero_backend_qnn::cache_dir().map(|folder| folder.join("quantized")),
            dump_ir: None,
            worker: None,
            verbose: false,
        }
    }

    pub(super) fn emulator_limit(&self) -> f64 {
        // Its cache has 8 bits, so one rounding that differs weighs more.
        let is_v68 = self.soc.is_some_and(|soc| soc.arch == Arch::V68);
        self.max_emulator_kl
            .unwrap_or(if is_v68 { 0.05 } else { 0.03 })
    }

    /// Refuses what is wrong for any model.
    pub(super) fn check(&self) -> Result<(), Error> {
        let for_cpu = self.backend == Backend::Cpu;
        let problem = if !for_cpu && self.soc.is_none() {
            problem!("the NPU needs a chip"; "name it with ", option("soc"))
        } else if for_cpu && self.recipe.quantize().is_none() {
            problem!("fp16 runs only on the NPU"; "give ", option_set("backend", "cpu"), " another recipe")
        } else if self.max_kl.is_nan() || self.max_kl < 0.0 {
            problem!(option("max_kl"), " must be zero or more")
        } else if self
            .max_emulator_kl
            .is_some_and(|it| it.is_nan() || it < 0.0)
        {
            problem!(option("max_emulator_kl"), " must be zero or more")
        } else if self.shards == Some(0) {
            problem!(option("shards"), " must be at least 1")
        } else if !matches!(self.optimization_level, None | Some(1..=3)) {
            problem!(option("optimization_level"), " must be 1, 2 or 3")
        } else {
            return Ok(());
        };
        Err(Error::Option(problem))
    }

    /// A sentence for each option that this export has no use for.
    pub(super) fn without_effect(&self) -> Vec<Text> {
        let cpu = (self.backend == Backend::Cpu).then(|| option_set("backend", "cpu"));
        let kv = (self.mode == Mode::Kv).then(|| option_set("mode", "kv"));
        let fp16 = self.recipe.quantize().is_none().then(|| text!["fp16"]);
        let (cpu, kv, fp16) = (cpu.as_ref(), kv.as_ref(), fp16.as_ref());
        [
            ("shards", self.shards.is_some(), cpu),
            ("optimization_level", self.optimization_level.is_some(), cpu),
            ("emulator", self.emulator, cpu),
            (
                "max_emulator_kl",
                self.max_emulator_kl.is_some(),
                cpu.or(fp16),
            ),
            ("dump_layers", self.dump_layers.is_some(), cpu.or(fp16)),
            ("qnn_sdk", self.qnn_sdk.is_some(), cpu),
            ("prefill", self.prefill.is_some(), kv),
            ("calibration", !self.calibration.is_empty(), fp16),
            ("seed", self.seed != 0, fp16),
            ("effort", self.effort != Effort::Normal, fp16),
        ]
        .into_iter()
        .filter_map(|(name, is_given, cause)| Some((name, cause.filter(|_| is_given)?)))
        .map(|(name, cause)| text![option(name), " has no effect with ", cause])
        .chain(
            cpu.filter(|_| !self.shorter_contexts.is_empty())
                .map(|cause| {
                    text![
                        "the shorter lengths of ",
                        option("context"),
                        " have no effect with ",
                        cause,
                        ", as the CPU reads only the slots in use"
                    ]
                }),
        )
        .collect()
    }
}
