//! What a user may choose.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use ptero_checkpoint::SourceOptions;
use ptero_pipeline::{Backend, Mode, Options, Soc};
use ptero_problem::{Text, option, option_set, text};

/// The choices for an [`Export`](crate::Export). Those for any network, such as `output` and
/// `recipe`, are the fields of the [`Options`] that it dereferences to.
#[derive(Clone, Debug)]
pub struct ExportOptions {
    general: Options,
    /// Which methods to make.
    pub mode: Mode,
    /// The lengths of the file, each the most tokens of prompt and answer. A runner takes the
    /// shortest that holds the text. The default is 4096, or the model's limit if less, with shorter
    /// lengths beside it where the chip lets methods share their weights.
    pub contexts: Vec<usize>,
    /// The tokens in one prefill call. The default is 128, or less in a short context.
    pub prefill: Option<usize>,
    /// Text files to calibrate on, before the built-in text. A model with an image encoder also
    /// takes pictures and folders of them. For a `.pt2` file, NumPy's arrays.
    pub calibration: Vec<PathBuf>,
    /// For a program from `torch.export`, the shapes of inputs with dynamic sizes, by name.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Where the model's files are.
    pub source: SourceOptions,
    /// The token before a plain prompt, in place of the tokenizer's.
    pub bos_id: Option<u32>,
    /// Tokens that end an answer, besides the model's own.
    pub stop_ids: Vec<u32>,
}

impl Deref for ExportOptions {
    type Target = Options;

    fn deref(&self) -> &Options {
        &self.general
    }
}

impl DerefMut for ExportOptions {
    fn deref_mut(&mut self) -> &mut Options {
        &mut self.general
    }
}

impl ExportOptions {
    /// The default of [`max_kl`](Options::max_kl).
    pub const DEFAULT_MAX_KL: f64 = Options::DEFAULT_MAX_KL;
    /// The default of [`min_cosine`](Options::min_cosine).
    pub const DEFAULT_MIN_COSINE: f64 = Options::DEFAULT_MIN_COSINE;
    /// The default of [`min_emulator_cosine`](Options::min_emulator_cosine).
    pub const DEFAULT_MIN_EMULATOR_COSINE: f64 = Options::DEFAULT_MIN_EMULATOR_COSINE;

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
            general,
            mode: Mode::Hybrid,
            contexts: Vec::new(),
            prefill: None,
            calibration: Vec::new(),
            shapes: BTreeMap::new(),
            source: SourceOptions::default(),
            bos_id: None,
            stop_ids: Vec::new(),
        }
    }

    /// The choices for the pipeline.
    pub(crate) fn general(&self) -> Options {
        self.general.clone()
    }

    /// The options that were given, of those that only some kinds of model have a use for.
    pub(crate) fn given(&self) -> impl Iterator<Item = Particular> {
        let emulator_cosine = self.min_emulator_cosine;
        let settings = [
            ("mode", self.mode != Mode::Hybrid),
            ("context", !self.contexts.is_empty()),
            ("prefill", self.prefill.is_some()),
            ("bos_id", self.bos_id.is_some()),
            ("stop_ids", !self.stop_ids.is_empty()),
            ("max_kl", self.max_kl != Self::DEFAULT_MAX_KL),
            ("max_emulator_kl", self.max_emulator_kl.is_some()),
            ("min_cosine", self.min_cosine != Self::DEFAULT_MIN_COSINE),
            (
                "min_emulator_cosine",
                emulator_cosine != Self::DEFAULT_MIN_EMULATOR_COSINE,
            ),
        ];
        let inputs = [
            ("calibration", !self.calibration.is_empty()),
            ("shape", !self.shapes.is_empty()),
            ("config", self.source.config.is_some()),
            ("tokenizer", self.source.tokenizer.is_some()),
            ("adapter", self.source.adapter.is_some()),
            ("spinquant", self.source.spinquant.is_some()),
        ];
        let given = |is_input| {
            move |(name, is_given): (_, bool)| is_given.then_some(Particular { name, is_input })
        };
        let settings = settings.into_iter().filter_map(given(false));
        settings.chain(inputs.into_iter().filter_map(given(true)))
    }

    /// A sentence for each choice that this export of a language model has no use for.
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

/// An option that only some kinds of model have a use for.
pub(crate) struct Particular {
    pub name: &'static str,
    /// Whether it says what to export, so that a file made without it would be the wrong one.
    pub is_input: bool,
}
