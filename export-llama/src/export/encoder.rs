//! Reads an embedding model or a reranker, and takes it through the pipeline.

use std::ops::ControlFlow;

use ptero_checkpoint::{EncoderBody, EncoderSource, ModelFiles, SourceOptions, Weights};
use ptero_datasets::{Purpose, Sample, Source, bytes_for};
use ptero_encoder::{Bert, Body, Lengths, Model, TextEncoder, Texts, describe};
use ptero_hub::Progress;
use ptero_pipeline::{Log, Pipeline, Plan, Report, Stage};
use ptero_problem::{option, text};
use ptero_runner_llama::EncoderConfig;
use ptero_tokenizer::Pretrained;

use super::Planned;
use super::request::{Profile, Request};
use crate::calibration::calibration_tokens;
use crate::decoder::Headless;
use crate::error::Error;
use crate::events::{data_set_events, downloads};
use crate::options::ExportOptions;
use crate::text;

const PROFILE: Profile = Profile {
    what: "an embedding model or a reranker",
    recipe: "16a8w",
    honours: &[
        "context",
        "min_cosine",
        "min_emulator_cosine",
        "calibration",
        "config",
        "tokenizer",
    ],
};

pub(super) struct EncoderExport<'a> {
    encoder: TextEncoder,
    plan: Plan,
    pipeline: Pipeline<'a>,
}

impl<'a> Planned<'a> for EncoderExport<'a> {
    fn pipeline(&self) -> &Pipeline<'a> {
        &self.pipeline
    }

    fn run(&self) -> Result<Report, Error> {
        let quantized = self.pipeline.quantize(&self.encoder, &self.plan)?;
        Ok(self
            .pipeline
            .finish(&[(&self.encoder, &self.plan, &quantized)])?)
    }
}

impl<'a> EncoderExport<'a> {
    pub fn plan(mut request: Request<'_, 'a>, files: ModelFiles) -> Result<Self, Error> {
        request.fit(&PROFILE)?;
        let Request { options, log, .. } = &request;
        let progress = downloads(log.listener());
        let read = || EncoderSource::read(files, &options.source, &progress);
        let source = log.time(Stage::Read, read)?;
        source.notes().iter().for_each(|text| log.note(text));
        let lengths = Lengths::of(&options.contexts, &source, options, log)?;
        let config = describe(&source, lengths.longest())?;
        let language = log.time(Stage::Read, || source.load_tokenizer())?;
        language.notes.iter().for_each(|text| log.note(text));

        let (pipeline, options) = request.open(&source.name())?;
        let log = pipeline.log();
        let outline = body(&source, &config, &Weights::zeros())?;
        let plan = pipeline.plan(&outline.network(1)?, lengths.methods(&*outline))?;
        if plan.copies() > 1 {
            log.note(text![
                "the methods of this file cannot share their weights, so it holds them ",
                plan.copies().to_string(),
                " times; give ",
                option("context"),
                " one length to make it smaller"
            ]);
        }
        let calibration_tokens = calibration_tokens(&plan, options.effort);
        let texts = texts(&options, calibration_tokens, log)?;
        let model = log.time(Stage::Read, || open(&source, config, language, &progress))?;
        let encoder = TextEncoder {
            model,
            lengths,
            texts,
            calibration_tokens,
        };
        pipeline.announce(&encoder, &plan)?;
        Ok(Self {
            encoder,
            plan,
            pipeline,
        })
    }
}

/// Opens an embedding model or a reranker in floats, at its own length, as an export reads it.
pub fn open_encoder(
    model: impl AsRef<std::path::Path>,
    options: &SourceOptions,
) -> Result<Model, Error> {
    let quiet = |_: &str, _, _| {};
    let source = EncoderSource::read(ModelFiles::locate(model, &options.hub)?, options, &quiet)?;
    let config = describe(&source, Lengths::usual_longest(&source))?;
    open(&source, config, source.load_tokenizer()?, &quiet)
}

/// Fetches the weights if need be, and checks their names and shapes.
fn open(
    source: &EncoderSource,
    config: EncoderConfig,
    language: Pretrained,
    progress: Progress,
) -> Result<Model, Error> {
    let store = source.open(progress)?;
    let fetch = |name: &str, shape: &[usize]| store.get(name, shape);
    let body = body(source, &config, &Weights::new(&fetch))?;
    store.refuse_unused()?;
    Ok(Model::new(
        config,
        language,
        source.vocab_size(),
        body,
        store.dense(),
    )?)
}

fn body(
    source: &EncoderSource,
    config: &EncoderConfig,
    weights: &Weights,
) -> Result<Box<dyn Body>, Error> {
    Ok(match source.body() {
        EncoderBody::Bert(layers) => Box::new(Bert::load(layers, config, weights)?),
        EncoderBody::Decoder(layers) => Box::new(Headless::load(layers, config, weights)?),
    })
}

fn texts(options: &ExportOptions, tokens: usize, log: &Log) -> Result<Texts, Error> {
    let scripts = text::builtin_scripts();
    let calibration = scripts.iter().map(|it| &it.calibration[..]);
    let held_out = scripts.iter().map(|it| &it.held_out[..]);
    Ok(Texts {
        supplied: supplied(options, tokens, log)?,
        builtin: in_turns(&text::builtin_samples(), calibration),
        held_out: in_turns(&text::held_out_samples(), held_out),
    })
}

/// An English paragraph, then all the text of one script, and so on.
fn in_turns<'s>(english: &[Sample], scripts: impl Iterator<Item = &'s [Sample]>) -> Vec<String> {
    let scripts = Vec::from_iter(
        scripts.map(|it| Vec::from_iter(it.iter().map(Sample::plain_text)).join(" ")),
    );
    let pairs = english
        .iter()
        .cycle()
        .map(Sample::plain_text)
        .zip(scripts.iter().cycle().cloned());
    let count = english.len().max(scripts.len());
    pairs.take(count).flat_map(<[String; 2]>::from).collect()
}

/// The start of the user's texts, with at least so many `tokens` if they have them.
fn supplied(options: &ExportOptions, tokens: usize, log: &Log) -> Result<Vec<String>, Error> {
    let mut texts = Vec::new();
    let mut room = bytes_for(tokens);
    for path in &options.calibration {
        if tokens == 0 {
            log.warn(text![option("calibration"), " has no effect with fp16"]);
            break;
        } else if room == 0 {
            log.warn(format!(
                "{} is not used, as earlier texts fill the calibration",
                path.display()
            ));
            continue;
        }
        let source = Source::open(path, &options.source.hub, Purpose::Calibration)?;
        source.read(tokens, &data_set_events(log.listener()), &mut |sample| {
            let text = sample.plain_text();
            texts.push(text[..text.floor_char_boundary(room)].to_owned());
            room = room.saturating_sub(text.len());
            match room {
                0 => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            }
        })?;
    }
    Ok(texts)
}
