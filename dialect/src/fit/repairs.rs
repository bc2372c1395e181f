//! The ways in which a conversation can be reshaped.

use std::mem::take;

use ptero_tokenizer::Message;
use serde_json::{Value, json};

use super::{Conversation, append, calls, is_system};
use crate::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repair {
    /// Ids become nine letters and digits.
    ShortIds,
    /// Tools get the fields that OpenAI's interface lets them leave out, and no tools are an empty list.
    CompleteTools,
    /// Every answer has reasoning, be it empty.
    EmptyReasoning,
    /// The system messages at the start become one, and later ones become the user's.
    OneSystemPrompt,
    OneCallPerTurn,
    /// Messages of one role in a row become one, and the user speaks first.
    Alternate,
    /// The system message lists the tools in a field, as Phi-4's template expects.
    ToolsInSystemField,
    /// Calls that come with text are written into it.
    InlineCallsWithText,
    /// The system prompt describes the tools.
    DescribeTools,
    /// The system prompt becomes the start of the user's first message.
    SystemPromptAsUser,
    ResultsAsUser,
    InlineCalls,
    /// The whole conversation becomes one message of the user's.
    Flatten,
}

/// From the mildest to the one that departs most from what the model was trained on.
pub(super) const REPAIRS: [Repair; 13] = [
    Repair::ShortIds,
    Repair::CompleteTools,
    Repair::EmptyReasoning,
    Repair::OneSystemPrompt,
    Repair::OneCallPerTurn,
    Repair::Alternate,
    Repair::ToolsInSystemField,
    Repair::InlineCallsWithText,
    Repair::DescribeTools,
    Repair::SystemPromptAsUser,
    Repair::ResultsAsUser,
    Repair::InlineCalls,
    Repair::Flatten,
];

impl Dialect {
    pub(super) fn repaired(&self, mut it: Conversation, repairs: &[Repair]) -> Conversation {
        let has = |repair| repairs.contains(&repair);
        if has(Repair::ShortIds) {
            calls::rename(&mut it.messages, |_, number| format!("c{number:08}"));
        }
        if has(Repair::CompleteTools) {
            it.options.tools.iter_mut().for_each(complete_tool);
            it.options.variables.entry("tools").or_insert(json!([]));
        }
        if has(Repair::OneCallPerTurn) {
            it.messages = calls::split(it.messages);
        }
        for message in &mut it.messages {
            if has(Repair::InlineCalls)
                || has(Repair::InlineCallsWithText) && !message.content.is_empty()
            {
                calls::inline(message, &self.layout);
            }
            if has(Repair::EmptyReasoning) && message.role == "assistant" {
                let fields = ["reasoning_content", "thinking", "reasoning"];
                if !fields.iter().any(|name| message.extra.contains_key(*name)) {
                    message.extra.insert(fields[0].into(), "".into());
                }
            }
        }
        if has(Repair::ResultsAsUser) || !self.knows_results {
            it.messages = calls::results_as_user_turns(&it.messages);
        }
        if has(Repair::OneSystemPrompt) {
            it.messages = with_one_system_prompt(it.messages);
        }
        if has(Repair::DescribeTools) && !it.options.tools.is_empty() {
            let description = self.describe(&take(&mut it.options.tools));
            it.add_to_system_prompt(&description);
        }
        if has(Repair::ToolsInSystemField) && !it.options.tools.is_empty() {
            it.add_to_system_prompt(&Message::system(""));
            let functions = it
                .options
                .tools
                .iter()
                .map(|it| it.get("function").unwrap_or(it));
            let list = Value::from_iter(functions.cloned()).to_string();
            it.messages[0].extra.insert("tools".into(), list.into());
        }
        if has(Repair::SystemPromptAsUser) && it.messages.first().is_some_and(is_system) {
            it.messages[0].role = "user".into();
            if it.messages.get(1).is_some_and(|next| next.role == "user") {
                let question = it.messages.remove(1);
                append(&mut it.messages[0], "\n\n", &question);
            }
        }
        if has(Repair::Alternate) {
            it.messages = alternating(it.messages);
        }
        if has(Repair::Flatten) && !it.options.continue_final_message {
            it.messages = vec![transcript(&it.messages)];
        }
        it
    }

    fn describe(&self, tools: &[Value]) -> Message {
        let lines: Vec<_> = tools.iter().map(Value::to_string).collect();
        let mut description = Message::system(format!(
            "You can call these tools:\n{}\n\nTo call one, answer in this form:\n",
            lines.join("\n"),
        ));
        (self.layout).write_example("TOOL_NAME", &mut calls::writer(&mut description));
        description
    }
}

fn complete_tool(tool: &mut Value) {
    if tool.get("function").is_none() {
        *tool = json!({"type": "function", "function": take(tool)});
    }
    let default = |owner: &mut Value, key: &str, value: Value| {
        if owner.is_object() && owner[key].is_null() {
            owner[key] = value;
        }
    };
    let function = &mut tool["function"];
    default(function, "description", "".into());
    default(function, "parameters", json!({"type": "object"}));
    let Some(parameters) = function.get_mut("parameters") else {
        return;
    };
    default(parameters, "properties", json!({}));
    default(parameters, "required", json!([]));
    let properties = parameters
        .get_mut("properties")
        .and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|it| it.values_mut()) {
        default(property, "description", "".into());
    }
}

fn with_one_system_prompt(messages: Vec<Message>) -> Vec<Message> {
    let mut merged: Vec<Message> = Vec::new();
    for mut message in messages {
        if is_system(&message) {
            match &mut merged[..] {
                [] => message.role = "system".into(),
                [only] if only.role == "system" => {
                    append(only, "\n\n", &message);
                    continue;
                }
                _ => message.role = "user".into(),
            }
        }
        merged.push(message);
    }
    merged
}

fn alternating(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    let mut has_user = false;
    for mut message in messages {
        let last = turns.last_mut();
        let joins = |last: &&mut Message| {
            let speaks = matches!(&*last.role, "user" | "assistant");
            speaks && last.role == message.role && calls::calls(last).is_empty()
        };
        if let Some(last) = last.filter(joins) {
            append(last, "\n\n", &message);
            last.extra.append(&mut message.extra);
            continue;
        }
        if !has_user && !is_system(&message) && message.role != "user" {
            turns.push(Message::user(""));
        }
        // Templates that count turns take a call and its result for part of an answer to come.
        if message.role == "user" && turns.last().is_some_and(|last| last.role == "tool") {
            turns.push(Message::assistant(""));
        }
        has_user |= !is_system(&message);
        turns.push(message);
    }
    if !has_user {
        turns.push(Message::user(""));
    }
    turns
}

fn transcript(messages: &[Message]) -> Message {
    let mut transcript = Message::user("");
    for message in messages {
        append(
            &mut transcript,
            "\n\n",
            &Message::user(format!("{}: ", message.role)),
        );
        transcript.push_content(message);
    }
    transcript
}
