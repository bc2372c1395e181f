//! `bench` on an embedding model or a reranker: one short query, and many passages.

use std::ops::ControlFlow;
use std::time::Instant;

use serde::Serialize;

use super::{Failure, console};
use crate::{BackendKind, Embedder, EncoderInput};

const QUERY_TOKENS: usize = 16;
const PASSAGE_TOKENS: usize = 128;
const PASSAGES: usize = 32;

#[derive(Serialize)]
pub(super) struct Speed {
    passages_per_s: f64,
    tokens_per_s: f64,
    query_ms: f64,
    load_s: f64,
    prompt_tokens: usize,
    query_tokens: usize,
    runs: usize,
    backend: BackendKind,
}

impl Speed {
    /// The median of `runs`, on passages of `tokens` tokens.
    pub fn measure(
        embedder: &mut Embedder,
        tokens: Option<usize>,
        runs: usize,
        load_s: f64,
    ) -> Result<Self, Failure> {
        let max_tokens = embedder.config().max_tokens;
        let tokens = tokens.unwrap_or(PASSAGE_TOKENS.min(max_tokens));
        if tokens > max_tokens {
            return Err(Failure::failed(format!(
                "the model takes texts of up to {max_tokens} tokens, not {tokens}; ask for fewer"
            )));
        }
        let query_tokens = QUERY_TOKENS.min(max_tokens);
        let backend = embedder.backend();
        let is_emulated = backend == BackendKind::Emulator;
        let passages = if is_emulated { 1 } else { PASSAGES };
        let mut median = |tokens: usize, count: usize| -> Result<f64, Failure> {
            if !is_emulated {
                seconds(embedder, tokens, count.min(2))?;
            }
            let times = (0..runs).map(|_| seconds(embedder, tokens, count));
            let mut times = times.collect::<Result<Vec<_>, _>>()?;
            times.sort_by(f64::total_cmp);
            Ok(times[runs / 2])
        };
        let passages_per_s = passages as f64 / median(tokens, passages)?;
        Ok(Self {
            passages_per_s,
            tokens_per_s: passages_per_s * tokens as f64,
            query_ms: 1e3 * median(query_tokens, 1)?,
            load_s,
            prompt_tokens: tokens,
            query_tokens,
            runs,
            backend,
        })
    }

    pub fn print(&self) -> Result<(), Failure> {
        console::print(format_args!(
            "backend   {}\n\
             load      {:.2} s\n\
             query     {:.1} ms for {} tokens\n\
             passages  {:.1} a second, of {} tokens each\n",
            self.backend,
            self.load_s,
            self.query_ms,
            self.query_tokens,
            self.passages_per_s,
            self.prompt_tokens,
        ))
    }
}

/// The time for `count` texts, whose ids are spread over the vocabulary.
fn seconds(embedder: &mut Embedder, tokens: usize, count: usize) -> Result<f64, Failure> {
    let vocab = embedder.manifest().vocab_size as usize;
    let text = |text: usize| {
        let positions = text * tokens..(text + 1) * tokens;
        EncoderInput::from_ids(positions.map(|it| (it * 7919 % vocab) as u32).collect())
    };
    let inputs = Vec::from_iter((0..count).map(text));
    let start = Instant::now();
    (embedder.encoder).run(&inputs, |_| ControlFlow::Continue(()))?;
    Ok(start.elapsed().as_secs_f64())
}
