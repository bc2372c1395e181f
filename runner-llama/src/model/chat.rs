//! A conversation that outlives the model's context.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, SystemTime};

use ptero_tokenizer::{ChatOptions, Message};

use super::state::Conversation;
use super::{Answer, Generation, Model, Prompt, Token};
use crate::Error;

/// The turns of a conversation. It is a plain value: one model can answer several, and clones part
/// ways.
///
/// Each message is answered with the whole conversation as its prompt, and the model's cache spares
/// the part that it has seen. When the context fills, the oldest turns go and the system prompt
/// stays; [`Answer::dropped_turns`] says how many. A turn is a user's message and all up to the next.
#[derive(Clone, Debug)]
pub struct Chat {
    messages: Vec<Message>,
    /// A template that prints the date would otherwise void the cache at midnight.
    started: SystemTime,
}

impl Chat {
    /// Starts a conversation. Without a system prompt, the template's own applies.
    pub fn new(system: Option<&str>) -> Self {
        Self::from_messages(system.map(Message::system).into_iter().collect())
    }

    /// Takes up a conversation where `messages` end.
    pub fn from_messages(messages: Vec<Message>) -> Self {
        let started = SystemTime::now();
        Self { messages, started }
    }

    /// The messages that are still remembered.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Adds a message without answering it, such as a tool's result with the role `tool`.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Forgets every turn, and keeps the system prompt.
    pub fn reset(&mut self) {
        self.messages.truncate(self.first_turn());
    }

    /// How many tokens of the context the conversation takes, with the tools of `generation`.
    pub fn count_tokens(&self, model: &Model, generation: &Generation) -> Result<usize, Error> {
        Ok(self.known_prompt(model, generation)?.len())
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
        self.push(Message::user(message));
        let answer = self.reply(model, generation, on_token);
        answer.inspect_err(|_| drop(self.messages.pop()))
    }

    /// Answers the messages as they stand, and adds the answer to them. After an error, the
    /// conversation is as it was.
    pub fn reply(
        &mut self,
        model: &mut Model,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let mut next = self.clone();
        let options = self.options(generation);
        let context = model.context_len();
        // Dropping a turn means reading the rest again, so it is done for a good deal of room.
        let spare = context / 4;

        let mut prompt = model.encode(Prompt::Messages(&next.messages), &options)?;
        if prompt.len() >= context {
            prompt = next.make_room(model, &options, spare)?.unwrap_or(prompt);
        }
        let shorten = |model: &Model, answered: usize| {
            // An answer this long may well be a loop, which must not cost the conversation.
            if answered > context / 2 {
                return Ok(None);
            }
            let mut shorter = next.clone();
            let prompt = shorter.make_room(model, &options, answered + spare)?;
            let prompt = prompt.filter(|prompt| prompt.len() + answered <= context);
            if prompt.is_some() {
                next = shorter;
            }
            Ok(prompt)
        };
        let mut answer = model.continue_from(&prompt, generation, on_token, shorten)?;
        answer.dropped_turns = self.turn_starts().count() - next.turn_starts().count();
        next.messages.push(answer.to_message());
        *self = next;
        Ok(answer)
    }

    /// Writes the conversation and its cache to `path`, whole or not at all.
    ///
    /// What the cache lacks of the conversation is computed first, so a chat that has only a system
    /// prompt is worth saving. Give the `generation` that later answers will have, as its tools are
    /// part of the prompt. Nothing of another conversation gets into the file.
    pub fn save(
        &self,
        model: &mut Model,
        generation: &Generation,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let mut prompt = self.known_prompt(model, generation)?;
        if prompt.len() >= model.context_len() {
            // The next answer drops turns, and then only the system prompt's cache is of use.
            let mut kept = self.clone();
            kept.reset();
            prompt = kept.known_prompt(model, generation)?;
        }
        let cached = shared_len(model.decoder.tokens(), &prompt);
        model.decoder.rewind(cached);
        if cached < prompt.len() {
            (model.decoder).feed_unless(&prompt[cached..], &generation.cancel)?;
        }
        let since_1970 = self.started.duration_since(SystemTime::UNIX_EPOCH);
        let conversation = Conversation {
            messages: self.messages.clone(),
            started: since_1970.unwrap_or_default().as_secs(),
        };
        model.write_state(conversation, path.as_ref())
    }

    /// Reads a conversation that [`Self::save`] wrote, and puts its cache into `model`.
    ///
    /// A state from another model file, or a damaged one, is refused with [`Error::State`].
    pub fn restore(model: &mut Model, path: impl AsRef<Path>) -> Result<Self, Error> {
        let Conversation { messages, started } = model.read_state(path.as_ref())?;
        let started = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(started));
        let started = started.unwrap_or_else(SystemTime::now);
        Ok(Self { messages, started })
    }

    fn options(&self, generation: &Generation) -> ChatOptions {
        let mut options = generation.chat_options();
        options.now.get_or_insert(self.started);
        options
    }

    /// The tokens with which the next answer's prompt will start, whatever the user says next.
    /// Templates lay out their last turn in ways of their own, so two next messages are tried.
    fn known_prompt(&self, model: &Model, generation: &Generation) -> Result<Vec<u32>, Error> {
        let options = self.options(generation);
        let encode = |messages: &[Message]| model.encode(Prompt::Messages(messages), &options);
        if (self.messages.last()).is_some_and(|last| matches!(&*last.role, "user" | "tool")) {
            return encode(&self.messages);
        }
        let with = |text| encode(&[&self.messages[..], &[Message::user(text)]].concat());
        let (mut one, other) = (with("a")?, with("1")?);
        one.truncate(shared_len(&one, &other));
        Ok(one)
    }

    fn first_turn(&self) -> usize {
        self.messages
            .iter()
            .take_while(|it| it.role == "system")
            .count()
    }

    fn turn_starts(&self) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].role == "user")
    }

    /// Drops the oldest turns until `room` tokens are free or only the last turn is left, and
    /// returns the prompt. Gives `None` if there was no turn to drop.
    fn make_room(
        &mut self,
        model: &Model,
        options: &ChatOptions,
        room: usize,
    ) -> Result<Option<Vec<u32>>, Error> {
        let mut prompt = None;
        loop {
            let Some(second_turn) = self.turn_starts().nth(1) else {
                return Ok(prompt);
            };
            self.messages.drain(self.first_turn()..second_turn);
            let ids = prompt.insert(model.encode(Prompt::Messages(&self.messages), options)?);
            if ids.len() + room <= model.context_len() {
                return Ok(prompt);
            }
        }
    }
}

pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
