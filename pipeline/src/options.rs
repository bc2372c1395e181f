//! What a user may choose for any kind of network.

use std::ffi::OsString;
use std::path::PathBuf;

use ptero_backend_qnn::{Arch, Soc};
use ptero_problem::{Text, option, option_set, problem, text};

use crate::choices::{Backend, Effort, Goal, TwinFile};
use crate::error::Error;
use crate::measure::{DEFAULT_MAX_KL, Limit, Measure};
use crate::recipe::Recipe;

/// The choices for a [`Pipeline`](crate::Pipeline).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What runs the file.
    pub backend: Backend,
    /// The chip. For the CPU it is optional, and only shapes the recipe.
    pub soc: Option<Soc>,
    /// The program's path. The default is `<model>-<chip>.pte` in the current folder.
    pub output: Option<PathBuf>,
    /// Says that the user did not choose [`output`](Self::output). As with the default name, a
    /// file there is then replaced only if it is an export of the same model.
    pub output_is_default: bool,
    /// Which twin goes with the program.
    pub twin: TwinFile,
    /// How to quantize. An exporter may replace the default with one that suits the kind of model.
    pub recipe: Recipe,
    /// How long to quantize.
    pub effort: Effort,
    /// A size or a KL, which takes the place of the recipe's bits a weight.
    pub goal: Option<Goal>,
    /// The number of context binaries of each network. The default gives a head its own, and keeps
    /// the others within about 1 GB and the host's memory.
    pub shards: Option<usize>,
    /// How hard Qualcomm's compiler works, from 1 to 3. The default is 1.
    pub optimization_level: Option<u8>,
    /// For logits, the KL divergence from the float network above which the export is rejected.
    pub max_kl: f64,
    /// The same limit for Qualcomm's emulator against the twin, and for a device's selftest. The
    /// default is 0.03, or 0.05 on a v68 NPU.
    pub max_emulator_kl: Option<f64>,
    /// For other outputs, the mean cosine with the float network's below which the export is
    /// rejected. The default is 0.99.
    pub min_cosine: f64,
    /// The same limit for Qualcomm's emulator against the twin. The default is 0.999.
    pub min_emulator_cosine: f64,
    /// A folder for each block's output on the twin and on the emulator, as NumPy files.
    pub dump_layers: Option<PathBuf>,
    /// Makes a file that the x86 emulator can load: its methods do not share their weights.
    pub emulator: bool,
    /// Seeds all that is random.
    pub seed: u64,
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

impl Options {
    /// The default of [`max_kl`](Self::max_kl).
    pub const DEFAULT_MAX_KL: f64 = DEFAULT_MAX_KL;
    /// The default of [`min_cosine`](Self::min_cosine).
    pub const DEFAULT_MIN_COSINE: f64 = 0.99;
    /// The default of [`min_emulator_cosine`](Self::min_emulator_cosine).
    pub const DEFAULT_MIN_EMULATOR_COSINE: f64 = 0.999;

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
            output_is_default: false,
            twin: TwinFile::Own,
            recipe: Recipe::default(),
            effort: Effort::Normal,
            goal: None,
            shards: None,
            optimization_level: None,
            max_kl: Self::DEFAULT_MAX_KL,
            max_emulator_kl: None,
            min_cosine: Self::DEFAULT_MIN_COSINE,
            min_emulator_cosine: Self::DEFAULT_MIN_EMULATOR_COSINE,
            dump_layers: None,
            emulator: false,
            seed: 0,
            qnn_sdk: None,
            accept_qnn_license: false,
            cache: ptero_backend_qnn::cache_dir().map(|folder| folder.join("quantized")),
            dump_ir: None,
            worker: None,
            verbose: false,
        }
    }

    /// Refuses what is wrong for any network.
    pub fn check(&self) -> Result<(), Error> {
        let for_cpu = self.backend == Backend::Cpu;
        let is_negative = |kl: f64| kl.is_nan() || kl < 0.0;
        let problem = if !for_cpu && self.soc.is_none() {
            problem!("the NPU needs a chip"; "name it with ", option("soc"))
        } else if for_cpu && self.recipe.quantization().is_none() {
            problem!("fp16 runs only on the NPU"; "give ", option_set("backend", "cpu"), " another recipe")
        } else if is_negative(self.max_kl) {
            problem!(option("max_kl"), " must be zero or more")
        } else if self.max_emulator_kl.is_some_and(is_negative) {
            problem!(option("max_emulator_kl"), " must be zero or more")
        } else if !(-1.0..=1.0).contains(&self.min_cosine) {
            problem!(option("min_cosine"), " must be from -1 to 1")
        } else if !(-1.0..=1.0).contains(&self.min_emulator_cosine) {
            problem!(option("min_emulator_cosine"), " must be from -1 to 1")
        } else if self.shards == Some(0) {
            problem!(option("shards"), " must be at least 1")
        } else if !matches!(self.optimization_level, None | Some(1..=3)) {
            problem!(option("optimization_level"), " must be 1, 2 or 3")
        } else {
            return Ok(());
        };
        Err(Error::Option(problem))
    }

    /// The chip to compile for.
    pub(crate) fn npu(&self) -> Option<Soc> {
        self.soc.filter(|_| self.backend == Backend::Qnn)
    }

    /// How far the quantized network may be from the float one.
    pub(crate) fn float_limit(&self, measure: Measure) -> Limit {
        match measure {
            Measure::Kl => Limit::new("max_kl", measure, self.max_kl),
            Measure::Cosine => Limit::new("min_cosine", measure, self.min_cosine),
        }
    }

    /// How far the emulator may be from the twin.
    pub(crate) fn emulator_limit(&self, measure: Measure) -> Limit {
        // Its cache has 8 bits, so one rounding that differs weighs more.
        let is_v68 = self.soc.is_some_and(|soc| soc.arch == Arch::V68);
        let usual_kl = if is_v68 { 0.05 } else { 0.03 };
        let max_kl = self.max_emulator_kl.unwrap_or(usual_kl);
        match measure {
            Measure::Kl => Limit::new("max_emulator_kl", measure, max_kl),
            Measure::Cosine => Limit::new("min_emulator_cosine", measure, self.min_emulator_cosine),
        }
    }

    /// A sentence for each option that this export has no use for.
    pub(crate) fn without_effect(&self) -> Vec<Text> {
        let cpu = (self.backend == Backend::Cpu).then(|| option_set("backend", "cpu"));
        let fp16 = self.recipe.quantization().is_none().then(|| text!["fp16"]);
        let either = cpu.clone().or(fp16.clone());
        let options = [
            ("shards", self.shards.is_some(), &cpu),
            (
                "optimization_level",
                self.optimization_level.is_some(),
                &cpu,
            ),
            ("emulator", self.emulator, &cpu),
            ("max_emulator_kl", self.max_emulator_kl.is_some(), &either),
            ("dump_layers", self.dump_layers.is_some(), &either),
            ("qnn_sdk", self.qnn_sdk.is_some(), &cpu),
            ("seed", self.seed != 0, &fp16),
            ("effort", self.effort != Effort::Normal, &fp16),
        ];
        let mut sentences = Vec::new();
        for (name, is_given, cause) in options {
            if let Some(cause) = cause.as_ref().filter(|_| is_given) {
                sentences.push(text![option(name), " has no effect with ", cause]);
            }
        }
        sentences
    }
}
