//! `/v1/responses`: reads a request into the messages and settings of a chat completion.

mod history;
mod items;
mod output;

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use super::layout::{Work, new_id, unix_time};
use super::protocol::{Input, ModelInfo, Task};
pub(super) use history::History;
use history::Turn;
use output::Output;

/// Each field's name in this route, and the name of the setting that it becomes.
const RENAMED: [(&str, &str); 3] = [
    ("max_output_tokens", "max_tokens"),
    ("reasoning.effort", "reasoning_effort"),
    ("text.format", "response_format"),
];
const LOGPROBS: &str = "message.output_text.logprobs";

pub(super) fn read(
    mut fields: Fields,
    model: &ModelInfo,
    history: &Rc<RefCell<History>>,
) -> Result<Work, ApiError> {
    let head = head(&fields, model);
    let previous: Option<String> = fields.read("previous_response_id")?;
    let input = fields.take("input");
    let items = history
        .borrow()
        .resolve(&fields.owner, previous.as_deref(), input)?;
    let instructions: Option<String> = fields.read("instructions")?;
    let messages = items::to_messages(instructions.as_deref(), &items)?;

    let is_streamed = fields.streaming()?.is_on;
    let is_stored = fields.read("store")?.unwrap_or(true);
    read_settings(&mut fields)?;
    fields.check().map_err(explain)?;
    let turn = is_stored.then(|| Turn::new(history, &fields.owner, items));
    Ok(Work {
        jobs: vec![fields.job(Task::Answer(Input::Messages(messages)))],
        layout: Box::new(Output::new(head, fields.notes, turn)),
        is_streamed,
    })
}

/// The response before it has any output. It repeats the request's settings.
fn head(fields: &Fields, model: &ModelInfo) -> Value {
    let mut head = json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": unix_time(),
        "model": model.name,
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "previous_response_id": null,
        "reasoning": null,
        "store": true,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, value) in head.as_object_mut().into_iter().flatten() {
        if !fields.get(name).is_null() {
            value.clone_from(fields.get(name));
        }
    }
    head
}

fn read_settings(fields: &mut Fields) -> Result<(), ApiError> {
    // The response repeats it, which is all that it is for.
    fields.take("metadata");
    fields.allow_only("background", false)?;
    fields.refuse(
        "conversation",
        "the server keeps none; use `previous_response_id`",
    )?;
    fields.refuse("prompt", "the server keeps none; use `instructions`")?;
    fields.flatten("text")?;
    fields.flatten("reasoning")?;
    let whole = "reasoning comes whole, as `reasoning_text`";
    fields.has_no_effect("reasoning.summary", &[], whole);
    fields.has_no_effect("reasoning.generate_summary", &[], whole);
    fields.has_no_effect(
        "text.verbosity",
        &[json!("medium")],
        "the model has no such setting",
    );
    fields.has_no_effect("truncation", &[json!("disabled")], "a prompt is never cut");
    fields.has_no_effect("max_tool_calls", &[], "the server runs no tools itself");
    let include: Vec<String> = fields.read("include")?.unwrap_or_default();
    if include.iter().any(|it| it == LOGPROBS) {
        fields.set("logprobs", true);
    }
    if include.iter().any(|it| it != LOGPROBS) {
        fields
            .notes
            .push(format!("`include` has no effect, but for `{LOGPROBS}`"));
    }

    let tools: Vec<Value> = fields.read("tools")?.unwrap_or_default();
    let tools = tools.into_iter().map(|tool| nest_function("tools", tool));
    fields.set("tools", tools.collect::<Result<Value, _>>()?);
    let choice = tool_choice(fields.take("tool_choice"))?;
    fields.set("tool_choice", choice);
    let format = fields.take("text.format");
    fields.set("text.format", nest("json_schema", format));
    for (own, setting) in RENAMED {
        fields.rename(own, setting);
    }
    Ok(())
}

fn tool_choice(mut choice: Value) -> Result<Value, ApiError> {
    if !choice.is_object() {
        return Ok(choice);
    }
    if choice["type"] != "allowed_tools" {
        return nest_function("tool_choice", choice);
    }
    for tool in choice["tools"].as_array_mut().into_iter().flatten() {
        *tool = nest_function("tool_choice", tool.take())?;
    }
    Ok(nest("allowed_tools", choice))
}

fn nest_function(field: &str, tool: Value) -> Result<Value, ApiError> {
    if tool["type"] != "function" {
        let problem = format!(
            "a tool has the type {}, and only \"function\" is supported",
            tool["type"]
        );
        return Err(ApiError::field(field, problem));
    }
    Ok(nest("function", tool))
}

/// This route writes `{"type": kind, …}` where a chat completion has `{"type": kind, kind: {…}}`.
fn nest(kind: &str, value: Value) -> Value {
    match value {
        Value::Object(mut members)
            if members.get("type").is_some_and(|it| it == kind) && !members.contains_key(kind) =>
        {
            members.retain(|name, member| name != "type" && !member.is_null());
            json!({"type": kind, kind: members})
        }
        other => other,
    }
}

/// Names a refused setting as the client wrote it.
fn explain(error: ApiError) -> ApiError {
    let is_refused = |(_, setting): &&(&str, &str)| error.param.as_deref() == Some(setting);
    match RENAMED.iter().find(is_refused) {
        Some((own, _)) => error.renamed(own),
        None => error,
    }
}
