//! What a chat template is given.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    #[serde(default)]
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

    pub(super) fn to_json(&self) -> Value {
        let fields = [("role", &self.role), ("content", &self.content)];
        let fields = fields.map(|(name, text)| (name.to_owned(), Value::from(text.as_str())));
        fields.into_iter().chain(self.extra.clone()).collect()
    }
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

    /// Sets [`Self::now`].
    #[must_use]
    pub fn with_time(mut self, now: SystemTime) -> Self {
        self.now = Some(now);
        self
    }
}
