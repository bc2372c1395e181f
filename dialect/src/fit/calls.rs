//! Repairs of calls and their results.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use ptero_tokenizer::Message;
use serde_json::{Value, json};

use super::append;
use crate::Dialect;
use crate::layout::{Layout, PastCall};
use crate::literal::Literal;

const CALLS: &str = "tool_calls";
const RESULT_ID: &str = "tool_call_id";

/// The id that Kimi's models write, and whose templates show no other name of a call.
pub(crate) fn named_id(name: &str, index: usize) -> String {
    format!("functions.{name}:{index}")
}

pub(super) fn calls(message: &Message) -> &[Value] {
    let calls = message.extra.get(CALLS).and_then(Value::as_array);
    calls.map_or(&[], Vec::as_slice)
}

/// After [`normalize`], each is an object with an object in `function`.
pub(super) fn calls_mut(message: &mut Message) -> &mut [Value] {
    let calls = message.extra.get_mut(CALLS).and_then(Value::as_array_mut);
    calls.map_or(&mut [], Vec::as_mut_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Gives every call OpenAI's shape, and every result the name of its tool.
pub(super) fn normalize(messages: &mut [Message], dialect: &Dialect) {
    for message in messages.iter_mut() {
        if calls(message).is_empty() {
            message.extra.shift_remove(CALLS);
        }
        for call in calls_mut(message) {
            if !call["function"].is_object() {
                let function = json!({"name": call["name"], "arguments": call["arguments"]});
                *call = json!({"id": call["id"], "type": "function", "function": function});
            }
            let arguments = &mut call["function"]["arguments"];
            if arguments.is_null() || arguments.as_str().is_some_and(|it| it.trim().is_empty()) {
                *arguments = json!({});
            }
            if !dialect.style.parses_arguments && !arguments.is_string() {
                let mut spaced = String::new();
                let sink = &mut |text: &str, _| spaced.push_str(text);
                Literal::from(&*arguments).write(&Default::default(), sink);
                *arguments = spaced.into();
            }
        }
    }
    for (result, (message, call)) in pairs(messages) {
        let name = calls(&messages[message])[call]["function"]["name"].clone();
        messages[result].extra.entry("name").or_insert(name);
    }
    if dialect.names_in_ids {
        rename(messages, named_id);
    }
}

/// For each result, by its index, the message and the position of the call that it answers. A
/// result without a known id answers the oldest open call of the last turn that had any.
fn pairs(messages: &[Message]) -> HashMap<usize, (usize, usize)> {
    let mut pairs = HashMap::new();
    let mut by_id: HashMap<&str, VecDeque<(usize, usize)>> = HashMap::new();
    let mut open = VecDeque::new();
    for (index, message) in messages.iter().enumerate() {
        if !calls(message).is_empty() {
            open = (0..calls(message).len())
                .map(|call| (index, call))
                .collect();
        }
        for (position, call) in calls(message).iter().enumerate() {
            let same_id = by_id.entry(text(&call["id"])).or_default();
            if same_id.back().is_some_and(|&(message, _)| message != index) {
                same_id.clear();
            }
            same_id.push_back((index, position));
        }
        if message.role == "tool" {
            let id = message.extra.get(RESULT_ID).map_or("", text);
            let oldest = open.pop_front();
            let call = by_id.get_mut(id).and_then(VecDeque::pop_front).or(oldest);
            pairs.extend(call.map(|call| (index, call)));
        }
    }
    pairs
}

/// Gives each call, and its result, the id that `id_of` makes of its name and its number.
pub(super) fn rename(messages: &mut [Message], id_of: impl Fn(&str, usize) -> String) {
    let pairs = pairs(messages);
    let mut count = 0;
    for call in messages.iter_mut().flat_map(calls_mut) {
        call["id"] = id_of(text(&call["function"]["name"]), count).into();
        count += 1;
    }
    for index in 0..messages.len() {
        let id = match pairs.get(&index) {
            Some(&(message, call)) => calls(&messages[message])[call]["id"].clone(),
            None if messages[index].role == "tool" => id_of("", count + index).into(),
            None => continue,
        };
        messages[index].extra.insert(RESULT_ID.into(), id);
    }
}

/// Gives each call a turn of its own, followed by its result.
pub(super) fn split(messages: Vec<Message>) -> Vec<Message> {
    let results = pairs(&messages)
        .into_iter()
        .map(|(result, call)| (call, result));
    let results: HashMap<_, _> = results.collect();
    let mut waiting: Vec<_> = messages.into_iter().map(Some).collect();
    let mut split = Vec::new();
    for index in 0..waiting.len() {
        let Some(mut message) = waiting[index].take() else {
            continue;
        };
        if calls(&message).len() < 2 {
            split.push(message);
            continue;
        }
        let own: Vec<_> = calls_mut(&mut message).iter_mut().map(take).collect();
        let mut first = Some(message);
        for (position, call) in own.into_iter().enumerate() {
            let mut turn = first.take().unwrap_or_else(|| Message::assistant(""));
            turn.extra.insert(CALLS.into(), json!([call]));
            split.push(turn);
            let result = results.get(&(index, position));
            split.extend(result.and_then(|&result| waiting[result].take()));
        }
    }
    split
}

/// Moves a message's calls into its text, as the model would have written them.
pub(super) fn inline(message: &mut Message, layout: &Layout) {
    let past = calls(message).iter().map(|call| {
        let arguments = &call["function"]["arguments"];
        let parsed = arguments.as_str().and_then(Literal::parse);
        PastCall {
            id: text(&call["id"]),
            name: text(&call["function"]["name"]),
            arguments: parsed.unwrap_or_else(|| arguments.into()),
        }
    });
    let mut written = Message::assistant("");
    layout.write(&past.collect::<Vec<_>>(), &mut writer(&mut written));
    message.extra.shift_remove(CALLS);
    append(message, "\n", &written);
}

/// Appends to a message, in which only the form's own markers may become special tokens.
pub(super) fn writer(message: &mut Message) -> impl FnMut(&str, bool) {
    |text, is_markup| match is_markup {
        true => message.push_markup(text),
        false => message.content.push_str(text),
    }
}

/// Results in a row share a turn, as some templates insist that the roles alternate.
pub(super) fn results_as_user_turns(messages: &[Message]) -> Vec<Message> {
    let runs = messages.chunk_by(|a, b| a.role == "tool" && b.role == "tool");
    let turn = |run: &[Message]| {
        if run[0].role != "tool" {
            return run[0].clone();
        }
        let mut turn = Message::user("");
        for result in run {
            if !turn.content.is_empty() {
                turn.content.push('\n');
            }
            turn.content.push_str("<tool_response>\n");
            turn.push_content(result);
            turn.content.push_str("\n</tool_response>");
        }
        turn
    };
    runs.map(turn).collect()
}
