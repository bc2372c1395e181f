//! Calibration files: plain text, JSON and JSON Lines.

use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::encoding::line_at;
use super::{Error, read_text};

const FORMS: &str = r#"a sample is a string, a list of messages, or an object with "messages", "conversations", "text", "prompt" and "completion", or "instruction" and "output""#;

/// One piece of text to calibrate or to judge a model on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sample {
    /// Text to be used as it is.
    Text(String),
    /// Messages as `(role, content)`, for the model's chat template. A role is `system`, `user`,
    /// `assistant` or `tool`.
    Conversation(Vec<(String, String)>),
}

impl Sample {
    /// The text, or each message's content.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let (text, messages) = match self {
            Self::Text(text) => (Some(text), &[][..]),
            Self::Conversation(messages) => (None, messages.as_slice()),
        };
        text.into_iter()
            .chain(messages.iter().map(|(_, content)| content))
            .map(String::as_str)
    }
}

/// Reads a calibration file. Plain text is one sample, and a blank file gives none.
///
/// A file is JSON if its name ends in `.json`, `.jsonl` or `.ndjson`, or else if it begins with a
/// sample in JSON.
pub fn read_samples(path: &Path) -> Result<Vec<Sample>, Error> {
    let text = read_text(path)?;
    let is_named_json = path.extension().is_some_and(|extension| {
        ["json", "jsonl", "ndjson"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
    });
    let mut samples = if is_named_json || begins_with_sample(&text) {
        // Files that were joined keep their byte order marks.
        json_samples(&text.replace("\n\u{FEFF}", "\n")).map_err(|(line, reason)| {
            Error::BadSample {
                path: path.into(),
                line,
                reason,
            }
        })?
    } else {
        vec![Sample::Text(text)]
    };
    samples.retain(|sample| sample.texts().any(|text| !text.trim().is_empty()));
    Ok(samples)
}

/// Prose may begin with a quotation or a number, so only an object or a list of them counts.
fn begins_with_sample(text: &str) -> bool {
    let first = Deserializer::from_str(text).into_iter::<Value>().next();
    first
        .and_then(Result::ok)
        .is_some_and(|first| match &first {
            Value::Object(_) => sample(&first).is_ok(),
            Value::Array(items) => items.first().is_some_and(|item| {
                !item.is_string() && (is_message(item) || sample(item).is_ok())
            }),
            _ => false,
        })
}

/// The error is a line's number and what is wrong there.
fn json_samples(text: &str) -> Result<Vec<Sample>, (usize, String)> {
    let mut samples = Vec::new();
    let mut values = Deserializer::from_str(text).into_iter::<&RawValue>();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let raw = match values.next() {
            None => return Ok(samples),
            Some(Ok(raw)) => raw,
            Some(Err(error)) => return Err(syntax_error(text, rest, &error)),
        };
        let fail = |raw: &RawValue, reason: String| (line_of(text, raw.get()), reason);
        let parse = |raw: &RawValue| {
            serde_json::from_str::<Value>(raw.get())
                .map_err(|error| fail(raw, format!("not valid JSON: {error}")))
        };
        // A list is one conversation if it holds messages, and otherwise a list of samples.
        let items = match serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
            Ok(items) if items.is_empty() || !is_message(&parse(items[0])?) => items,
            _ => vec![raw],
        };
        for item in items {
            samples.push(sample(&parse(item)?).map_err(|reason| fail(item, reason))?);
        }
    }
}

/// `part` is a slice of `text`.
fn line_of(text: &str, part: &str) -> usize {
    line_at(text.as_bytes(), part.as_ptr().addr() - text.as_ptr().addr())
}

/// In JSON Lines, a line that is left open is noticed on a later one, which is not to blame.
fn syntax_error(text: &str, value: &str, error: &serde_json::Error) -> (usize, String) {
    let first_line = value.lines().next().unwrap_or_default();
    let is_one_line =
        first_line.trim_end().len() > 2 && !first_line.trim_end().ends_with(['{', '[', ',']);
    if is_one_line && error.line() > line_of(text, value) {
        return (
            line_of(text, value),
            "not valid JSON: the line ends before its value does".into(),
        );
    }
    let message = error.to_string();
    let (problem, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
    (
        error.line(),
        format!("not valid JSON: {problem} at column {}", error.column()),
    )
}

fn field<'a>(value: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter()
        .filter_map(|key| value.get(key))
        .find(|field| !field.is_null())
}

fn is_message(value: &Value) -> bool {
    field(value, &["role", "from"]).is_some()
}

fn sample(value: &Value) -> Result<Sample, String> {
    if let Some(text) = value.as_str() {
        return Ok(Sample::Text(text.into()));
    }
    let mut messages = Vec::new();
    let listed = field(value, &["messages", "conversations", "conversation"]);
    if value.is_array() || listed.is_some() {
        messages = conversation(listed.unwrap_or(value))?;
    } else if is_message(value) {
        messages.push(message(value)?);
    } else if let Some(text) = field(value, &["text"]) {
        return Ok(Sample::Text(
            text.as_str().ok_or(r#""text" is not a string"#)?.into(),
        ));
    } else {
        let prompt = field(value, &["prompt", "instruction"]).ok_or(FORMS)?;
        let answer = field(value, &["completion", "response", "output"]);
        for (role, part) in [("user", Some(prompt)), ("assistant", answer)] {
            match part {
                Some(Value::String(content)) => messages.push((role.into(), content.clone())),
                Some(list) => messages.extend(conversation(list)?),
                None => {}
            }
        }
        if let (Some(input), Some((_, prompt))) = (
            value["input"].as_str().filter(|input| !input.is_empty()),
            messages.first_mut(),
        ) {
            *prompt = format!("{prompt}\n\n{input}");
        }
    }
    if let Some(system) = value["system"].as_str().filter(|system| !system.is_empty()) {
        messages.insert(0, ("system".into(), system.into()));
    }
    Ok(Sample::Conversation(messages))
}

fn conversation(list: &Value) -> Result<Vec<(String, String)>, String> {
    let messages = list.as_array().ok_or("the messages are not a list")?;
    let numbered = messages.iter().zip(1..);
    numbered
        .map(|(item, number)| message(item).map_err(|reason| format!("message {number}: {reason}")))
        .collect()
}

fn message(value: &Value) -> Result<(String, String), String> {
    let role = field(value, &["role", "from"])
        .and_then(Value::as_str)
        .ok_or(r#""role" is missing"#)?;
    let role = match role.to_lowercase().as_str() {
        "system" | "developer" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "function_call" => "assistant",
        "tool" | "function" | "ipython" | "observation" => "tool",
        _ => {
            return Err(format!(
                "the role `{role:.40}` is none of system, user, assistant and tool"
            ));
        }
    };
    let content = match (
        field(value, &["content", "value"]),
        field(value, &["tool_calls"]),
    ) {
        (Some(Value::String(content)), _) => content.clone(),
        (Some(Value::Array(parts)), _) => {
            let texts = parts
                .iter()
                .map(|part| part.as_str().or(part["text"].as_str()));
            texts
                .collect::<Option<String>>()
                .ok_or(r#""content" has a part that is not text"#)?
        }
        (None, Some(calls)) => calls.to_string(),
        _ => return Err(r#""content" is missing, or is not text"#.into()),
    };
    Ok((role.into(), content))
}
