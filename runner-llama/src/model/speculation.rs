//! Guesses the next tokens, so that one call of the model can confirm several.
//!
//! Every token is still picked from the model's own logits, by the same sampler. A guess only says
//! which logits to compute ahead, so it changes no answer, seeded ones included.

use std::path::PathBuf;

use super::chat::shared_len;
use super::{BackendKind, LoadOptions, Model, Stats};
use crate::{Decoder, Error, Logprobs};

/// Where guesses of the next tokens come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// There are none: each call gives one token.
    #[default]
    Off,
    /// From what followed the same tokens earlier in the prompt or the answer.
    Lookup,
    /// From the small model in this file, which has the same tokenizer.
    Draft(PathBuf),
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
    /// The drafts in a row of which no token was right.
    failures: usize,
    calls_since_draft: usize,
    /// The text so far, then the draft.
    sequence: Vec<u32>,
}

impl Model {
    pub(super) fn drafter(&self, options: &LoadOptions) -> Result<Option<Drafter>, Error> {
        let model = match &options.speculation {
            Speculation::Off => return Ok(None),
            Speculation::Lookup => None,
            Speculation::Draft(path) => {
                let mut own = options.clone();
                (own.speculation, own.profiler) = (Speculation::Off, None);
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
            is_on_cpu: self.backend == BackendKind::Cpu,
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
    /// Adds a draft of at most `room` tokens to `unfed`, the one token that `decoder` gets next.
    pub fn extend(
        &mut self,
        unfed: &mut Vec<u32>,
        room: usize,
        decoder: &mut Decoder,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let width = decoder.narrowest_wide_call().unwrap_or(1);
        let room = room.min(width.min(MAX_ROWS) - 1);
        let rows_are_free = !self.is_on_cpu && width <= MAX_ROWS;
        self.sequence.clear();
        self.sequence.extend(decoder.tokens().iter().chain(&*unfed));
        let known = self.sequence.len();
        let pause = (self.failures.checked_sub(TOLERATED_FAILURES))
            .map_or(0, |it| MAX_PAUSE.min(2 << it.min(8)));
        match &mut self.model {
            None => {
                let (start, matched) = longest_match(&self.sequence);
                let least = if rows_are_free {
                    1
                } else {
                    CERTAIN_MATCH.min(2 + self.failures)
                };
                let trusted = if rows_are_free {
                    room
                } else {
                    room.min(matched + 1)
                };
                // A draft may run into itself, as when a list repeats.
                for at in (start..start + trusted).filter(|_| matched >= least) {
                    self.sequence.push(self.sequence[at]);
                }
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

/// Where the latest of the longest earlier matches of the end of `tokens` ends, and its length.
fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let matched = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs
            .take(4 * CERTAIN_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    let matches = (1..tokens.len()).map(|end| (end, matched(end)));
    matches
        .max_by_key(|&(_, length)| length)
        .unwrap_or_default()
}

/// Appends up to `room` of the model's best tokens, and gives the number of its calls.
fn continue_greedily(
    model: &mut Decoder,
    sequence: &mut Vec<u32>,
    room: usize,
) -> Result<usize, Error> {
    let shared = shared_len(model.tokens(), sequence).min(sequence.len() - 1);
    let can_read = sequence[shared..]
        .iter()
        .all(|&id| (id as usize) < model.vocab_size());
    let room = room.min(model.context_len().saturating_sub(sequence.len()));
    model.rewind(shared);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(longest_match(&[1, 2, 7, 2, 8, 1, 2]), (2, 2));
        assert_eq!(longest_match(&[2, 7, 2, 8, 2]), (3, 1));
        assert_eq!(longest_match(&[1, 2, 3]).1, 0);
        assert_eq!(longest_match(&[1]).1, 0);
    }
}
