//! A conversation that outlives the model's context.

mod save;
mod window;

use std::ops::ControlFlow;
use std::time::SystemTime;

use ptero_tokenizer::Message;

use super::{Answer, Generation, Model, Token};
use crate::Error;
use crate::decoder::shared_len;
#[cfg(feature = "cli")]
pub(crate) use save::OtherConversation;
use save::SavedFiles;
use window::Turns;

/// The turns of a conversation. It is a plain value: one model can answer several, and clones part
/// ways.
///
/// Each message is answered with the whole conversation as its prompt, and the model's cache spares
/// the part that it has seen. When the context fills, the oldest turns are dropped from the prompt,
/// and [`Answer::dropped_turns`] says how many. The system prompt stays, and [`Self::messages`]
/// keeps them all. A turn is a user's message and all up to the next.
#[derive(Clone, Debug)]
pub struct Chat {
    messages: Vec<Message>,
    dropped_turns: usize,
    /// A template that prints the date would otherwise void the cache at midnight.
    started: SystemTime,
    files: SavedFiles,
    last_text: LastText,
}

/// The hash of the tokens that the model held after a conversation's last answer.
#[derive(Debug, Default)]
struct LastText(Option<u64>);

impl LastText {
    fn of(model: &Model) -> Self {
        let bytes = bytemuck::cast_slice(model.decoder.tokens());
        Self(Some(xxhash_rust::xxh3::xxh3_64(bytes)))
    }
}

/// A clone has given no answer, and must not discard a cache that the original still needs.
impl Clone for LastText {
    fn clone(&self) -> Self {
        Self(None)
    }
}

impl Chat {
    /// Starts a conversation. Without a system prompt, the template's own applies.
    pub fn new(system: Option<&str>) -> Self {
        Self::from_messages(system.map(Message::system).into_iter().collect())
    }

    /// Takes up a conversation where `messages` end.
    pub fn from_messages(messages: Vec<Message>) -> Self {
        Self {
            messages,
            dropped_turns: 0,
            started: SystemTime::now(),
            files: SavedFiles::default(),
            last_text: LastText::default(),
        }
    }

    /// Every message, including those of turns that no longer fit the context.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// How many of the oldest turns the model no longer sees.
    pub fn dropped_turns(&self) -> usize {
        self.dropped_turns
    }

    /// Adds a message without answering it, such as a tool's result with the role `tool`.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Starts over: forgets every turn, and keeps the system prompt.
    pub fn reset(&mut self) {
        self.messages.truncate(window::system_len(&self.messages));
        self.dropped_turns = 0;
        self.started = SystemTime::now();
        self.files = SavedFiles::default();
    }

    /// How many tokens of the context the conversation takes, with the tools of `generation`.
    pub fn count_tokens(&self, model: &Model, generation: &Generation) -> Result<usize, Error> {
        let turns = Turns::of(self, generation);
        Ok(turns.known_prompt(model, self.dropped_turns)?.ids.len())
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
        self.send_all(model, vec![Message::user(message)], generation, on_token)
    }

    pub(super) fn send_all(
        &mut self,
        model: &mut Model,
        messages: Vec<Message>,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let len = self.messages.len();
        self.messages.extend(messages);
        let answer = self.reply(model, generation, on_token);
        answer.inspect_err(|_| self.messages.truncate(len))
    }

    /// Answers the messages as they stand, and adds the answer to them. After an error, the
    /// conversation is as it was.
    pub fn reply(
        &mut self,
        model: &mut Model,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let turns = Turns::of(self, generation);
        let context = model.context_len();
        // Dropping a turn means reading the rest again, so it is done for a good deal of room.
        let roomy = context - context / 4;

        let window = match turns.whole(model, self.dropped_turns)? {
            Some(window) => window,
            None => turns.fit(model, self.dropped_turns + 1, roomy)?,
        };
        // A search that was cancelled has found no window worth keeping.
        let mut dropped = match generation.cancel.is_cancelled() {
            true => self.dropped_turns,
            false => window.dropped,
        };
        let shorten = |model: &Model, answered: usize| {
            // An answer this long may well be a loop, which must not cost the conversation.
            if answered > context / 2 || dropped >= turns.most_dropped() {
                return Ok(None);
            }
            let shorter = turns.fit(model, dropped + 1, roomy.saturating_sub(answered))?;
            if shorter.prompt.ids.len() + answered > context {
                return Ok(None);
            }
            if !generation.cancel.is_cancelled() {
                dropped = shorter.dropped;
            }
            Ok(Some(shorter.prompt))
        };
        let prompt = model.admit(window.prompt, generation)?;
        self.discard_outdated_cache(model, &prompt.ids);
        let mut answer = model.continue_from(&prompt, generation, on_token, shorten)?;
        if dropped > self.dropped_turns {
            let pictures = turns.pictures(self.dropped_turns) - turns.pictures(dropped);
            answer.notes.extend(dropped_pictures_note(pictures));
        }
        answer.dropped_turns = dropped.saturating_sub(self.dropped_turns);
        self.dropped_turns = dropped;
        Ok(self.record(model, generation, answer))
    }

    /// Like [`Self::reply`], but shows the model every turn, and fails if they do not fit.
    #[cfg(feature = "cli")]
    pub(crate) fn reply_to_all(
        &mut self,
        model: &mut Model,
        generation: &Generation,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        let prompt = Turns::of(self, generation).window(model, 0)?.prompt;
        let prompt = model.admit(prompt, generation)?;
        let answer = model.continue_from(&prompt, generation, on_token, |_, _| Ok(None))?;
        self.dropped_turns = 0;
        Ok(self.record(model, generation, answer))
    }

    fn record(&mut self, model: &Model, generation: &Generation, answer: Answer) -> Answer {
        model.fix_tiles(&mut self.messages, generation.chat_options().max_tiles);
        let message = answer.to_message();
        match self.messages.last_mut() {
            Some(last) if generation.template.continue_final_message => {
                last.push_content(&message);
                last.extra.extend(message.extra);
            }
            _ => self.messages.push(message),
        }
        self.last_text = LastText::of(model);
        answer
    }

    /// What this conversation has left behind, such as reasoning or dropped turns, will not be
    /// asked for again. Without this it would take up memory as a cached prefix.
    fn discard_outdated_cache(&self, model: &mut Model, prompt: &[u32]) {
        if self.last_text.0 == LastText::of(model).0 {
            (model.decoder).rewind(shared_len(model.decoder.tokens(), prompt));
        }
    }
}

fn dropped_pictures_note(count: usize) -> Option<String> {
    let pictures = match count {
        0 => return None,
        1 => "a picture".into(),
        _ => format!("{count} pictures"),
    };
    Some(format!(
        "the model no longer sees {pictures} of the dropped turns"
    ))
}
