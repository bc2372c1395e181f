//! The conversation through JSON: every setting, tools, token counts and saved states.

use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;

use ptero_runner_llama::{Chat, Generation, Message, Model, Prompt, Token, messages_from_json};
use serde_json::{Map, Value};

use crate::model::{PteroModel, PteroTokenCallback, Session, deliver, required};
use crate::options;
use crate::status::{Failure, PteroStatus, guard};

/// New messages, and how to answer them.
struct Request {
    messages: Vec<Message>,
    raw_prompt: Option<String>,
    generation: Generation,
}

impl Request {
    /// # Safety
    ///
    /// `json` is null or a C string.
    unsafe fn read(json: *const c_char, model: &Model) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let json = unsafe { options::text(json, "request") }?.unwrap_or("{}");
        let mut fields: Map<String, Value> = serde_json::from_str(json)
            .map_err(|error| Failure::invalid(format!("request is no JSON object: {error}")))?;
        let mut generation = model.default_generation();
        match fields.shift_remove("model_sampling") {
            Some(Value::Bool(true)) => {}
            Some(Value::Bool(false)) | None => generation.sampling = Default::default(),
            Some(_) => return Err(Failure::invalid("`model_sampling` must be true or false")),
        }
        let mut text = |name| match fields.shift_remove(name) {
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(Failure::invalid(format!("`{name}` must be a string"))),
            None => Ok(None),
        };
        let (prompt, raw_prompt) = (text("prompt")?, text("raw_prompt")?);
        let messages = fields
            .shift_remove("messages")
            .map(|it| messages_from_json(&it));
        let mut messages = messages.transpose()?.unwrap_or_default();
        messages.extend(prompt.map(Message::user));
        if raw_prompt.is_some() && !messages.is_empty() {
            return Err(Failure::invalid(
                "`raw_prompt` cannot be combined with messages",
            ));
        }
        generation.separate_reasoning = raw_prompt.is_none();
        generation.update(&fields)?;
        Ok(Self {
            messages,
            raw_prompt,
            generation,
        })
    }

    fn added_to(&self, chat: &Chat) -> Chat {
        let mut chat = chat.clone();
        self.messages
            .iter()
            .for_each(|message| chat.push(message.clone()));
        chat
    }
}

/// JSON spells a zero byte as an escape, so it is always a C string.
fn to_c(json: &Value) -> *mut c_char {
    CString::new(json.to_string())
        .unwrap_or_default()
        .into_raw()
}

/// Adds a request's messages to the conversation, and answers. After a failure the conversation is
/// as it was.
///
/// `request` is a JSON object with `prompt` (a user's message) or `messages` (a list in OpenAI's
/// form, such as the results of tools), and any of the settings that docs/generation.md lists.
/// `raw_prompt` is continued as it is, apart from the conversation. Sampling is greedy unless the
/// request has settings for it, or `"model_sampling": true`.
///
/// `on_text` gets each token, and `on_reasoning` those that add to the reasoning. `*answer` becomes
/// a JSON object with `text`, `reasoning`, `tool_calls`, `logprobs`, `stop` and the counts, for
/// `ptero_free_json`; or null on failure.
///
/// # Safety
///
/// `model` is from `ptero_load`, and `request` is a C string. The other pointers are null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_reply(
    model: *mut PteroModel,
    request: *const c_char,
    on_text: PteroTokenCallback,
    on_reasoning: PteroTokenCallback,
    user_data: *mut c_void,
    answer: *mut *mut c_char,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, mut answer) = unsafe { (model.as_ref(), answer.as_mut()) };
        if let Some(answer) = &mut answer {
            **answer = std::ptr::null_mut();
        }
        let handle = required(handle, "model")?;
        let Session { model, chat } = &mut *handle.lock()?;
        required(NonNull::new(request.cast_mut()), "request")?;
        // SAFETY: the caller's promise.
        let mut request = unsafe { Request::read(request, model) }?;
        request.generation.cancel = handle.cancel.clone();
        request.generation.cancel.clear();

        let mut buffer = Vec::with_capacity(256);
        // SAFETY: the caller's promise.
        let on_token = |token: Token<'_>| unsafe {
            let on_reasoning = on_reasoning.filter(|_| !token.reasoning.is_empty());
            deliver(
                on_reasoning,
                (token.reasoning, token.id),
                &mut buffer,
                user_data,
            )?;
            deliver(on_text, (token.text, token.id), &mut buffer, user_data)
        };
        let finished = if let Some(text) = &request.raw_prompt {
            model.generate(Prompt::Raw(text), &request.generation, on_token)?
        } else {
            let mut longer = request.added_to(chat);
            let finished = longer.reply(model, &request.generation, on_token)?;
            *chat = longer;
            finished
        };
        if let Some(answer) = answer {
            *answer = to_c(&finished.to_json());
        }
        Ok(())
    })
}

/// Releases JSON that this library returned.
///
/// # Safety
///
/// `json` is null, or from `ptero_reply` or `ptero_get_messages` and not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_free_json(json: *mut c_char) {
    if !json.is_null() {
        // SAFETY: `to_c` made it, and the caller gives it up.
        drop(unsafe { CString::from_raw(json) });
    }
}

/// Gives the conversation as a JSON list of messages, for `ptero_free_json`.
///
/// # Safety
///
/// `model` is from `ptero_load`, and `messages` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_get_messages(
    model: *mut PteroModel,
    messages: *mut *mut c_char,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, messages) = unsafe { (model.as_ref(), messages.as_mut()) };
        let messages = required(messages, "messages")?;
        *messages = std::ptr::null_mut();
        let session = required(handle, "model")?.lock()?;
        *messages = to_c(&serde_json::json!(session.chat.messages()));
        Ok(())
    })
}

/// Replaces the conversation, system prompt included, with a JSON list of messages. With
/// `ptero_get_messages`, one model can hold several conversations in turn.
///
/// # Safety
///
/// `model` is from `ptero_load`, and `messages` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_set_messages(
    model: *mut PteroModel,
    messages: *const c_char,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, messages) = unsafe { (model.as_ref(), options::text(messages, "messages")?) };
        let messages = serde_json::from_str(required(messages, "messages")?)
            .map_err(|error| Failure::invalid(format!("messages is not JSON: {error}")))?;
        let chat = Chat::from_messages(messages_from_json(&messages)?);
        required(handle, "model")?.lock()?.chat = chat;
        Ok(())
    })
}

/// The most tokens that a prompt and its answer can have together.
///
/// # Safety
///
/// `model` is from `ptero_load`, or null, which gives 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_context_length(model: *const PteroModel) -> usize {
    // SAFETY: the caller's promise.
    unsafe { model.as_ref() }.map_or(0, |handle| handle.context_len)
}

/// Counts the tokens of the prompt that `ptero_reply` would have for `request`, before any turn is
/// dropped. A null request counts the conversation so far.
///
/// # Safety
///
/// `model` is from `ptero_load`, `request` is null or a C string, and `count` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_count_tokens(
    model: *mut PteroModel,
    request: *const c_char,
    count: *mut usize,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, count) = unsafe { (model.as_ref(), count.as_mut()) };
        let Session { model, chat } = &*required(handle, "model")?.lock()?;
        // SAFETY: the caller's promise.
        let request = unsafe { Request::read(request, model) }?;
        *required(count, "count")? = match &request.raw_prompt {
            Some(text) => model.count_tokens(Prompt::Raw(text), &request.generation)?,
            None => request
                .added_to(chat)
                .count_tokens(model, &request.generation)?,
        };
        Ok(())
    })
}

/// Writes the conversation and its cache to a file, whole or not at all. What the cache lacks is
/// computed first, so a conversation that has only a system prompt is worth saving.
///
/// `settings` is null, or a JSON object with the `tools` that later requests will have.
///
/// # Safety
///
/// `model` is from `ptero_load`, `path` is a C string, and `settings` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_save_state(
    model: *mut PteroModel,
    path: *const c_char,
    settings: *const c_char,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, path) = unsafe { (model.as_ref(), options::path(path)) };
        let Session { model, chat } = &mut *required(handle, "model")?.lock()?;
        // SAFETY: the caller's promise.
        let request = unsafe { Request::read(settings, model) }?;
        if request.raw_prompt.is_some() || !request.messages.is_empty() {
            return Err(Failure::invalid(
                "settings must hold no prompt and no messages",
            ));
        }
        Ok(chat.save(model, &request.generation, required(path, "path")?)?)
    })
}

/// Replaces the conversation and the cache with those that `ptero_save_state` wrote for the same
/// model file. After a failure the conversation is as it was.
///
/// # Safety
///
/// `model` is from `ptero_load`, and `path` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_restore_state(
    model: *mut PteroModel,
    path: *const c_char,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (handle, path) = unsafe { (model.as_ref(), options::path(path)) };
        let Session { model, chat } = &mut *required(handle, "model")?.lock()?;
        *chat = Chat::restore(model, required(path, "path")?)?;
        Ok(())
    })
}
