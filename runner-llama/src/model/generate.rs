//! The loop that turns a prompt into an answer.

use std::ops::ControlFlow;
use std::time::Instant;

use super::pictures::{Admitted, LaidOut};
use super::writer::Writer;
use super::{Answer, Generation, Model, Prompt, Stats, Stop, Token};
use crate::Error;
use crate::decoder::shared_len;

impl Model {
    /// Answers `prompt`, and hands each token to `on_token` as soon as it is picked.
    ///
    /// The prompt is the whole context: nothing is remembered of earlier calls, except that a
    /// beginning which is still cached for the same owner is not computed again.
    pub fn generate(
        &mut self,
        prompt: Prompt<'_>,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let mut options = generation.chat_options();
        options.cancel = Some(generation.cancel.flag());
        let prompt = match self.lay_out(prompt, &options) {
            Err(Error::Tokenizer(ptero_tokenizer::Error::Cancelled)) => {
                return Ok(Answer::cancelled());
            }
            prompt => prompt?,
        };
        let prompt = self.admit(prompt, generation)?;
        self.continue_from(&prompt, generation, on_token, |_, _| Ok(None))
    }

    /// When the context is full, `shorten` is given the answer's length so far and may return a
    /// shorter prompt, after which the answer goes on.
    pub(super) fn continue_from(
        &mut self,
        admitted: &Admitted,
        generation: &Generation,
        mut on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
        mut shorten: impl FnMut(&Self, usize) -> Result<Option<LaidOut>, Error>,
    ) -> Result<Answer, Error> {
        let context = self.decoder.context_len();
        let prompt = &admitted.tokens[..];
        let toolbox = self.toolbox(generation)?;
        let mut writer = match self.writer(prompt, generation, toolbox.as_ref(), &mut on_token) {
            Err(Error::Cancelled) => return Ok(Answer::cancelled()),
            writer => writer?,
        };
        self.decoder.set_stays_wide(false);
        if let Some(drafter) = &mut self.drafter {
            drafter.begin(&generation.cache_owner, &admitted.ids);
        }
        let mut stats = Stats {
            prompt_tokens: prompt.len(),
            reused_tokens: self.decoder.resume(&generation.cache_owner, &admitted.ids),
            ..Stats::default()
        };
        if generation.max_new_tokens != Some(0) {
            self.encode_pictures(admitted, &generation.cancel, &mut stats)?;
        }
        let mut unfed = admitted.ids[stats.reused_tokens..].to_vec();
        let started = Instant::now();

        let stop = loop {
            if generation.max_new_tokens == Some(0) {
                break Stop::MaxNewTokens;
            }
            let (is_prompt, mut outcome) = (writer.token_ids.is_empty(), None);
            if let (Some(drafter), false, 1) = (&mut self.drafter, is_prompt, unfed.len()) {
                let wanted =
                    generation.max_new_tokens.unwrap_or(usize::MAX) - writer.token_ids.len();
                drafter.extend(&mut unfed, wanted - 1, &mut self.decoder, &mut stats)?;
                if unfed.len() > 1 && !generation.cancel.is_cancelled() {
                    outcome = Some(self.check_draft(&unfed, &mut writer, &mut stats)?);
                }
            }
            let outcome = match outcome {
                Some(outcome) => outcome,
                None => {
                    let Some(logits) = self.decoder.feed_unless(&unfed, &generation.cancel)? else {
                        break Stop::Cancelled;
                    };
                    if is_prompt {
                        stats.prefill = started.elapsed();
                    }
                    writer.write(logits)?
                }
            };
            stats.decode_steps += usize::from(!is_prompt);
            let id = match outcome {
                ControlFlow::Continue(id) => id,
                ControlFlow::Break(stop) => break stop,
            };
            unfed.clear();
            if self.decoder.tokens().len() < context {
                unfed.push(id);
            } else if let Some(shorter) = shorten(self, writer.token_ids.len())? {
                let shorter = self.admit(shorter, generation)?;
                let sequence = [&shorter.ids[..], &writer.token_ids].concat();
                unfed.extend(&sequence[self.rewind_to_prefix_of(&sequence)..]);
                self.encode_pictures(&shorter, &generation.cancel, &mut stats)?;
            } else {
                break Stop::ContextFull;
            }
        };
        self.decoder.set_stays_wide(false);
        if !stats.prefill.is_zero() {
            stats.decode = started.elapsed() - stats.prefill;
        }
        let answer = writer.finish(prompt, stop, stats);
        if let Some(constraint) = &generation.constraint
            && answer.stop == Stop::StopToken
            && answer.tool_calls.is_empty()
        {
            constraint.check(&answer.text)?;
        }
        Ok(answer)
    }

    /// Feeds a token and a draft in one call, and writes tokens for as long as the draft foresaw
    /// them. The decoder forgets the rest.
    fn check_draft(
        &mut self,
        tokens: &[u32],
        writer: &mut Writer,
        stats: &mut Stats,
    ) -> Result<ControlFlow<Stop, u32>, Error> {
        let mut outcome = Ok(ControlFlow::Continue(tokens[0]));
        let written = self.decoder.feed_draft(tokens, |row, logits| {
            outcome = writer.write(logits);
            matches!(outcome, Ok(ControlFlow::Continue(id)) if tokens.get(row + 1) == Some(&id))
        })?;
        stats.drafted_tokens += tokens.len() - 1;
        stats.accepted_tokens += written - 1;
        self.drafter
            .iter_mut()
            .for_each(|it| it.confirm(written - 1));
        outcome
    }

    /// Keeps what the cache shares with `sequence`, but for its last token, whose logits are needed.
    fn rewind_to_prefix_of(&mut self, sequence: &[u32]) -> usize {
        let shared = shared_len(self.decoder.tokens(), sequence);
        (self.decoder).rewind(shared.min(sequence.len().saturating_sub(1)))
    }
}
