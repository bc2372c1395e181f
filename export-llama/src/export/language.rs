//! Reads a language model, and takes it through the pipeline.

use ptero_checkpoint::{ModelFiles, ModelSource};
use ptero_pipeline::{Kind, Log, Pipeline, Plan, Quantized, Report, Stage};
use ptero_problem::{option, text};

use super::Planned;
use super::request::{Profile, Request};
use super::vision::{EncoderExport, EncoderRequest};
use crate::calibration::{Calibration, calibration_tokens};
use crate::decoder::{self, Checkpoint};
use crate::error::Error;
use crate::events::downloads;
use crate::kind::{self, LanguageModel};
use crate::language::Language;
use crate::lengths::Lengths;
use crate::model::Model;
use crate::options::ExportOptions;

const PROFILE: Profile = Profile {
    what: "a language model",
    recipe: "16a4w",
    honours: &[
        "mode",
        "context",
        "prefill",
        "bos_id",
        "stop_ids",
        "max_kl",
        "max_emulator_kl",
        "calibration",
        "config",
        "tokenizer",
        "adapter",
        "spinquant",
    ],
};

pub(super) struct LanguageExport<'a> {
    model: Model,
    options: ExportOptions,
    plan: Plan,
    encoder: Option<EncoderExport>,
    pipeline: Pipeline<'a>,
}

impl<'a> Planned<'a> for LanguageExport<'a> {
    fn pipeline(&self) -> &Pipeline<'a> {
        &self.pipeline
    }

    fn run(&self) -> Result<Report, Error> {
        self.finish(&self.quantize(&self.calibration()?)?)
    }

    fn as_language(&self) -> Option<&LanguageExport<'a>> {
        Some(self)
    }
}

impl<'a> LanguageExport<'a> {
    pub fn plan(mut request: Request<'_, 'a>, files: ModelFiles) -> Result<Self, Error> {
        let listener = request.log.listener();
        let read = || ModelSource::read(files, &request.options.source, &downloads(listener));
        let source = request.log.time(Stage::Read, read)?;
        let vision = source.config().vision.as_ref();
        let mut honours = PROFILE.honours.to_vec();
        honours.extend(vision.iter().flat_map(|_| EncoderRequest::HONOURS));
        let honours = &honours;
        request.fit(&Profile { honours, ..PROFILE })?;
        let Request { options, log, .. } = &mut request;
        for sentence in options.without_effect() {
            log.warn(sentence);
        }
        let encoder = vision.map(|it| EncoderRequest::split_off(it, options, log));
        let mut encoder = encoder.transpose()?;
        source.notes().iter().for_each(|text| log.note(text));
        if let Some(reason) = source.offline_reason() {
            log.note(format!("the model comes from the hub's cache, as {reason}"));
        }
        let language = language(&source, options, log)?;
        let (pipeline, options) = request.open(source.name())?;

        kind::check_chip(source.config(), &options)?;
        let lengths = Lengths::of(&options, source.config())?;
        let outline = decoder::outline(source.config())?;
        let plan = pipeline.plan(&outline, kind::methods(lengths, &options))?;
        let copies = plan.copies();
        if copies > 1 && lengths.contexts().len() > 1 {
            pipeline.log().warn(text![
                "the methods of this file cannot share their weights, so it holds them {copies} \
                 times; give ",
                option("context"),
                " one length to make it smaller"
            ]);
        }
        for text in &options.calibration {
            ptero_datasets::check_source(text, &options.source.hub)?;
        }
        if let Some(encoder) = &mut encoder {
            encoder.read_pictures(&language, lengths.context, &options, pipeline.log())?;
        }

        let open = || Checkpoint::open(&source, &downloads(listener));
        let model = Model {
            checkpoint: pipeline.log().time(Stage::Read, open)?,
            language,
            named_bos_id: source.bos_id(),
            lengths,
        };
        let weights = model.checkpoint.image_encoder();
        let encoder = encoder
            .zip(weights)
            .map(|(it, weights)| it.plan(weights, &pipeline));
        let export = Self {
            encoder: encoder.transpose()?,
            model,
            options,
            plan,
            pipeline,
        };
        export.pipeline.announce(&export.kind(None), &export.plan)?;
        if let Some(EncoderExport { vision, plan, .. }) = &export.encoder {
            export.pipeline.announce(vision, plan)?;
        }
        Ok(export)
    }

    /// The user's calibration text and the built-in one, as tokens.
    pub fn calibration(&self) -> Result<Calibration, Error> {
        if self.plan.recipe().quantization().is_none() {
            return Ok(Calibration::from_tokens(Vec::new()));
        }
        let log = self.pipeline.log();
        Calibration::gather(
            &self.model.language,
            &self.options.calibration,
            &self.options.source.hub,
            calibration_tokens(&self.plan, self.options.effort),
            log.listener(),
            |text| log.warn(text),
        )
    }

    /// Quantizes the model, or takes the result of an earlier export from the cache.
    pub fn quantize(&self, calibration: &Calibration) -> Result<Quantized, Error> {
        if self.plan.recipe().quantization().is_some() {
            calibration.check(self.model.checkpoint.config.vocab_size)?;
        }
        if let Some(encoder) = &self.encoder {
            encoder.quantized(&self.pipeline)?;
        }
        let kind = self.kind(Some(calibration));
        let mut quantized = self.pipeline.quantize(&kind, &self.plan)?;
        quantized.held_out.clone_from(&calibration.held_out);
        Ok(quantized)
    }

    /// Checks the quality of `quantized`, compiles it and writes the files.
    pub fn finish(&self, quantized: &Quantized) -> Result<Report, Error> {
        let decoder = LanguageModel {
            supplied: &quantized.held_out,
            ..self.kind(None)
        };
        let mut networks = vec![(&decoder as &dyn Kind, &self.plan, quantized)];
        if let Some(encoder) = &self.encoder {
            let quantized = encoder.quantized(&self.pipeline)?;
            networks.push((&encoder.vision, &encoder.plan, quantized));
        }
        Ok(self.pipeline.finish(&networks)?)
    }

    pub fn count_traffic(&self, quantized: &Quantized) -> Result<Report, Error> {
        let kind = self.kind(None);
        Ok(self.pipeline.count_traffic(&kind, &self.plan, quantized)?)
    }

    fn kind<'k>(&'k self, calibration: Option<&'k Calibration>) -> LanguageModel<'k> {
        LanguageModel {
            model: &self.model,
            options: &self.options,
            calibration,
            vision: self.encoder.as_ref().map(|it| (&it.vision, &it.plan)),
            supplied: &[],
        }
    }
}

/// The model's tokenizer and template, with the ids that the user gave.
fn language(source: &ModelSource, options: &ExportOptions, log: &Log) -> Result<Language, Error> {
    let mut language = Language::of(source)?;
    language.notes.iter().for_each(|it| log.note(it));
    let vocabulary = source.config().vocab_size;
    let exists = |id: &u32| {
        let exists = (*id as usize) < vocabulary;
        if !exists {
            log.warn(format!(
                "the token id {id} is left out, as the model has only {vocabulary} tokens"
            ));
        }
        exists
    };
    language.bos_id = options.bos_id.filter(exists).or(language.bos_id);
    let given: Vec<u32> = options.stop_ids.iter().copied().filter(exists).collect();
    language.stop_ids.retain(|id| !given.contains(id));
    language.stop_ids.splice(..0, given);
    let dialect = language.dialect();
    if let Some(dialect) = dialect.filter(|it| it.origin == ptero_dialect::Origin::Default) {
        log.warn(format!(
            "the chat template shows no tool call, so the model may not be trained for tools; \
             if it is given any, it is asked to write {}",
            dialect.call
        ));
    }
    Ok(language)
}
