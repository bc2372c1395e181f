//! What a chat template is given.

use std::time::SystemTime;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

/// The names that reasoning goes by, the standard one first.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation.
///
/// It deserializes from a message of `transformers` or of OpenAI's interface, where `content` may
/// be null or a list of text parts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    #[serde(default, deserialize_with = "text_content")]
    pub content: String,
    /// Further fields that a template may read, such as `tool_calls` or `reasoning_content`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message with any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            extra: Map::new(),
        }
    }

    /// A system prompt.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// The model's turn.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of the tool call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        let mut message = Self::new("tool", content);
        let id = Value::String(call_id.into());
        message.extra.insert("tool_call_id".into(), id);
        message
    }

    /// Adds what the model thought before it answered, as `reasoning_content`.
    #[must_use]
    pub fn with_reasoning(mut self, reasoning: impl Into<String>) -> Self {
        let reasoning = Value::String(reasoning.into());
        self.extra.insert(REASONING_FIELDS[0].into(), reasoning);
        self
    }

    /// Appends a call to `tool_calls`. Templates expect an object as `arguments`.
    #[must_use]
    pub fn with_tool_call(mut self, id: &str, name: &str, arguments: Value) -> Self {
        let function = json!({"name": name, "arguments": arguments});
        let call = json!({"id": id, "type": "function", "function": function});
        match self.extra.entry("tool_calls").or_insert(Value::Null) {
            Value::Array(calls) => calls.push(call),
            other => *other = json!([call]),
        }
        self
    }

    /// Turns the `arguments` of each tool call from JSON text, as OpenAI's interface has them,
    /// into the object that templates expect. Text that is no JSON object stays as it is.
    #[must_use]
    pub fn with_parsed_arguments(mut self) -> Self {
        let calls = self.extra.get_mut("tool_calls");
        for call in calls.and_then(Value::as_array_mut).into_iter().flatten() {
            for pointer in ["/function/arguments", "/arguments"] {
                if let Some(arguments) = call.pointer_mut(pointer)
                    && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str)
                {
                    *arguments = Value::Object(object);
                }
            }
        }
        self
    }

    /// The message as `transformers` hands it to a template: without its null fields, and with
    /// its reasoning under both of the names that templates read.
    pub(super) fn to_json(&self) -> Value {
        let mut fields = Map::new();
        let reasoning = REASONING_FIELDS
            .iter()
            .find_map(|&name| self.extra.get(name).filter(|value| !value.is_null()));
        fields.extend(reasoning.map(|text| ("thinking".into(), text.clone())));
        fields.insert("role".into(), self.role.clone().into());
        fields.insert("content".into(), self.content.clone().into());
        let extra = self.extra.clone().into_iter();
        fields.extend(extra.filter(|(_, value)| !value.is_null()));
        fields.extend(reasoning.map(|text| (REASONING_FIELDS[0].into(), text.clone())));
        fields.into()
    }
}

/// A string, null, or a list of text parts, which become lines.
fn text_content<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let parts = match Value::deserialize(deserializer)? {
        Value::Null => return Ok(String::new()),
        Value::String(text) => return Ok(text),
        Value::Array(parts) => parts,
        _ => return Err(D::Error::custom("`content` is neither text nor a list")),
    };
    let lines = parts.iter().map(|part| {
        let text = part.as_str().or_else(|| part["text"].as_str());
        text.ok_or_else(|| {
            let kind = part["type"].as_str().unwrap_or("unknown");
            D::Error::custom(format!(
                "a part of type `{kind}` in `content` has no `text`"
            ))
        })
    });
    Ok(lines.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// How a conversation is rendered. The default asks the model for its next turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Ends the prompt with the opening of the model's turn. On by default.
    pub add_generation_prompt: bool,
    /// Turns reasoning on or off, for models such as Qwen3. `None` leaves it to the template.
    pub enable_thinking: Option<bool>,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// The documents to answer from, as objects such as `{"title": .., "text": ..}`.
    pub documents: Vec<Value>,
    /// Further variables for the template, such as Llama 3's `date_string`.
    pub variables: Map<String, Value>,
    /// The time that `strftime_now` formats, in UTC. `None` reads the clock. Fix it to keep a
    /// prompt the same from one day to the next.
    pub now: Option<SystemTime>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self {
            add_generation_prompt: true,
            enable_thinking: None,
            tools: Vec::new(),
            documents: Vec::new(),
            variables: Map::new(),
            now: None,
        }
    }
}

impl ChatOptions {
    /// Sets [`Self::add_generation_prompt`].
    #[must_use]
    pub fn with_generation_prompt(mut self, add: bool) -> Self {
        self.add_generation_prompt = add;
        self
    }

    /// Sets [`Self::enable_thinking`].
    #[must_use]
    pub fn with_thinking(mut self, enable: bool) -> Self {
        self.enable_thinking = Some(enable);
        self
    }

    /// Sets [`Self::tools`].
    #[must_use]
    pub fn with_tools(mut self, tools: Vec<Value>) -> Self {
        self.tools = tools;
        self
    }

    /// Sets [`Self::now`].
    #[must_use]
    pub fn with_time(mut self, now: SystemTime) -> Self {
        self.now = Some(now);
        self
    }
}
