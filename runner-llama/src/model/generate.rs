//! The loop that turns a prompt into an answer.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use ptero_tokenizer::{ChatOptions, Tokenizer};

use super::{Model, Prompt};
use crate::{Cancel, Error, Sampler, Sampling};

/// How to produce one answer. The default is greedy, and runs to a stop token or a full context.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens to produce.
    pub max_new_tokens: Option<usize>,
    /// How to pick each token.
    pub sampling: Sampling,
    /// Goes on past stop tokens, as a benchmark must.
    pub ignore_stop: bool,
    /// What the chat template is given besides the messages, such as whether to think.
    pub template: ChatOptions,
    /// Ends the answer from another thread.
    pub cancel: Cancel,
}

/// One token of an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// The whole characters that it completes. Empty for a special token, for the first bytes of a
    /// character, and when there is no tokenizer.
    pub text: &'a str,
}

/// A finished answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The text of all its tokens.
    pub text: String,
    /// Its tokens, without the prompt and without the stop token.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub stop: Stop,
    /// How many of a [`Chat`](crate::Chat)'s oldest turns were forgotten to make room for it.
    pub dropped_turns: usize,
    /// What it took.
    pub stats: Stats,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// The model produced a stop token.
    StopToken,
    /// It reached [`Generation::max_new_tokens`].
    MaxNewTokens,
    /// The context has no room for another token.
    ContextFull,
    /// The callback or [`Cancel`] stopped it.
    Cancelled,
}

/// Counts and times of one answer.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many of those were in the cache already.
    pub reused_tokens: usize,
    /// The calls of the model after the prompt's.
    pub decode_steps: usize,
    /// The time to run the prompt.
    pub prefill: Duration,
    /// The time from there to the end, sampling and the callback included.
    pub decode: Duration,
    /// The part of that spent on picking tokens.
    pub sampling: Duration,
}

impl Stats {
    /// The speed of reading the part of the prompt that was not cached.
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.prompt_tokens - self.reused_tokens, self.prefill)
    }

    /// The speed of producing the tokens after the first.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.decode_steps, self.decode)
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    if time.is_zero() {
        return 0.0;
    }
    count as f64 / time.as_secs_f64()
}

impl Model {
    /// Answers `prompt`, and hands each token to `on_token` as soon as it is picked.
    ///
    /// The prompt is the whole context: nothing is remembered of earlier calls, except that a
    /// beginning which is still in the cache is not computed again.
    pub fn generate(
        &mut self,
        prompt: Prompt<'_>,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let prompt = self.encode(prompt, &generation.template)?;
        self.continue_from(&prompt, generation, on_token, |_, _| Ok(None))
    }

    /// When the context is full, `shorten` is given the answer's length so far and may return a
    /// shorter prompt, after which the answer goes on.
    pub(super) fn continue_from(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
        mut on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
        mut shorten: impl FnMut(&Self, usize) -> Result<Option<Vec<u32>>, Error>,
    ) -> Result<Answer, Error> {
        let mut sampler = Sampler::new(generation.sampling)?;
        let context = self.decoder.context_len();
        if prompt.len() > context {
            let tokens = prompt.len();
            return Err(Error::ContextExceeded { tokens, context });
        }
        let limit = generation.max_new_tokens.unwrap_or(usize::MAX);
        let mut pieces = self.tokenizer.as_ref().map(Tokenizer::decoder);
        let mut text = String::with_capacity(8 * limit.min(context));
        let mut token_ids = Vec::with_capacity(limit.min(context));
        let mut stats = Stats {
            prompt_tokens: prompt.len(),
            reused_tokens: self.rewind_to_prefix_of(prompt),
            ..Stats::default()
        };
        let mut unfed = prompt[stats.reused_tokens..].to_vec();
        let started = Instant::now();

        let stop = loop {
            if limit == 0 {
                break Stop::MaxNewTokens;
            }
            let Some(logits) = self.decoder.feed_unless(&unfed, &generation.cancel)? else {
                break Stop::Cancelled;
            };
            let fed = Instant::now();
            match token_ids.len() {
                0 => stats.prefill = fed - started,
                _ => stats.decode_steps += 1,
            }
            let id = sampler.sample(logits);
            stats.sampling += fed.elapsed();
            if !generation.ignore_stop && self.stop_ids.contains(&id) {
                break Stop::StopToken;
            }
            let piece = pieces.as_mut().map_or("", |pieces| pieces.push(id));
            token_ids.push(id);
            text.push_str(piece);
            if on_token(Token { id, text: piece }).is_break() {
                break Stop::Cancelled;
            }
            if token_ids.len() == limit {
                break Stop::MaxNewTokens;
            }
            unfed.clear();
            if self.decoder.tokens().len() < context {
                unfed.push(id);
            } else if let Some(mut sequence) = shorten(self, token_ids.len())? {
                sequence.extend(&token_ids);
                unfed.extend(&sequence[self.rewind_to_prefix_of(&sequence)..]);
            } else {
                break Stop::ContextFull;
            }
        };
        if !stats.prefill.is_zero() {
            stats.decode = started.elapsed() - stats.prefill;
        }
        Ok(Answer {
            text,
            token_ids,
            stop,
            dropped_turns: 0,
            stats,
        })
    }

    /// Keeps what the cache shares with `sequence`, but for its last token, whose logits are needed.
    fn rewind_to_prefix_of(&mut self, sequence: &[u32]) -> usize {
        let pairs = self.decoder.tokens().iter().zip(sequence);
        let shared = pairs.take_while(|(cached, new)| cached == new).count();
        let kept = shared.min(sequence.len().saturating_sub(1));
        self.decoder.rewind(kept);
        kept
    }
}
