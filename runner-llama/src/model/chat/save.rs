//! Saves and restores a conversation, and loses no turn when several processes share its file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use ptero_tokenizer::Message;

use super::Chat;
use super::window::{Turns, system_len};
use crate::model::pictures::LaidOut;
use crate::model::state::{self, Conversation, Restored};
use crate::{Error, Generation, Model, StateError, Stats};

/// What to do when the file of a conversation has come to hold a different one.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub(crate) enum OtherConversation {
    Replace,
    Keep,
}

/// Recognizes a list of messages without keeping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Digest {
    len: usize,
    hash: u64,
}

impl Digest {
    fn of(messages: &[Message]) -> Self {
        let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
        for message in messages {
            // An answer fixes the tiles of earlier pictures, and their messages are still the same.
            let mut text = message.clone();
            text.clear_pictures();
            hasher.update(&serde_json::to_vec(&text).expect("messages always serialize"));
            message.pictures().for_each(|it| hasher.update(&it.bytes));
        }
        Self {
            len: messages.len(),
            hash: hasher.digest(),
        }
    }

    /// The rest of `messages`, if they start with the messages of this digest.
    fn rest_of(self, messages: &[Message]) -> Option<&[Message]> {
        let (start, rest) = messages.split_at_checked(self.len)?;
        (Self::of(start) == self).then_some(rest)
    }
}

/// The messages of a conversation and of its file when the two were last brought together.
#[derive(Clone, Copy, Debug)]
struct Synced {
    chat: Digest,
    file: Digest,
}

/// The files that a conversation was saved to or restored from. Its clones share them, so a clone
/// that is saved later replaces what another clone saved.
#[derive(Clone, Debug, Default)]
pub(super) struct SavedFiles(Arc<Mutex<HashMap<PathBuf, Synced>>>);

impl SavedFiles {
    fn get(&self, path: &Path) -> Option<Synced> {
        let files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        files.get(&Self::key(path)).copied()
    }

    fn set(&self, path: &Path, chat: &[Message], file: &[Message]) {
        let synced = Synced {
            chat: Digest::of(chat),
            file: Digest::of(file),
        };
        let mut files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        files.insert(Self::key(path), synced);
    }

    /// The same before and after the file exists, unless it is a link.
    fn key(path: &Path) -> PathBuf {
        let in_real_folder = || {
            let path = std::path::absolute(path).ok()?;
            Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
        };
        let real = path.canonicalize().ok().or_else(in_real_folder);
        real.unwrap_or_else(|| path.to_owned())
    }
}

impl Chat {
    /// Writes the conversation and its cache to `path`, whole or not at all.
    ///
    /// What the cache lacks of the conversation is computed first, so a chat that has only a system
    /// prompt is worth saving. Give the `generation` that later answers will have, as its tools are
    /// part of the prompt. Nothing of another conversation's cache gets into the file.
    ///
    /// It replaces an earlier state, but no file of another kind. If this conversation came from
    /// `path` or was saved there, and another process has added turns to the file since, those stay
    /// and the new turns of this one follow them.
    pub fn save(
        &self,
        model: &mut Model,
        generation: &Generation,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let saved = self.save_over(model, generation, path.as_ref(), OtherConversation::Replace);
        saved.map(drop)
    }

    /// Returns the conversation as it was saved, with the turns of other processes.
    pub(crate) fn save_over(
        &self,
        model: &mut Model,
        generation: &Generation,
        path: &Path,
        other: OtherConversation,
    ) -> Result<Self, Error> {
        loop {
            let in_file = state::replaced_messages(path)?;
            let merged = self.merged_with(&in_file, path, other)?;
            let prompt = merged.cached_prompt(model, generation)?;
            let prompt = model.admit(prompt, generation)?;
            let ids = &prompt.ids;
            self.discard_outdated_cache(model, ids);
            let owner = &generation.cache_owner;
            let cached = model.decoder.resume_up_to(owner, ids, ids.len());
            if cached < ids.len() {
                model.encode_pictures(&prompt, &generation.cancel, &mut Stats::default())?;
                (model.decoder).feed_unless(&ids[cached..], &generation.cancel)?;
            }
            let since_1970 = self.started.duration_since(SystemTime::UNIX_EPOCH);
            let conversation = Conversation {
                messages: merged.messages.clone(),
                started: since_1970.unwrap_or_default().as_secs(),
                dropped_turns: self.dropped_turns,
            };
            if model.write_state(conversation, path, &in_file)? {
                self.files.set(path, &self.messages, &merged.messages);
                return Ok(merged);
            }
        }
    }

    /// Reads a conversation that [`Self::save`] wrote, and puts its cache into `model`.
    ///
    /// If another model file wrote it, such as an earlier export or the twin, the messages are kept
    /// and the next answer computes the cache again. A damaged state gives [`Error::State`].
    pub fn restore(model: &mut Model, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Ok(Self::from_restored(model.read_state(path)?, path))
    }

    pub(crate) fn from_restored(restored: Restored, path: &Path) -> Self {
        let conversation = restored.conversation;
        let mut chat = Self::from_messages(conversation.messages);
        let started = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(conversation.started));
        chat.started = started.unwrap_or(chat.started);
        // Another model may have room for more.
        if !restored.is_from_other_model {
            chat.dropped_turns = conversation.dropped_turns.min(chat.messages.len());
        }
        chat.tie_to(path);
        chat
    }

    /// Takes the messages as those that `path` holds, or that any process would start it with.
    pub(crate) fn tie_to(&self, path: &Path) {
        self.files.set(path, &self.messages, &self.messages);
    }

    /// What to save in a file that holds `in_file`.
    fn merged_with(
        &self,
        in_file: &[Message],
        path: &Path,
        other: OtherConversation,
    ) -> Result<Self, Error> {
        let mut merged = self.clone();
        let has_turns = system_len(in_file) < in_file.len();
        let Some(synced) = self.files.get(path).filter(|_| has_turns) else {
            return Ok(merged);
        };
        let may_replace = match (
            synced.file.rest_of(in_file),
            synced.chat.rest_of(&self.messages),
        ) {
            (Some(_), Some(new)) => {
                merged.messages = [in_file, new].concat();
                true
            }
            // This has parted ways with the clone that was saved, and replaces only that one's turns.
            (Some(added), None) => added.is_empty() && synced.chat == synced.file,
            (None, _) => other == OtherConversation::Replace,
        };
        match may_replace {
            true => Ok(merged),
            false => Err(StateError::Replaced.at(path)),
        }
    }

    /// The part of the next prompt whose cache is worth saving.
    fn cached_prompt(&self, model: &Model, generation: &Generation) -> Result<LaidOut, Error> {
        let mut prompt = Turns::of(self, generation).known_prompt(model, self.dropped_turns)?;
        if prompt.ids.len() >= model.context_len() {
            // The next answer drops turns, and then only the system prompt's cache is of use.
            let mut system = self.clone();
            system.messages.truncate(system_len(&self.messages));
            prompt = Turns::of(&system, generation).known_prompt(model, 0)?;
            prompt.truncate(model.context_len(), model);
        }
        Ok(prompt)
    }
}
