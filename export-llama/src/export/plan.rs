//! What is exported, and for what: all that is settled before a weight is read.

use ptero_exir::Graph;
use ptero_quantizer::{GenericRules, Rules};

use super::journal::Journal;
use super::lengths::Lengths;
use super::npu::Npu;
use super::size::{Budget, Size};
use super::{Backend, Effort, ExportOptions};
use crate::checkpoint::{ModelConfig, ModelSource};
use crate::decoder::{self, Checkpoint, Shape};
use crate::language::Language;
use crate::listener::downloads;
use crate::{Error, Listener, Recipe};

const CALIBRATION_TOKENS: Budget = Budget {
    weight_reads: 1.3e13,
    least: 6144,
};

/// The float model.
pub(super) struct Model {
    pub name: String,
    pub checkpoint: Checkpoint,
    pub language: Language,
    /// The start token that the model's files name, whether or not prompts use it.
    pub named_bos_id: Option<u32>,
}

/// The user's options, fitted to the model and the chip.
pub(super) struct Target {
    pub options: ExportOptions,
    pub recipe: Recipe,
    pub recipe_changes: Vec<String>,
    pub lengths: Lengths,
    pub size: Size,
    /// `None` for the CPU alone.
    pub npu: Option<Npu>,
}

impl Model {
    pub fn open(
        source: &ModelSource,
        language: Language,
        listener: Listener,
    ) -> Result<Self, Error> {
        Ok(Self {
            name: source.name().into(),
            checkpoint: Checkpoint::open(source, &downloads(listener))?,
            language,
            named_bos_id: source.bos_id(),
        })
    }

    /// The float graph for `tokens` at once, with no cache.
    pub fn graph(&self, context: usize, tokens: usize) -> Result<Graph, ptero_exir::Error> {
        decoder::build(&self.checkpoint, context, Shape::window(tokens))
    }
}

impl Target {
    pub fn plan(
        options: ExportOptions,
        model: &ModelConfig,
        journal: &Journal,
    ) -> Result<Self, Error> {
        let lengths = Lengths::of(&options, model)?;
        let (mut recipe, mut recipe_changes) = match options.soc {
            Some(soc) => options.recipe.fitted_to(soc),
            None => (options.recipe.clone(), Vec::new()),
        };
        let size = Size::of(&decoder::outline(model)?, model, &recipe);
        let soc = options.soc.filter(|_| options.backend == Backend::Qnn);
        let npu = soc.map(|soc| Npu::plan(soc, &options, &size, lengths, journal));
        let npu = npu.transpose()?;
        if let Some(old) = npu.as_ref().and_then(|npu| npu.sdk_version)
            && !old.supports_lpbq()
            && recipe.drop_blocks()
        {
            recipe_changes.push(format!(
                "SDK {old} has no LPBQ, so 4-bit weights have one scale a channel"
            ));
        }
        recipe_changes.iter().for_each(|it| journal.note(it));
        for source in &options.calibration {
            ptero_datasets::check_source(source, &options.source.hub)?;
        }
        Ok(Self {
            options,
            recipe,
            recipe_changes,
            lengths,
            size,
            npu,
        })
    }

    /// Fits the shards to the bits that each part of `quantized` has got.
    pub fn take_formats(&mut self, quantized: &Graph) -> Result<(), Error> {
        self.size.take_formats(quantized);
        let npu = self.npu.as_mut();
        npu.map_or(Ok(()), |npu| npu.cut_again(&self.size, self.lengths))
    }

    pub fn rules(&self) -> Box<dyn Rules> {
        match self.options.soc {
            Some(soc) => Box::new(ptero_backend_qnn::export::rules(soc)),
            None => Box::new(GenericRules),
        }
    }

    /// Large models get fewer tokens than a built-in recipe names, and a recipe file's own number
    /// is taken at its word.
    pub fn calibration_tokens(&self) -> usize {
        let tokens = |recipe: &Recipe| recipe.quantize().map_or(0, |it| it.calibration_tokens);
        let asked = tokens(&self.recipe);
        match Recipe::named(self.recipe.name()) {
            Ok(usual) if tokens(&usual) == asked => {
                let normal = self.size.affordable(CALIBRATION_TOKENS, asked);
                (normal as f64 * self.options.effort.factor()) as usize
            }
            _ => asked,
        }
    }

    /// The tokens that the backward pass takes.
    pub fn gradient_tokens(&self) -> usize {
        let asked = match self.options.effort {
            Effort::Quick | Effort::Normal => 1024,
            Effort::High => 6144,
        };
        asked.min(self.size.tokens_with_room_for_gradients())
    }

    /// The twin's prefill suits the CPU, unless the user chose the twin's own methods.
    pub fn twin_lengths(&self) -> Lengths {
        let is_chosen = self.npu.is_none() && self.options.prefill.is_some();
        match self.lengths.prefill {
            Some(_) if !is_chosen => self.lengths.for_cpu(),
            _ => self.lengths,
        }
    }
}

/// The model's language, with the ids that the user gave.
pub(super) fn language(
    source: &ModelSource,
    options: &ExportOptions,
    journal: &Journal,
) -> Result<Language, Error> {
    let mut language = Language::of(source)?;
    language.notes.iter().for_each(|it| journal.note(it));
    let vocabulary = source.config().vocab_size;
    let exists = |id: &u32| {
        let exists = (*id as usize) < vocabulary;
        if !exists {
            journal.warn(format!(
                "the token id {id} is left out, as the model has only {vocabulary} tokens"
            ));
        }
        exists
    };
    language.bos_id = options.bos_id.filter(exists).or(language.bos_id);
    let given: Vec<u32> = options.stop_ids.iter().copied().filter(exists).collect();
    language.stop_ids.retain(|id| !given.contains(id));
    language.stop_ids.splice(..0, given);
    Ok(language)
}
