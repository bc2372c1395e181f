//! Turns a response's items into a chat's messages.

use ptero_tokenizer::Message;
use serde_json::{Value, json};

use crate::cli::serve::error::ApiError;
use crate::messages_from_json;

pub(super) fn to_messages(
    instructions: Option<&str>,
    items: &[Value],
) -> Result<Vec<Message>, ApiError> {
    let system = instructions.filter(|text| !text.is_empty());
    let mut messages =
        Vec::from_iter(system.map(|text| json!({"role": "system", "content": text})));
    for item in items {
        add(&mut messages, item).map_err(|problem| ApiError::field("input", problem))?;
    }
    if messages.is_empty() {
        return Err(ApiError::field("input", "it is empty"));
    }
    messages_from_json(&messages.into()).map_err(|error| ApiError::from(error).renamed("input"))
}

/// An assistant's reasoning, text and calls are separate items, and become one message.
fn add(messages: &mut Vec<Value>, item: &Value) -> Result<(), String> {
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            let turn = assistant_turn(messages, |turn| turn["content"].is_null());
            turn["content"] = content_parts(&item["content"])?;
        }
        "message" => {
            messages
                .push(json!({"role": item["role"], "content": content_parts(&item["content"])?}));
        }
        "reasoning" => {
            let has_content = item["content"].as_array().is_some_and(|it| !it.is_empty());
            let parts = content_parts(&item[if has_content { "content" } else { "summary" }])?;
            let parts = parts.as_array().into_iter().flatten();
            let text: String = parts.filter_map(|part| part["text"].as_str()).collect();
            if !text.is_empty() {
                messages.push(json!({"role": "assistant", "reasoning_content": text}));
            }
        }
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            match &mut assistant_turn(messages, |_| true)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" => {
            let content = content_parts(&item["output"])?;
            messages
                .push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content}));
        }
        other => return Err(format!("items of the type `{other}` are not supported")),
    }
    Ok(())
}

/// The last message if it is the assistant's and `has_room`, or else a new one.
fn assistant_turn(messages: &mut Vec<Value>, has_room: impl Fn(&Value) -> bool) -> &mut Value {
    if !messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" && has_room(last))
    {
        messages.push(json!({"role": "assistant"}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn content_parts(content: &Value) -> Result<Value, String> {
    let Value::Array(parts) = content else {
        return Ok(content.clone());
    };
    let read = |part: &Value| {
        let text = match part["type"].as_str() {
            Some("input_text" | "output_text" | "text" | "reasoning_text" | "summary_text") => {
                &part["text"]
            }
            Some("refusal") => &part["refusal"],
            Some("input_image") if part["file_id"].is_null() => return Ok(part.clone()),
            Some("input_image") => {
                return Err("the server keeps no files; send the picture as a `data:` URL".into());
            }
            _ => {
                return Err(format!(
                    "a part has the type {}, and only text and `input_image` are supported",
                    part["type"]
                ));
            }
        };
        let text = text.as_str().ok_or("a text part lacks its text")?;
        Ok(json!({"type": "text", "text": text}))
    };
    parts.iter().map(read).collect()
}
