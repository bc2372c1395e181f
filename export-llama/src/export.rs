//! Reads a language model, and takes it through the pipeline.

use std::path::{Path, PathBuf};

use ptero_checkpoint::ModelSource;
use ptero_pipeline::{Listener, Log, Origin, Pipeline, Plan, Quantized, Report, Stage};
use ptero_problem::{option, text};

use crate::calibration::{Calibration, calibration_tokens};
use crate::check::DecoderCalls;
use crate::decoder::{self, Checkpoint};
use crate::error::Error;
use crate::events::downloads;
use crate::kind::{self, LanguageModel};
use crate::language::Language;
use crate::lengths::Lengths;
use crate::model::Model;
use crate::options::ExportOptions;

/// An export that has passed every check that needs no weight.
///
/// [`run`](Self::run) does the rest. Its steps are also there one by one, for a caller with
/// calibration tokens or a pass of its own: [`calibration`](Self::calibration),
/// [`quantize`](Self::quantize), [`finish`](Self::finish).
pub struct Export<'a> {
    model: Model,
    options: ExportOptions,
    plan: Plan,
    pipeline: Pipeline<'a>,
}

impl<'a> Export<'a> {
    /// Finds `model`, which is a Hugging Face id, a folder or a checkpoint file, and checks it and
    /// `options` against each other. Weights are fetched only after that.
    pub fn plan(
        model: impl AsRef<Path>,
        options: ExportOptions,
        listener: Listener<'a>,
    ) -> Result<Self, Error> {
        let model = model.as_ref();
        let general = options.general();
        general.check()?;
        let log = Log::new(listener, options.dump_ir.clone());
        for sentence in options.without_effect() {
            log.warn(sentence);
        }
        let find = || ModelSource::resolve(model, &options.source, &downloads(listener));
        let source = log.time(Stage::Read, find)?;
        if let Some(reason) = source.offline_reason() {
            log.note(format!("the model comes from the hub's cache, as {reason}"));
        }
        source.notes().iter().for_each(|text| log.note(text));
        let language = language(&source, &options, &log)?;
        let pipeline = Pipeline::open(origin(model, &source, &options), general, log)?;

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

        let open = || Checkpoint::open(&source, &downloads(listener));
        let model = Model {
            checkpoint: pipeline.log().time(Stage::Read, open)?,
            language,
            named_bos_id: source.bos_id(),
            lengths,
        };
        let export = Self {
            model,
            options,
            plan,
            pipeline,
        };
        export.pipeline.announce(&export.kind(None), &export.plan)?;
        Ok(export)
    }

    /// The path that the program will have.
    pub fn output(&self) -> &Path {
        self.pipeline.output()
    }

    /// The path that the report's page will have, if the export is `accepted` or if it is not.
    pub fn report_page(&self, accepted: bool) -> PathBuf {
        self.pipeline.report_page(accepted)
    }

    /// Calibrates, quantizes, checks, compiles and writes.
    pub fn run(self) -> Result<Report, Error> {
        let quantized = self.quantize(&self.calibration()?)?;
        self.finish(&quantized)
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
        Ok(self
            .pipeline
            .quantize(&self.kind(Some(calibration)), &self.plan)?)
    }

    /// Checks the quality of `quantized`, compiles it and writes the files.
    ///
    /// # Errors
    /// [`Error::Rejected`] if it fails the quality check. Then only `X.rejected.report.*` are written.
    pub fn finish(self, quantized: &Quantized) -> Result<Report, Error> {
        Ok(self
            .pipeline
            .finish(&[(&self.kind(None), &self.plan, quantized)])?)
    }

    fn kind<'k>(&'k self, calibration: Option<&'k Calibration>) -> LanguageModel<'k> {
        LanguageModel {
            model: &self.model,
            options: &self.options,
            calibration,
        }
    }
}

/// Does one job for the export that started this process as its
/// [worker](ExportOptions::worker). The job comes on stdin, and the process exits at once if the
/// export ends first.
pub fn serve_as_worker() -> Result<(), Error> {
    Ok(ptero_pipeline::serve_as_worker::<DecoderCalls>()?)
}

fn origin(model: &Path, source: &ModelSource, options: &ExportOptions) -> Origin {
    let mut origin = Origin::new(source.name());
    // What is no path is an id on the hub.
    for place in [model].into_iter().chain(options.source.adapter.as_deref()) {
        let place = place.canonicalize().unwrap_or_else(|_| place.into());
        origin.identity.extend(place.as_os_str().as_encoded_bytes());
        origin.identity.push(0);
    }
    let given = options
        .source
        .config
        .iter()
        .chain(&options.source.tokenizer);
    origin.inputs = given.chain(&options.calibration).cloned().collect();
    origin.inputs.push(model.into());
    origin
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
