//! The conversation through JSON: every setting, tools, token counts and saved states.

use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;

use ptero_runner_llama::{Chat, Model, Request, Token, messages_from_json};

use crate::model::{PteroModel, PteroTokenCallback, Session, deliver, required};
use crate::options;
use crate::picture::PteroPicture;
use crate::status::{Failure, PteroStatus, guard};

/// # Safety
///
/// `json` is null or a C string.
unsafe fn read_request(json: *const c_char, model: &Model) -> Result<Request, Failure> {
    // SAFETY: the caller's promise.
    let mut fields = unsafe { options::object(json, "request") }?;
    fields.entry("model_sampling").or_insert(false.into());
    Ok(Request::from_json(model, fields)?)
}

/// JSON spells a zero byte as an escape, so it is always a C string.
fn to_c(json: serde_json::Result<String>) -> *mut c_char {
    CString::new(json.unwrap_or_default())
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
/// a JSON object with `text`, `reasoning`, `tool_calls`, `logprobs`, `stop`, `notes` and the
/// counts, for `ptero_free_json`; or null on failure.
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
    let none = std::ptr::null();
    // SAFETY: the caller's promises.
    unsafe {
        ptero_reply_with_pictures(
            model,
            request,
            none,
            0,
            on_text,
            on_reasoning,
            user_data,
            answer,
        )
    }
}

/// `ptero_reply` with pictures, which are copied. Each takes the next part `{"type": "image"}` of the
/// request's messages. Without such parts, they go before the text of its last message.
///
/// # Safety
///
/// As for `ptero_reply`, and `pictures` points to `picture_count` valid pictures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_reply_with_pictures(
    model: *mut PteroModel,
    request: *const c_char,
    pictures: *const PteroPicture,
    picture_count: usize,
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
        let mut request = unsafe { read_request(request, model) }?;
        // SAFETY: the caller's promise.
        let pictures: Result<_, _> = unsafe {
            let given = options::list(pictures, picture_count, "pictures")?;
            given.iter().map(|picture| picture.copy()).collect()
        };
        request.add_pictures(pictures?)?;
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
        let finished = request.reply(model, chat, on_token)?;
        if let Some(answer) = answer {
            *answer = to_c(serde_json::to_string(&finished));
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
        *messages = to_c(serde_json::to_string(session.chat.messages()));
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
        let request = unsafe { read_request(request, model) }?;
        *required(count, "count")? = request.count_tokens(model, Some(chat))?;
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
        let request = unsafe { read_request(settings, model) }?;
        if request.has_input() {
            return Err(Failure::invalid(
                "settings must hold no prompt and no messages",
            ));
        }
        Ok(chat.save(model, &request.generation, required(path, "path")?)?)
    })
}

/// Replaces the conversation and the cache with those that `ptero_save_state` wrote.
/// After a failure the conversation is as it was.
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
