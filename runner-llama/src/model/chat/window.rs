//! Finds the latest turns of a conversation that fit the context.
//!
//! Only the template knows what a turn costs, so each try is encoded. The search doubles from the
//! end and then bisects, so its cost follows the context and not the conversation's length.

use ptero_tokenizer::{ChatOptions, Message};

use super::Chat;
use crate::decoder::shared_len;
use crate::model::pictures::LaidOut;
use crate::{Cancel, Error, Generation, Model};

/// Up to this many turns are simply encoded to see whether they all fit.
const FIRST_TRY: usize = 64;

/// A prompt, and the number of turns that it leaves out.
pub(super) struct Window {
    pub dropped: usize,
    pub prompt: LaidOut,
}

pub(super) struct Turns<'a> {
    messages: &'a [Message],
    system_len: usize,
    /// Where each turn but the first starts.
    starts: Vec<usize>,
    options: ChatOptions,
    cancel: &'a Cancel,
}

/// The number of messages in the system prompt.
pub(super) fn system_len(messages: &[Message]) -> usize {
    messages.iter().take_while(is_system).count()
}

fn is_system(message: &&Message) -> bool {
    matches!(&*message.role, "system" | "developer")
}

impl<'a> Turns<'a> {
    pub fn of(chat: &'a Chat, generation: &'a Generation) -> Self {
        let messages = &chat.messages[..];
        let questions = (0..messages.len()).filter(|&index| messages[index].role == "user");
        // System messages just before a question are about that question.
        let start = |at: usize| at - messages[..at].iter().rev().take_while(is_system).count();
        let mut options = generation.chat_options();
        options.now.get_or_insert(chat.started);
        Self {
            messages,
            system_len: system_len(messages),
            starts: questions.skip(1).map(start).collect(),
            options,
            cancel: &generation.cancel,
        }
    }

    /// The last turn is never dropped.
    pub fn most_dropped(&self) -> usize {
        self.starts.len()
    }

    /// The prompt with no further turn dropped, if it leaves room for an answer.
    pub fn whole(&self, model: &Model, dropped: usize) -> Result<Option<Window>, Error> {
        let mut count = FIRST_TRY;
        loop {
            let tried = self.most_dropped().saturating_sub(count).max(dropped);
            let window = self.window(model, tried)?;
            if window.prompt.ids.len() >= model.context_len() && dropped < self.most_dropped() {
                return Ok(None);
            }
            if tried == dropped || self.cancel.is_cancelled() {
                return Ok(Some(window));
            }
            count *= 2;
        }
    }

    /// The longest prompt of at most `limit` tokens that drops `least` turns or more. If there is
    /// none, it is that of the last turn. After a cancellation it is the best so far.
    pub fn fit(&self, model: &Model, mut least: usize, limit: usize) -> Result<Window, Error> {
        let mut best = self.window(model, self.most_dropped())?;
        let mut step = 1;
        while least < best.dropped && best.prompt.ids.len() <= limit && !self.cancel.is_cancelled()
        {
            let tried = best.dropped - step.min((best.dropped - least).div_ceil(2));
            let window = self.window(model, tried)?;
            if window.prompt.ids.len() <= limit {
                best = window;
                step = step.saturating_mul(2);
            } else {
                least = tried + 1;
            }
        }
        Ok(best)
    }

    /// The tokens with which the next answer's prompt will start, whatever the user says next.
    /// Templates lay out their last turn in ways of their own, so two next messages are tried.
    pub fn known_prompt(&self, model: &Model, dropped: usize) -> Result<LaidOut, Error> {
        // A conversation is saved and counted after its answer, even one that was cancelled.
        let mut options = self.options.clone();
        options.cancel = None;
        options.continue_final_message = false;
        let encode = |messages: &[Message]| model.lay_out_messages(messages, &options);
        let mut messages = self.shown(dropped);
        if (messages.last()).is_some_and(|last| matches!(&*last.role, "user" | "tool")) {
            return encode(&messages);
        }
        messages.push(Message::user("a"));
        let mut one = encode(&messages)?;
        messages.pop();
        messages.push(Message::user("1"));
        one.truncate(shared_len(&one.ids, &encode(&messages)?.ids), model);
        Ok(one)
    }

    /// The prompt without the first `dropped` turns.
    pub fn window(&self, model: &Model, dropped: usize) -> Result<Window, Error> {
        Ok(Window {
            dropped: dropped.min(self.most_dropped()),
            prompt: model.lay_out_messages(&self.shown(dropped), &self.options)?,
        })
    }

    /// The number of pictures in the prompt without the first `dropped` turns.
    pub fn pictures(&self, dropped: usize) -> usize {
        self.shown(dropped)
            .iter()
            .flat_map(Message::pictures)
            .count()
    }

    /// The system prompt, and the turns after the first `dropped`.
    fn shown(&self, dropped: usize) -> Vec<Message> {
        let start = match dropped.min(self.most_dropped()) {
            0 => self.system_len,
            dropped => self.starts[dropped - 1],
        };
        [&self.messages[..self.system_len], &self.messages[start..]].concat()
    }
}
