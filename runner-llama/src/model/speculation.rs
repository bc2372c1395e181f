//! Guesses the next tokens, so that one call of the model can confirm several.
//!
//! Every token is still picked from the model's own logits, by the same sampler. A guess only says
//! which logits to compute ahead, so it changes no answer, seeded ones included.

use std::path::PathBuf;

use super::lookup::Lookup;
use super::{BackendKind, LoadOptions, Model, Stats};
use crate::decoder::{is_picture_row, shared_len};
use crate::{Decoder, Error, Logprobs};

/// Where guesses of the next tokens come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// As [`Self::Lookup`] where a wrong guess costs nothing, which is on the NPU, in a file of
    /// ptero's with a method for up to 8 tokens. Elsewhere there are none.
    #[default]
    Auto,
    /// There are none: each call gives one token.
    Off,
    /// From what followed the same tokens earlier in the prompt or the answer.
    Lookup,
    /// From the small model in this file, which has the same tokenizer.
    Draft(PathBuf),
}

impl Speculation {
    /// Whether the user wants drafts, and so must hear if there can be none.
    pub(crate) fn is_asked_for(&self) -> bool {
        matches!(self, Self::Lookup | Self::Draft(_))
    }
}

/// The most tokens in a call that checks a draft. On the NPU so many cost what one does.
const MAX_ROWS: usize = 8;
/// A match of this many tokens is always worth a guess.
const CERTAIN_MATCH: usize = 6;
/// A draft model goes on while its whole draft is at least this likely, by its own account.
const LEAST_CONFIDENCE: f32 = 0.3;
/// After this many failures in a row it sits out some calls, up to the second number.
const TOLERATED_FAILURES: usize = 3;
const MAX_PAUSE: usize = 32;
/// The calls without a draft after which the CPU goes back to its method for single tokens.
const LINGER_CALLS: usize = 4;

#[derive(Debug)]
pub(super) struct Drafter {
    /// `None` looks drafts up in the text.
    model: Option<Box<Decoder>>,
    is_on_cpu: bool,
    /// Whether to guess as if the file had the NPU's method of [`MAX_ROWS`], which a twin lacks.
    counts_npu_calls: bool,
    /// Whether to guess only while a wrong guess costs nothing.
    takes_no_risk: bool,
    /// The drafts in a row of which no token was right.
    failures: usize,
    calls_since_draft: usize,
    /// The text so far, then the draft.
    sequence: Vec<u32>,
}

impl Model {
    pub(super) fn drafter(&self, options: &LoadOptions) -> Result<Option<Drafter>, Error> {
        let is_on_cpu = self.backend == BackendKind::Cpu;
        // Another exporter's methods need not agree with each other, so a draft may change an answer.
        let may_be_free = self.manifest.is_some() && (!is_on_cpu || options.draft_as_npu);
        let model = match &options.speculation {
            Speculation::Auto if may_be_free => None,
            Speculation::Auto | Speculation::Off => return Ok(None),
            Speculation::Lookup => None,
            Speculation::Draft(path) => {
                let mut own = options.clone();
                (own.speculation, own.profiler) = (Speculation::Off, None);
                own.cache_bytes = Some(0);
                let draft = Model::load(path, &own)?;
                if !self.has_tokens_of(&draft) {
                    return Err(Error::Setting(format!(
                        "{} has another tokenizer than the model, so it cannot draft for it; take a \
                         smaller model of the same family",
                        path.display()
                    )));
                }
                Some(Box::new(draft.decoder))
            }
        };
        Ok(Some(Drafter {
            model,
            is_on_cpu,
            counts_npu_calls: options.draft_as_npu,
            takes_no_risk: !options.speculation.is_asked_for(),
            failures: 0,
            calls_since_draft: LINGER_CALLS,
            sequence: Vec::with_capacity(self.context_len()),
        }))
    }

    /// Tables may be padded to different lengths, so only the tokens that both know count.
    fn has_tokens_of(&self, other: &Model) -> bool {
        let sizes = [self, other].map(|it| it.decoder.vocab_size());
        let Some((own, theirs)) = self.tokenizer().zip(other.tokenizer()) else {
            return sizes[0] == sizes[1];
        };
        let mut pairs = (0..sizes[0].min(sizes[1]) as u32)
            .map(|id| own.token_bytes(id).zip(theirs.token_bytes(id)));
        pairs.all(|pair| pair.is_none_or(|(own, theirs)| own == theirs))
    }
}

impl Drafter {
    /// Starts an answer. Nothing that was learnt from another owner's text is left.
    pub fn begin(&mut self, owner: &str, prompt: &[u32]) {
        self.failures = 0;
        self.calls_since_draft = LINGER_CALLS;
        if let Some(model) = &mut self.model {
            model.resume(owner, &Vec::from_iter(text_of(prompt)));
        }
    }

    /// Adds a draft of at most `room` tokens to `unfed`, the one token that `decoder` gets next.
    pub fn extend(
        &mut self,
        unfed: &mut Vec<u32>,
        room: usize,
        decoder: &mut Decoder,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let width = decoder.narrowest_wide_call().unwrap_or(1);
        // Pending tokens run again, and must not push the draft into a second or a wider call.
        let room = room.min((width.min(MAX_ROWS) - 1).saturating_sub(decoder.pending()));
        let rows_are_free = self.counts_npu_calls || !self.is_on_cpu && width <= MAX_ROWS;
        if self.takes_no_risk && !rows_are_free {
            decoder.set_stays_wide(false);
            return Ok(());
        }
        self.sequence.clear();
        self.sequence.extend(text_of(decoder.tokens()));
        self.sequence.extend(&*unfed);
        let known = self.sequence.len();
        let pause = (self.failures.checked_sub(TOLERATED_FAILURES))
            .map_or(0, |it| MAX_PAUSE.min(2 << it.min(8)));
        match &mut self.model {
            None => {
                // With fixed state, a wrong draft leaves the next ones less room.
                let takes_long_shots = rows_are_free && !decoder.has_fixed_state();
                let lookup = Lookup::new(&self.sequence, takes_long_shots);
                let matched = lookup.matched;
                let trusted = if rows_are_free {
                    room
                } else if matched >= CERTAIN_MATCH.min(2 + self.failures) {
                    room.min(matched + 1)
                } else {
                    0
                };
                lookup.extend(&mut self.sequence, trusted);
            }
            Some(model) if self.calls_since_draft >= pause => {
                stats.draft_calls += continue_greedily(model, &mut self.sequence, room)?;
            }
            Some(_) => {}
        }
        let is_known = |id: &&u32| (**id as usize) < decoder.vocab_size();
        unfed.extend(self.sequence[known..].iter().take_while(is_known));
        self.calls_since_draft = if unfed.len() > 1 {
            0
        } else {
            self.calls_since_draft + 1
        };
        // Changing methods moves the whole cache.
        decoder.set_stays_wide(
            rows_are_free || self.is_on_cpu && self.calls_since_draft < LINGER_CALLS,
        );
        Ok(())
    }

    /// Learns how many tokens of the last draft were right.
    pub fn confirm(&mut self, accepted: usize) {
        self.failures = if accepted > 0 { 0 } else { self.failures + 1 };
    }
}

/// Drafts are made from the text alone, as no other model can read this one's pictures.
fn text_of(tokens: &[u32]) -> impl Iterator<Item = u32> {
    tokens.iter().copied().filter(|&id| !is_picture_row(id))
}

/// Appends up to `room` of the model's best tokens, and gives the number of its calls.
fn continue_greedily(
    model: &mut Decoder,
    sequence: &mut Vec<u32>,
    room: usize,
) -> Result<usize, Error> {
    let shared = shared_len(model.tokens(), sequence).min(sequence.len() - 1);
    let kept = model.rewind(shared);
    let can_read = sequence[kept..]
        .iter()
        .all(|&id| (id as usize) < model.vocab_size());
    let room = room.min(model.context_len().saturating_sub(sequence.len()));
    let (mut calls, mut confidence) = (0, 1.0);
    while can_read && calls < room && confidence >= LEAST_CONFIDENCE {
        let logits = model.feed(&sequence[model.tokens().len()..])?;
        let best = logits.argmax();
        confidence *= Logprobs::of(logits, best, 0).logprob.exp();
        sequence.push(best);
        calls += 1;
    }
    Ok(calls)
}
