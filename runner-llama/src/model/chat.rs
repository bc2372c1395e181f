//! A conversation that outlives the model's context.

use std::ops::ControlFlow;
use std::time::SystemTime;

use ptero_tokenizer::{ChatOptions, Message};

use super::{Answer, Generation, Model, Prompt, Token};
use crate::Error;

/// The turns of a conversation.
///
/// Each message is answered with the whole conversation as its prompt, and the model's cache spares
/// the part that it has seen. When the context fills, the oldest turns go and the system prompt
/// stays; [`Answer::dropped_turns`] says how many.
#[derive(Clone, Debug)]
pub struct Chat {
    /// The system prompt if there is one, then a user's and the model's message for each turn.
    messages: Vec<Message>,
    first_turn: usize,
    /// A template that prints the date would otherwise void the cache at midnight.
    started: SystemTime,
}

impl Chat {
    /// Starts a conversation. Without a system prompt, the template's own applies.
    pub fn new(system: Option<&str>) -> Self {
        Self {
            messages: system.map(Message::system).into_iter().collect(),
            first_turn: system.is_some().into(),
            started: SystemTime::now(),
        }
    }

    /// The messages that are still remembered.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Forgets every turn, and keeps the system prompt.
    pub fn reset(&mut self) {
        self.messages.truncate(self.first_turn);
    }

    /// Answers `message`. A cancelled answer is remembered as far as it got. After an error, the
    /// conversation is as it was.
    pub fn send(
        &mut self,
        model: &mut Model,
        message: &str,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let mut next = self.clone();
        next.messages.push(Message::user(message));
        let mut options = generation.template.clone();
        options.now.get_or_insert(self.started);
        let context = model.decoder.context_len();
        // Dropping a turn means reading the rest again, so it is done for a good deal of room.
        let spare = context / 4;

        let mut prompt = model.encode(Prompt::Messages(&next.messages), &options)?;
        if prompt.len() >= context {
            prompt = next.make_room(model, &options, spare)?.unwrap_or(prompt);
        }
        let shorten = |model: &Model, answered: usize| {
            let mut shorter = next.clone();
            let prompt = shorter.make_room(model, &options, answered + spare)?;
            let prompt = prompt.filter(|prompt| prompt.len() + answered <= context);
            if prompt.is_some() {
                next = shorter;
            }
            Ok(prompt)
        };
        let mut answer = model.continue_from(&prompt, generation, on_token, shorten)?;
        answer.dropped_turns = (self.messages.len() + 1 - next.messages.len()) / 2;
        next.messages.push(Message::assistant(&answer.text));
        *self = next;
        Ok(answer)
    }

    /// Drops the oldest turns until `room` tokens are free or only the new message is left, and
    /// returns the prompt. Gives `None` if there was no turn to drop.
    fn make_room(
        &mut self,
        model: &Model,
        options: &ChatOptions,
        room: usize,
    ) -> Result<Option<Vec<u32>>, Error> {
        let mut prompt = None;
        while self.messages.len() > self.first_turn + 1 {
            self.messages.drain(self.first_turn..self.first_turn + 2);
            let ids = prompt.insert(model.encode(Prompt::Messages(&self.messages), options)?);
            if ids.len() + room <= model.decoder.context_len() {
                break;
            }
        }
        Ok(prompt)
    }
}
