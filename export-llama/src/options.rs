//! What a user may choose.

use std::ffi::OsString;
use std::path::PathBuf;

use ptero_checkpoint::SourceOptions;
use ptero_pipeline::{Backend, Effort, Goal, Mode, Options, Recipe, Soc};
use ptero_problem::{Text, option, option_set, text};

/// The choices for an [`Export`](crate::Export).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// What runs the file.
    pub backend: Backend,
    /// The chip. For the CPU it is optional, and only shapes the recipe.
    pub soc: Option<Soc>,
    /// The program's path. The default is `<model>-<chip>.pte` in the current folder.
    pub output: Option<PathBuf>,
    /// Says that the user did not choose [`output`](Self::output). As with the default name, a
    /// file there is then replaced only if it is an export of the same model.
    pub output_is_default: bool,
    /// How to quantize.
    pub recipe: Recipe,
    /// How long to quantize.
    pub effort: Effort,
    /// A size or a KL, which takes the place of the recipe's bits a weight.
    pub goal: Option<Goal>,
    /// Which methods to make.
    pub mode: Mode,
    /// The lengths of the file, each the most tokens of prompt and answer. A runner takes the
    /// shortest that holds the text. The default is 4096, or the model's limit if less, with shorter
    /// lengths beside it where the chip lets methods share their weights.
    pub contexts: Vec<usize>,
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
    pub const DEFAULT_MAX_KL: f64 = Options::DEFAULT_MAX_KL;

    /// The defaults for the NPU of `soc`.
    pub fn for_npu(soc: Soc) -> Self {
        Self::with(Options::for_npu(soc))
    }

    /// The defaults for the CPU alone.
    pub fn for_cpu() -> Self {
        Self::with(Options::for_cpu())
    }

    fn with(general: Options) -> Self {
        Self {
            backend: general.backend,
            soc: general.soc,
            output: general.output,
            output_is_default: general.output_is_default,
            recipe: general.recipe,
            effort: general.effort,
            goal: general.goal,
            shards: general.shards,
            optimization_level: general.optimization_level,
            max_kl: general.max_kl,
            max_emulator_kl: general.max_emulator_kl,
            dump_layers: general.dump_layers,
            emulator: general.emulator,
            seed: general.seed,
            qnn_sdk: general.qnn_sdk,
            accept_qnn_license: general.accept_qnn_license,
            cache: general.cache,
            dump_ir: general.dump_ir,
            worker: general.worker,
            verbose: general.verbose,
            mode: Mode::Hybrid,
            contexts: Vec::new(),
            prefill: None,
            calibration: Vec::new(),
            source: SourceOptions::default(),
            bos_id: None,
            stop_ids: Vec::new(),
        }
    }

    /// The choices that are not about language.
    pub(crate) fn general(&self) -> Options {
        let mut general = Options::for_cpu();
        general.backend = self.backend;
        general.soc = self.soc;
        general.output = self.output.clone();
        general.output_is_default = self.output_is_default;
        general.recipe = self.recipe.clone();
        general.effort = self.effort;
        general.goal = self.goal;
        general.shards = self.shards;
        general.optimization_level = self.optimization_level;
        general.max_kl = self.max_kl;
        general.max_emulator_kl = self.max_emulator_kl;
        general.dump_layers = self.dump_layers.clone();
        general.emulator = self.emulator;
        general.seed = self.seed;
        general.qnn_sdk = self.qnn_sdk.clone();
        general.accept_qnn_license = self.accept_qnn_license;
        general.cache = self.cache.clone();
        general.dump_ir = self.dump_ir.clone();
        general.worker = self.worker.clone();
        general.verbose = self.verbose;
        general
    }

    /// A sentence for each of the other choices that this export has no use for.
    pub(crate) fn without_effect(&self) -> Vec<Text> {
        let mut sentences = Vec::new();
        if self.prefill.is_some() && self.mode == Mode::Kv {
            sentences.push(text![
                option("prefill"),
                " has no effect with ",
                option_set("mode", "kv")
            ]);
        }
        if !self.calibration.is_empty() && self.recipe.quantization().is_none() {
            sentences.push(text![option("calibration"), " has no effect with fp16"]);
        }
        if self.backend == Backend::Cpu && self.contexts.iter().min() != self.contexts.iter().max()
        {
            sentences.push(text![
                "the shorter lengths of ",
                option("context"),
                " have no effect with ",
                option_set("backend", "cpu"),
                ", as the CPU reads only the slots in use"
            ]);
        }
        sentences
    }
}
