//! What the export of a language model does besides, if the model takes pictures.

use std::path::PathBuf;
use std::sync::OnceLock;

use ptero_checkpoint::VisionConfig;
use ptero_picture::Size;
use ptero_pipeline::{Kind, Log, Pipeline, Plan, Quantized, Recipe};
use ptero_problem::{option, problem};
use ptero_vision::{Pictures, Siglip, Sources, Vision};

use crate::error::Error;
use crate::language::Language;
use crate::options::ExportOptions;
use crate::pictures;

/// The tokens that a context must have for a question and its answer, besides one tile's prompt.
const LEAST_TEXT_TOKENS: usize = 64;

/// What the user's options say of the image encoder.
pub(super) struct EncoderRequest {
    config: VisionConfig,
    recipe: Recipe,
    files: Vec<PathBuf>,
    pictures: Pictures,
}

/// The image encoder's part of an export.
pub(super) struct EncoderExport {
    pub vision: Vision,
    pub plan: Plan,
    quantized: OnceLock<Quantized>,
}

impl EncoderRequest {
    /// The options that only a model with an encoder has a use for.
    pub const HONOURS: [&str; 2] = ["min_cosine", "min_emulator_cosine"];

    /// Leaves in `options` the decoder's own entries of the recipe, and the text for calibration.
    pub fn split_off(
        config: &VisionConfig,
        options: &mut ExportOptions,
        log: &Log,
    ) -> Result<Self, Error> {
        let Sources { pictures, texts } = Sources::sort(&options.calibration, log)?;
        options.calibration = texts;
        Ok(Self {
            config: config.clone(),
            recipe: options.recipe.split_off_encoder(Siglip::SCOPE),
            files: options
                .recipe
                .quantization()
                .map_or_else(Vec::new, |_| pictures),
            pictures: Pictures::default(),
        })
    }

    /// Refuses a context that is too short for a picture, and reads the pictures.
    pub fn read_pictures(
        &mut self,
        language: &Language,
        context: usize,
        options: &ExportOptions,
        log: &Log,
    ) -> Result<(), Error> {
        let processor = &self.config.processor;
        let layout = processor.text(&processor.plan(Size::new(1, 1), Some(1)));
        let rows = processor.rows_per_tile();
        let one_tile = pictures::prompt(language, &self.config, "", &layout, rows)?.len();
        let least = one_tile + LEAST_TEXT_TOKENS;
        if context < least {
            return Err(Error::Option(problem!(
                "a context of {context} is too short, as a prompt with one picture takes {one_tile} \
                 tokens or more";
                "give ", option("context"), " at least {least}"
            )));
        }
        let most_tiles = (context - LEAST_TEXT_TOKENS) / one_tile;
        self.pictures = Pictures::gather(processor, &self.files, options.effort, most_tiles, log)?;
        Ok(())
    }

    pub fn plan(self, encoder: &Siglip, pipeline: &Pipeline) -> Result<EncoderExport, Error> {
        let vision = Vision::new(encoder.clone(), self.pictures);
        Ok(EncoderExport {
            plan: pipeline.plan_with(&vision.network()?, vision.methods(), self.recipe)?,
            vision,
            quantized: OnceLock::new(),
        })
    }
}

impl EncoderExport {
    /// Quantizes the encoder at the first call.
    pub fn quantized(&self, pipeline: &Pipeline) -> Result<&Quantized, Error> {
        if let Some(known) = self.quantized.get() {
            return Ok(known);
        }
        let quantized = pipeline.quantize(&self.vision, &self.plan)?;
        Ok(self.quantized.get_or_init(|| quantized))
    }
}
