//! Runs tokens through the model's methods, and commits what they return to the state.

use std::ops::Range;

use super::Decoder;
use super::signature::Signature;
use crate::{Cancel, Error, Logits};

/// A chat template may lay out this many of a prompt's last tokens anew in the next turn.
const PROMPT_TAIL: usize = 16;

/// One call of a method. Its tokens are the pending ones, and then new ones.
struct Call {
    stage: usize,
    /// The number of its tokens, without padding.
    count: usize,
    /// The rows of the new tokens.
    new_rows: Range<usize>,
}

impl Decoder {
    /// Appends `tokens`, and returns the logits of the token that follows them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Logits<'_>, Error> {
        let logits = self.feed_while(tokens, || true)?;
        Ok(logits.expect("nothing stops the calls"))
    }

    /// Like [`Self::feed`], but gives `None` if it was cancelled between two calls of the model.
    /// The decoder then holds a beginning of `tokens`.
    pub fn feed_unless(
        &mut self,
        tokens: &[u32],
        cancel: &Cancel,
    ) -> Result<Option<Logits<'_>>, Error> {
        self.feed_while(tokens, || !cancel.is_cancelled())
    }

    /// Appends `tokens`, and hands `visit` the index in `tokens` of each, with the logits of the
    /// token that follows it.
    pub fn feed_each(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(usize, Logits<'_>),
    ) -> Result<(), Error> {
        let accept_all = |index: usize, logits: Logits<'_>| {
            visit(index, logits);
            true
        };
        self.feed_draft(tokens, accept_all).map(drop)
    }

    /// Like [`Self::feed_each`], but `visit` says whether it accepts the next token. The first is
    /// always accepted. Only accepted tokens are kept, and their number is returned.
    pub fn feed_draft(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(usize, Logits<'_>) -> bool,
    ) -> Result<usize, Error> {
        self.check(tokens)?;
        let start = self.tokens.len();
        let mut goes_on = true;
        while goes_on && self.tokens.len() < start + tokens.len() {
            let mut held = self.tokens.len();
            self.fit_rope(held + 1);
            let room = self.rope.map_or(usize::MAX, |it| it.tokens as usize - held);
            let rest = &tokens[held - start..];
            let checks_drafts = self.stages[0].signature.checks_drafts();
            let call = self.plan(if checks_drafts {
                rest.len().min(room)
            } else {
                1
            });
            self.run(&call, rest, call.new_rows.clone())?;
            goes_on = call.new_rows.clone().all(|row| {
                held += 1;
                visit(held - 1 - start, self.stages[call.stage].logits(row))
            });
            self.tokens.truncate(held);
            self.commit(&call);
        }
        Ok(self.tokens.len() - start)
    }

    fn feed_while(
        &mut self,
        mut tokens: &[u32],
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Logits<'_>>, Error> {
        self.check(tokens)?;
        self.fit_rope(self.tokens.len() + tokens.len());
        // A later prompt is likely to part from this one at its start, or just before its end.
        let mut awaits_tail = tokens.len() > 1;
        if awaits_tail {
            self.take_checkpoint();
        }
        while go_on() {
            let call = self.plan(tokens.len());
            let rest = &tokens[call.new_rows.len()..];
            if awaits_tail && rest.len() < PROMPT_TAIL {
                self.checkpoint();
                awaits_tail = false;
            }
            let last_row = call.count - 1;
            let wanted = match rest {
                [] => last_row..call.count,
                _ => 0..0,
            };
            self.run(&call, tokens, wanted)?;
            self.commit(&call);
            if rest.is_empty() {
                return Ok(Some(self.stages[call.stage].logits(last_row)));
            }
            tokens = rest;
        }
        Ok(None)
    }

    pub(super) fn check(&self, tokens: &[u32]) -> Result<(), Error> {
        let total = self.tokens.len() + tokens.len();
        let vocab = self.vocab;
        let is_unknown = |&&id: &&u32| id as usize >= vocab && !self.pictures.knows(id);
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if total > self.context {
            Err(Error::ContextExceeded {
                tokens: total,
                context: self.context,
            })
        } else if let Some(&id) = tokens.iter().find(is_unknown) {
            Err(Error::UnknownToken { id, vocab })
        } else {
            Ok(())
        }
    }

    /// Chooses the next call, with `new` tokens waiting.
    fn plan(&self, new: usize) -> Call {
        let committed = self.state.len();
        let pending = self.pending();
        let free_slots = self.max_slots - committed;
        let mut waiting = match self.decode_only {
            true if free_slots > 0 => 1,
            true => pending + 1,
            false => pending + new,
        };
        // A fixed tensor takes all of a call's tokens or none.
        if self.state.has_fixed() && free_slots > 0 {
            waiting = waiting.min(free_slots);
        }
        // A call costs a read of the weights, then of its cache's slots, then its rows.
        let rows = waiting.max(1 + usize::from(self.stays_wide && !self.decode_only));
        let cost = |it: &Signature| (rows.div_ceil(it.width), it.context(), it.width);
        let signatures = self.stages.iter().map(|stage| &stage.signature).enumerate();
        let (stage, signature) = signatures
            .filter(|(_, signature)| committed <= signature.slots)
            .min_by_key(|(_, signature)| cost(signature))
            .expect("the method with the most slots takes any state");
        let count = waiting.min(signature.width);
        Call {
            stage,
            count,
            new_rows: if pending < count {
                pending..count
            } else {
                0..0
            },
        }
    }

    /// Makes the call, and appends the tokens that it took of `new`. The state stays as it was.
    fn run(&mut self, call: &Call, new: &[u32], wanted: Range<usize>) -> Result<(), Error> {
        self.take_checkpoint_if_due();
        self.last_stage = Some(call.stage);
        let stage = &mut self.stages[call.stage];
        self.state.lay_out_for(&stage.signature);
        let held = self.tokens.len();
        self.tokens.extend_from_slice(&new[..call.new_rows.len()]);
        let tokens = &self.tokens[self.state.len()..][..call.count];
        let ran = stage.run(tokens, &self.state, &mut self.pictures, self.rope, wanted);
        ran.inspect_err(|_| self.tokens.truncate(held))
    }

    /// Moves the state past those of the call's tokens that were kept and have a slot.
    fn commit(&mut self, call: &Call) {
        let end = self.tokens.len().min(self.max_slots);
        let count = call.count.min(end - self.state.len());
        if count == call.count || (count > 0 && !self.state.has_fixed()) {
            let stage = &self.stages[call.stage];
            (self.state).commit(stage.new_state(), stage.signature.width, count);
        }
    }
}
