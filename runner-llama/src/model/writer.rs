//! One step of an answer: from the logits to a token and its text.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use ptero_dialect::{Phase, Reply, Toolbox};
use ptero_tokenizer::{StreamDecoder, Tokenizer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::constraint::Guide;
use super::cycle::Cycles;
use super::{Answer, Constraint, Generation, Model, Stats, Stop, Token, ToolCall};
use crate::{Error, Logits, Logprobs, Sampler};

/// More than most tokens have, so that the text rarely grows its buffer.
const BYTES_PER_TOKEN: usize = 8;

type OnToken<'a> = &'a mut dyn FnMut(Token<'_>) -> ControlFlow<()>;

/// An answer that is being written. It knows nothing of how its logits are computed.
pub(super) struct Writer<'a> {
    pub token_ids: Vec<u32>,
    prompt: &'a [u32],
    generation: &'a Generation,
    stop_ids: Vec<u32>,
    sampler: Sampler,
    guide: Option<Guide>,
    /// `None` if the answer may repeat itself without end.
    cycles: Option<Cycles>,
    text_decoder: Option<(Tokenizer, StreamDecoder)>,
    reply: Reply<'a>,
    logprobs: Vec<Logprobs>,
    /// `None` once it has asked to stop.
    on_token: Option<OnToken<'a>>,
    /// The bytes of the text and of the reasoning that `on_token` has had.
    streamed: (usize, usize),
    sampling_time: Duration,
}

impl Model {
    pub(super) fn writer<'a>(
        &mut self,
        prompt: &'a [u32],
        generation: &'a Generation,
        toolbox: Option<&'a Toolbox>,
        on_token: OnToken<'a>,
    ) -> Result<Writer<'a>, Error> {
        let vocab = self.decoder.vocab_size();
        let biased = generation.logit_bias.iter().map(|it| &it.0);
        let mut named = biased.chain(&generation.stop_token_ids);
        if let Some(&id) = named.find(|&&id| id as usize >= vocab) {
            return Err(Error::UnknownToken { id, vocab });
        }
        if self.tokenizer.is_none() && !generation.stop_strings.is_empty() {
            return Err(Error::NoTokenizer);
        }
        let (markers, phase) = self.markers(prompt, generation, toolbox.is_some());
        let guide = self.guide(generation, toolbox, &markers, phase)?;
        let most_tokens = (generation.max_new_tokens.unwrap_or(usize::MAX)).min(self.context_len());
        let constraint = generation.constraint.as_ref();
        let may_cycle =
            generation.ignore_stop || constraint.is_some_and(Constraint::demands_length);
        let stop_strings = match constraint.is_some_and(Constraint::is_json) {
            true => &[][..],
            false => &generation.stop_strings,
        };
        let mut reply = Reply::new(markers, phase, stop_strings, toolbox);
        reply.text.reserve(BYTES_PER_TOKEN * most_tokens);
        let sampler = Sampler::new(generation.sampling)?.with_stop_ids(&self.stop_ids);
        Ok(Writer {
            token_ids: Vec::with_capacity(most_tokens),
            prompt,
            generation,
            stop_ids: self.stop_ids.clone(),
            sampler: sampler.with_prompt(prompt),
            guide,
            cycles: (!may_cycle).then(Cycles::new),
            text_decoder: self.tokenizer.as_ref().map(|it| (it.clone(), it.decoder())),
            reply,
            logprobs: Vec::new(),
            on_token: Some(on_token),
            streamed: (0, 0),
            sampling_time: Duration::ZERO,
        })
    }
}

impl Writer<'_> {
    /// Picks the next token and streams it. Gives the token if the answer goes on.
    pub fn write(&mut self, logits: Logits<'_>) -> Result<ControlFlow<Stop, u32>, Error> {
        let started = Instant::now();
        let phase = self.reply.phase();
        self.update_bias();
        let allowed = self.guide.as_mut().map(|guide| guide.allowed(&self.reply));
        let id = self.sampler.sample_among(logits, allowed.transpose()?);
        let is_stop_token = self.is_stop_token(id);
        let is_complete = match &mut self.guide {
            Some(guide) if !is_stop_token => guide.accept(id, phase)?,
            _ => false,
        };
        self.sampling_time += started.elapsed();
        if is_stop_token {
            return Ok(ControlFlow::Break(Stop::StopToken));
        }

        self.token_ids.push(id);
        (self.logprobs).extend(
            self.generation
                .logprobs
                .map(|top| Logprobs::of(logits, id, top)),
        );
        if let Some((tokenizer, decoder)) = &mut self.text_decoder {
            let special = tokenizer
                .token_bytes(id)
                .filter(|_| tokenizer.is_special(id));
            let marker = special.and_then(|bytes| str::from_utf8(bytes).ok());
            let keeps_all = self.generation.keep_special_tokens;
            let counts = |text: &&str| keeps_all || self.reply.awaits(text);
            match marker.filter(counts) {
                Some(marker) => self.reply.push(marker),
                None => self.reply.push(decoder.push(id)),
            }
        }
        self.stream(id, true);
        Ok(ControlFlow::Break(if self.on_token.is_none() {
            Stop::Cancelled
        } else if self.reply.phase() == Phase::Stopped {
            Stop::StopString
        } else if is_complete {
            Stop::StopToken
        } else if self.is_stuck() {
            Stop::Repetition
        } else if Some(self.token_ids.len()) == self.generation.max_new_tokens {
            Stop::MaxNewTokens
        } else {
            return Ok(ControlFlow::Continue(id));
        }))
    }

    fn update_bias(&mut self) {
        let generation = self.generation;
        let rules = (generation.rules).biases(self.prompt, &self.token_ids, &self.stop_ids);
        let is_too_short = self.token_ids.len() < generation.min_new_tokens && self.guide.is_none();
        let stop_ids = self.stop_ids.iter().chain(&generation.stop_token_ids);
        let banned = stop_ids.take_while(|_| is_too_short);
        let bias = generation.logit_bias.iter().copied().chain(rules);
        (self.sampler).set_bias(bias.chain(banned.map(|&id| (id, f32::NEG_INFINITY))));
    }

    fn is_stop_token(&mut self, id: u32) -> bool {
        let is_models = self.stop_ids.contains(&id);
        let is_callers = self.generation.stop_token_ids.contains(&id);
        match &mut self.guide {
            Some(guide) => is_models || is_callers && guide.may_end(),
            None => is_callers || is_models && !self.generation.ignore_stop,
        }
    }

    fn is_stuck(&mut self) -> bool {
        let cycles = self.cycles.as_mut();
        cycles.is_some_and(|it| it.is_stuck(self.prompt, &self.token_ids))
    }

    pub fn finish(mut self, prompt: &[u32], stop: Stop, mut stats: Stats) -> Answer {
        let ending = self.reply.finish(!stop.is_cut());
        let was_held = self.streamed != (self.reply.text.len(), self.reply.reasoning.len());
        if let (true, Some(&id)) = (was_held, self.token_ids.last()) {
            self.stream(id, false);
        }
        // Ids come from the tokens, so that a seeded answer is the same in every part.
        let hash = |seed, ids: &[u32]| xxh3_64_with_seed(bytemuck::cast_slice(ids), seed);
        let tool_calls = (0..).zip(ending.calls).map(|(index, call)| {
            let id = format!("call_{:016x}", hash(hash(index, prompt), &self.token_ids));
            ToolCall::new(id, call)
        });
        let tool_calls = tool_calls.collect();
        stats.sampling = self.sampling_time;
        Answer {
            text: self.reply.text,
            reasoning: self.reply.reasoning,
            tool_calls,
            logprobs: self.logprobs,
            token_ids: self.token_ids,
            stop,
            dropped_turns: 0,
            notes: self
                .generation
                .notes
                .iter()
                .map(ToString::to_string)
                .chain(ending.notes)
                .collect(),
            stats,
        }
    }

    fn stream(&mut self, id: u32, is_new: bool) {
        let Reply {
            text, reasoning, ..
        } = &self.reply;
        let token = Token {
            id,
            text: &text[self.streamed.0..],
            reasoning: &reasoning[self.streamed.1..],
            logprobs: self.logprobs.last().filter(|_| is_new),
        };
        self.streamed = (text.len(), reasoning.len());
        self.on_token.take_if(|on_token| on_token(token).is_break());
    }
}
