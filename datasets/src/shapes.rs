//! The shapes that a sample has in JSON, and in the columns of a table.

use ptero_problem::{Problem, problem};
use ptero_tokenizer::Message;
use serde_json::{Map, Value};

use crate::{Chat, Sample};

// In each list, the first name that a sample has counts.
const MESSAGES: &[&str] = &[
    "messages",
    "conversations",
    "conversation",
    "chat",
    "dialogue",
];
const TEXT: &[&str] = &["text"];
const PROMPT: &[&str] = &[
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "user",
    "human",
    "inputs",
    "input",
];
/// Each of these follows the prompt after a blank line.
const CONTEXT: &[&str] = &["input", "context", "passage"];
const ANSWER: &[&str] = &[
    "completion",
    "response",
    "output",
    "answer",
    "assistant",
    "solution",
    "chosen",
    "outputs",
    "target",
    "targets",
    "answers",
];
const OTHER_TEXT: &[&str] = &[
    "content", "page", "document", "article", "sentence", "body", "code",
];
const SYSTEM: &[&str] = &["system", "system_prompt", "system_message"];
pub(crate) const REASONING: &[&str] = &["reasoning_content", "reasoning", "thinking"];
const TOOLS: &[&str] = &["tools", "functions"];
const DOCUMENTS: &[&str] = &["documents"];
const VARIABLES: &[&str] = &["chat_template_kwargs"];
const ROLE: &[&str] = &["role", "from"];
const CONTENT: &[&str] = &["content", "value", "text"];

fn is_named(key: &str, name: &str) -> bool {
    key.trim().eq_ignore_ascii_case(name)
}

fn is_among(key: &str, lists: &[&[&str]]) -> bool {
    lists
        .iter()
        .copied()
        .flatten()
        .any(|name| is_named(key, name))
}

/// Whether a column of this name makes a sample.
pub(crate) fn is_main_column(key: &str) -> bool {
    is_among(key, &[MESSAGES, TEXT, PROMPT, OTHER_TEXT])
}

/// Whether a column of this name can be part of a sample.
pub(crate) fn is_known_column(key: &str) -> bool {
    let parts = [
        CONTEXT, ANSWER, SYSTEM, REASONING, TOOLS, DOCUMENTS, VARIABLES, ROLE,
    ];
    is_main_column(key) || is_among(key, &parts)
}

pub(crate) fn is_message(value: &Value) -> bool {
    let mut fields = value.as_object().into_iter().flatten();
    fields.any(|(key, value)| is_among(key, &[ROLE]) && !value.is_null())
}

/// Says that these keys or columns make no sample.
pub(crate) fn unknown_shape<'a>(what: &str, found: impl IntoIterator<Item = &'a str>) -> Problem {
    const SHOWN: usize = 12;
    let names = found
        .into_iter()
        .take(SHOWN)
        .map(|it| format!("\"{it:.40}\""));
    let names = names.collect::<Vec<_>>().join(", ");
    problem!(
        "the {what} are [{names}], and none of them holds a sample";
        r#"name one "text", "messages", or "prompt" with its "completion""#
    )
}

/// An object's fields that have not been used yet.
struct Fields(Map<String, Value>);

impl Fields {
    fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    fn take(&mut self, names: &[&str]) -> Option<(String, Value)> {
        let mut keys = names
            .iter()
            .filter_map(|name| self.0.keys().find(|it| is_named(it, name)));
        let key = keys.next()?.clone();
        self.0.shift_remove_entry(&key)
    }

    /// Empty text counts as none.
    fn take_text(&mut self, names: &[&str]) -> Result<Option<String>, Problem> {
        let text = self.take(names).map(|(key, value)| text_of(&key, value));
        Ok(text.transpose()?.filter(|text| !text.is_empty()))
    }

    /// A list or an object, which a table or a data set may hold as JSON text.
    fn take_structure<T>(&mut self, names: &[&str]) -> Result<T, Problem>
    where
        T: Default + serde::de::DeserializeOwned,
    {
        let parsed = match self.take(names) {
            Some((key, Value::String(json))) if !json.trim().is_empty() => {
                (key, serde_json::from_str(&json))
            }
            None | Some((_, Value::String(_))) => return Ok(T::default()),
            Some((key, value)) => (key, serde_json::from_value(value)),
        };
        (parsed.1).map_err(|error| problem!("\"", parsed.0, "\" is not valid: {error}"))
    }

    fn has(&self, names: &[&str]) -> bool {
        self.0.keys().any(|key| is_among(key, &[names]))
    }
}

/// The sample, and the keys of `value` that are no part of it.
pub(crate) fn sample(value: Value) -> Result<(Sample, Vec<String>), Problem> {
    let only = |messages| {
        let chat = Chat {
            messages,
            ..Chat::default()
        };
        Ok((Sample::Chat(chat), Vec::new()))
    };
    let object = match value {
        Value::String(text) => return Ok((Sample::Text(text), Vec::new())),
        Value::Array(list) => return only(conversation(list)?),
        Value::Object(object) => object,
        other => {
            return Err(problem!(
                "a sample is a string, a list or an object, not {other}"
            ));
        }
    };
    let keys: Vec<String> = object.keys().cloned().collect();
    let mut fields = Fields::new(object);
    let is_dialogue = fields.has(PROMPT) && !fields.has(TEXT);
    let sample = if fields.has(MESSAGES) {
        let messages = conversation(fields.take_structure(MESSAGES)?)?;
        chat(messages, &mut fields)?
    } else if fields.has(ROLE) && fields.has(&CONTENT[..2]) {
        return only(vec![message(fields.0.into())?]);
    } else if is_dialogue {
        chat(exchange(&mut fields)?, &mut fields)?
    } else if fields.has(TEXT) || fields.has(OTHER_TEXT) {
        Sample::Text(
            fields
                .take_text(&[TEXT, OTHER_TEXT].concat())?
                .unwrap_or_default(),
        )
    } else if keys.iter().any(|key| is_main_column(key)) {
        // The row of a table whose cell is empty.
        Sample::Text(String::new())
    } else {
        return Err(unknown_shape("keys", keys.iter().map(String::as_str)));
    };
    Ok((sample, fields.0.into_iter().map(|(key, _)| key).collect()))
}

fn chat(mut messages: Vec<Message>, fields: &mut Fields) -> Result<Sample, Problem> {
    messages.splice(..0, fields.take_text(SYSTEM)?.map(Message::system));
    if let Some(last) = messages.last_mut().filter(|it| it.role == "assistant")
        && !REASONING.iter().any(|&name| last.extra.contains_key(name))
        && fields
            .0
            .iter()
            .any(|(key, it)| is_among(key, &[REASONING]) && it.is_string())
        && let Some(reasoning) = fields.take_text(REASONING)?
    {
        *last = last.clone().with_reasoning(reasoning);
    }
    Ok(Sample::Chat(Chat {
        messages,
        tools: fields.take_structure(TOOLS)?,
        documents: fields.take_structure(DOCUMENTS)?,
        variables: fields.take_structure(VARIABLES)?,
    }))
}

/// A prompt with its context, and the answer. Either may be text, or a list of messages.
fn exchange(fields: &mut Fields) -> Result<Vec<Message>, Problem> {
    let turns = |role, field: Option<(String, Value)>| match field {
        None => Ok(Vec::new()),
        Some((_, Value::Array(list))) if list.iter().all(is_message) => conversation(list),
        Some((key, value)) => Ok(vec![Message::new(role, text_of(&key, value)?)]),
    };
    let mut messages: Vec<Message> = turns("user", fields.take(PROMPT))?;
    if let Some(prompt) = messages.iter_mut().find(|it| it.role == "user") {
        for name in CONTEXT {
            if let Some(context) = fields.take_text(&[name])? {
                prompt.content = format!("{}\n\n{context}", prompt.content);
            }
        }
    }
    let answer = turns("assistant", fields.take(ANSWER))?;
    // Preference data repeats the prompt in the chosen conversation.
    if answer.starts_with(&messages) {
        messages.clear();
    }
    messages.extend(answer);
    Ok(messages)
}

/// Text as it is, a number as it is written, and a list as its lines.
fn text_of(key: &str, value: Value) -> Result<String, Problem> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Array(items) => {
            let lines = items.into_iter().map(|item| text_of(key, item));
            Ok(lines.collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        Value::Object(mut object) if object.contains_key("text") => {
            text_of(key, object["text"].take())
        }
        Value::Object(_) | Value::Null => Err(problem!(r#""{key}" is not text"#)),
    }
}

fn conversation(list: Vec<Value>) -> Result<Vec<Message>, Problem> {
    let numbered = list.into_iter().zip(1..);
    numbered
        .map(|(item, number)| {
            message(item).map_err(|reason| reason.within(format_args!("message {number}")))
        })
        .collect()
}

fn message(value: Value) -> Result<Message, Problem> {
    let Value::Object(object) = value else {
        return Err(r#"it is no object with a "role" and a "content""#.into());
    };
    let keys = object.keys().map(|key| format!("\"{key:.40}\""));
    let keys = keys.collect::<Vec<_>>().join(", ");
    let mut fields = Fields::new(object);
    let role = fields.take_text(ROLE)?;
    let role = role.ok_or_else(|| problem!(r#""role" is missing among [{keys}]"#))?;
    let role = match role.trim().to_lowercase().as_str() {
        "system" | "developer" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "function_call" => "assistant",
        "tool" | "function" | "ipython" | "observation" => "tool",
        _ => {
            return Err(problem!(
                "the role `{role:.40}` is none of system, user, assistant and tool"
            ));
        }
    };
    let mut message = Message::new(role, "");
    let calls: Vec<Value> = fields.take_structure(&["tool_calls"])?;
    match fields.take(CONTENT) {
        Some((_, Value::Array(parts))) => {
            for part in parts {
                add_part(&mut message, part)?;
            }
        }
        // A tool's result is often an object.
        Some((_, result @ Value::Object(_))) if role == "tool" => {
            message.content = result.to_string();
        }
        Some((key, content)) => message.content = text_of(&key, content)?,
        None if !calls.is_empty() || fields.has(REASONING) || fields.has(&["function_call"]) => {}
        None => return Err(problem!(r#""content" is missing among [{keys}]"#)),
    }
    if !calls.is_empty() {
        message.extra.insert("tool_calls".into(), calls.into());
    }
    message.extra.extend(fields.0);
    Ok(message)
}

fn add_part(message: &mut Message, part: Value) -> Result<(), Problem> {
    let kind = part["type"].as_str().unwrap_or("text");
    let mut texts = CONTENT.iter().chain(REASONING).map(|&key| &part[key]);
    let text = part.as_str().or_else(|| texts.find_map(Value::as_str));
    match (kind, text) {
        ("thinking" | "reasoning", Some(text)) => {
            let earlier = message.extra.get(REASONING[0]).and_then(Value::as_str);
            let reasoning = format!("{}{text}", earlier.unwrap_or_default());
            message.extra.insert(REASONING[0].into(), reasoning.into());
        }
        ("text" | "input_text" | "output_text", Some(text)) => message.content += text,
        ("text", None) => return Err(r#"a part of "content" has no "text""#.into()),
        _ => {
            return Err(problem!(
                r#""content" has a part of type `{kind:.40}`, which is not text"#
            ));
        }
    }
    Ok(())
}
