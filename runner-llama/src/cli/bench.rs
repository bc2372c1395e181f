//! `bench`: the speed of prefill and decode, or of an encoder.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::json;

use super::args::BackendArgs;
use super::bench_encoder::Speed;
use super::{Failure, console};
use crate::{
    BackendKind, Embedder, Generation, LoadOptions, Model, Prompt, Speculation, Stats, embedder,
};

/// The arguments of `bench`.
#[derive(Args, Clone, Debug)]
pub struct Bench {
    /// The model, a .pte file or a catalog
    file: PathBuf,
    /// The length of the prompt, or of each passage to embed [default: 128, or half of a smaller context]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<NonZeroUsize>,
    /// The decode steps after the prompt [default: 128, or as many as fit]
    #[arg(long, value_name = "N")]
    new_tokens: Option<usize>,
    /// Report the median of this many runs, after a warm-up [default: 3; on the emulator 1, cold]
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Bench {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        let options = LoadOptions {
            // An answer to random ids loops, which would flatter every draft.
            speculation: Speculation::Off,
            ..LoadOptions::default()
        };
        let start = Instant::now();
        if embedder::is_encoder(&self.file) {
            if self.new_tokens.is_some() {
                let problem = "--new-tokens is for a model that writes text; leave it out";
                return Err(Failure::usage(problem));
            }
            return (self.backend).with_embedder(&self.file, |embedder| {
                self.measure_encoder(embedder, start.elapsed().as_secs_f64())
            });
        }
        (self.backend).with_model(&self.file, options, |model| {
            self.measure(model, start.elapsed().as_secs_f64())
        })
    }

    fn runs(&self, backend: BackendKind) -> usize {
        let emulated = backend == BackendKind::Emulator;
        if emulated {
            console::note("this times Qualcomm's emulator, which says nothing about a phone");
        }
        (self.repeat).map_or(if emulated { 1 } else { 3 }, usize::from)
    }

    fn measure_encoder(&self, embedder: &mut Embedder, load: f64) -> Result<(), Failure> {
        let runs = self.runs(embedder.backend());
        let speed = Speed::measure(embedder, self.prompt_tokens.map(usize::from), runs, load)?;
        match self.json {
            true => console::print_json(&speed),
            false => speed.print(),
        }
    }

    fn measure(&self, model: &mut Model, load: f64) -> Result<(), Failure> {
        let context = model.decoder().context_len();
        let prompt = (self.prompt_tokens).map_or(context.div_ceil(2).min(128), usize::from);
        let new = (self.new_tokens).unwrap_or(context.saturating_sub(prompt).min(128));
        if prompt.saturating_add(new) > context {
            return Err(Failure::failed(format!(
                "{prompt} prompt tokens and {new} new ones do not fit the file's context of \
                 {context}; ask for fewer, or export the model with a larger --context"
            )));
        }
        let repeat = self.runs(model.backend());
        if model.backend() != BackendKind::Emulator {
            run_once(model, prompt, new.min(2))?;
        }
        let runs = (0..repeat).map(|_| run_once(model, prompt, new));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        let median = |speed: fn(&Stats) -> f64| {
            let mut speeds: Vec<_> = runs.iter().map(speed).collect();
            speeds.sort_by(f64::total_cmp);
            speeds[(speeds.len() - 1) / 2]
        };
        let prefill = median(Stats::prefill_tokens_per_s);
        let decode = median(Stats::decode_tokens_per_s);
        let backend = model.backend();
        if self.json {
            return console::print_json(&json!({
                "prefill_tokens_per_s": prefill,
                "decode_tokens_per_s": decode,
                "load_s": load,
                "prompt_tokens": prompt,
                "new_tokens": new,
                "runs": repeat,
                "backend": backend,
            }));
        }
        console::print(format_args!(
            "backend  {backend}\n\
             load     {load:.2} s\n\
             prefill  {prefill:.1} tokens/s over {prompt} tokens\n\
             decode   {decode:.1} tokens/s over {new} tokens\n"
        ))
    }
}

/// Starts from an empty cache, on ids spread over the vocabulary.
fn run_once(model: &mut Model, prompt: usize, new: usize) -> Result<Stats, Failure> {
    let vocab = model.decoder().vocab_size();
    let ids: Vec<_> = (1..=prompt).map(|it| (it * 7919 % vocab) as u32).collect();
    let generation = Generation {
        // The first token comes from the prompt's call.
        max_new_tokens: Some(new + 1),
        ignore_stop: true,
        ..Generation::default()
    };
    model.decoder_mut().reset();
    let ignore = |_: crate::Token<'_>| ControlFlow::Continue(());
    Ok(model
        .generate(Prompt::Ids(&ids), &generation, ignore)?
        .stats)
}
