//! `--state`: the file that carries a conversation from one command to the next.

use std::path::{Path, PathBuf};

use super::Failure;
use super::console::note;
use crate::model::{Conversation, OtherConversation, Restored, is_vacant};
use crate::{Chat, Error, Generation, Message, Model, StateError};

/// The conversation in `path`, or a new one if there is none.
///
/// `given` are the messages of `--system` or `--messages`. They may repeat a beginning of the saved
/// conversation, or all of it and go on. Anything else would lose saved turns, and is refused.
pub(super) fn open_chat(
    model: &mut Model,
    path: &Path,
    given: &[Message],
) -> Result<Chat, Failure> {
    let mut chat = match read(model, path)? {
        Some(restored) if !restored.conversation.messages.is_empty() => {
            Chat::from_restored(restored, path)
        }
        _ => {
            let chat = Chat::from_messages(given.to_vec());
            chat.tie_to(path);
            return Ok(chat);
        }
    };
    let saved = chat.messages();
    if !saved.iter().zip(given).all(|(a, b)| says_the_same(a, b)) {
        return Err(Failure::failed(format!(
            "the conversation in {} has another beginning; leave out --system and --messages to \
             go on with it, or name another file",
            path.display()
        )));
    }
    for message in given.iter().skip(saved.len()) {
        chat.push(message.clone());
    }
    Ok(chat)
}

/// A caller that repeats an answer rarely has its reasoning, or its exact white space.
fn says_the_same(saved: &Message, given: &Message) -> bool {
    let files = |it: &Message| Vec::from_iter(it.pictures().map(|it| it.bytes.clone()));
    saved.role == given.role
        && saved.content.trim() == given.content.trim()
        && files(saved) == files(given)
}

/// Saves `chat`, which gains the turns that another process has saved meanwhile.
pub(super) fn save_chat(
    chat: &mut Chat,
    model: &mut Model,
    generation: &Generation,
    path: &Path,
) -> Result<(), Failure> {
    let saved = match chat.save_over(model, generation, path, OtherConversation::Keep) {
        Err(Error::State {
            cause: StateError::Replaced,
            ..
        }) => return Err(save_beside(chat, model, generation, path)?),
        saved => saved?,
    };
    if saved.messages().len() > chat.messages().len() {
        note(format_args!(
            "another process has added turns to {}, and they are now part of this conversation",
            path.display()
        ));
        *chat = saved;
        chat.tie_to(path);
    }
    Ok(())
}

/// Saves a conversation whose file has come to hold another, and gives the failure that says so.
fn save_beside(
    chat: &Chat,
    model: &mut Model,
    generation: &Generation,
    path: &Path,
) -> Result<Failure, Error> {
    let mut beside = path.as_os_str().to_owned();
    beside.push(format!(".{}", std::process::id()));
    let mut beside = PathBuf::from(beside);
    while beside.symlink_metadata().is_ok() {
        beside.as_mut_os_string().push("_");
    }
    chat.save(model, generation, &beside)?;
    Ok(Failure::failed(format!(
        "another process has saved a different conversation in {}, so this one is now in {}; \
         go on with --state and that file",
        path.display(),
        beside.display()
    )))
}

/// Restores the cache of a prompt that is no conversation.
pub(super) fn open_cache(model: &mut Model, path: &Path) -> Result<(), Failure> {
    match read(model, path)? {
        Some(restored) if !restored.conversation.messages.is_empty() => Err(in_use(path)),
        _ => Ok(()),
    }
}

/// Saves the cache of a prompt that is no conversation.
pub(super) fn save_cache(model: &Model, path: &Path) -> Result<(), Failure> {
    match model.write_state(Conversation::default(), path, &[])? {
        true => Ok(()),
        false => Err(in_use(path)),
    }
}

fn in_use(path: &Path) -> Failure {
    Failure::failed(format!(
        "{} holds a conversation, which a prompt with no template would replace; name another file",
        path.display()
    ))
}

fn read(model: &mut Model, path: &Path) -> Result<Option<Restored>, Failure> {
    if is_vacant(path) {
        return Ok(None);
    }
    let restored = model.read_state(path)?;
    if restored.is_from_other_model {
        note(format_args!(
            "{} was saved with another model file, so its cache is computed again",
            path.display()
        ));
    }
    Ok(Some(restored))
}
