//! Writes into the messages what a chat template would drop: tools, their calls and their results.

use std::borrow::Cow;

use ptero_tokenizer::{ChatOptions, ChatTemplate, Message};
use serde_json::Value;

use super::CallFormat;

/// The messages to give `template` so that the model sees all that concerns tools.
pub(in crate::model) fn spell_out<'m>(
    template: &ChatTemplate,
    messages: &'m [Message],
    options: &ChatOptions,
) -> Cow<'m, [Message]> {
    let has_calls = messages
        .iter()
        .any(|it| it.extra.contains_key("tool_calls"));
    if options.tools.is_empty() && !has_calls {
        return messages.into();
    }
    // A template that knows no tools may refuse their role. Any other failure shows in encoding.
    let as_user_turns = results_as_user_turns(messages);
    let ignored = template
        .ignored(&as_user_turns, options)
        .unwrap_or_default();
    let ignores = |name: &str| ignored.iter().any(|it| it == name);
    let format = CallFormat::of(template);
    let mut messages = messages.to_vec();
    if ignores("tools") || ignores("tool_calls") && options.tools.is_empty() {
        messages = as_user_turns;
    }
    if ignores("tool_calls") {
        messages
            .iter_mut()
            .for_each(|message| write_calls(message, format));
    }
    if ignores("tools") {
        if messages.first().is_none_or(|first| first.role != "system") {
            messages.insert(0, Message::system(""));
        }
        append(
            &mut messages[0].content,
            "\n\n",
            &describe(&options.tools, format),
        );
    }
    messages.into()
}

fn describe(tools: &[Value], format: CallFormat) -> String {
    let lines: Vec<_> = tools.iter().map(Value::to_string).collect();
    format!(
        "You can call these tools:\n{}\n\nTo call one, answer in this form:\n{}",
        lines.join("\n"),
        call_text(format, "TOOL_NAME", "ARGUMENTS_AS_JSON"),
    )
}

fn write_calls(message: &mut Message, format: CallFormat) {
    let calls = message.extra.shift_remove("tool_calls").unwrap_or_default();
    for call in calls.as_array().into_iter().flatten() {
        let function = call.get("function").unwrap_or(call);
        let text = call_text(format, &function["name"], &function["arguments"]);
        append(&mut message.content, "\n", &text);
    }
}

fn call_text(
    format: CallFormat,
    name: impl std::fmt::Display,
    arguments: impl std::fmt::Display,
) -> String {
    let (marker, key) = (format.marker(), format.arguments_key());
    let call = format!(r#"{{"name": {name}, "{key}": {arguments}}}"#);
    match format {
        CallFormat::Hermes => format!("{marker}\n{call}\n{}", CallFormat::HERMES_END),
        CallFormat::Granite3 => format!("{marker}[{call}]"),
        CallFormat::Llama3 => call,
    }
}

/// Results in a row share a turn, as some templates insist that the roles alternate.
fn results_as_user_turns(messages: &[Message]) -> Vec<Message> {
    let runs = messages.chunk_by(|a, b| a.role == "tool" && b.role == "tool");
    let turn = |run: &[Message]| {
        if run[0].role != "tool" {
            return run[0].clone();
        }
        let result = |it: &Message| format!("<tool_response>\n{}\n</tool_response>", it.content);
        Message::user(run.iter().map(result).collect::<Vec<_>>().join("\n"))
    };
    runs.map(turn).collect()
}

fn append(content: &mut String, separator: &str, text: &str) {
    if !content.is_empty() {
        content.push_str(separator);
    }
    content.push_str(text);
}
