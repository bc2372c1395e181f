//! What a data set holds.

use ptero_tokenizer::Message;
use serde_json::{Map, Value};

use crate::shapes::REASONING;

/// One piece of text to calibrate or to evaluate a model on.
#[derive(Clone, Debug, PartialEq)]
pub enum Sample {
    /// Text to be used as it is.
    Text(String),
    /// A conversation, for the model's chat template.
    Chat(Chat),
}

/// The arguments of `apply_chat_template`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns. A role is `system`, `user`, `assistant` or `tool`.
    pub messages: Vec<Message>,
    /// The tools that the model may call.
    pub tools: Vec<Value>,
    /// The documents that the model may cite.
    pub documents: Vec<Value>,
    /// The template's other variables.
    pub variables: Map<String, Value>,
}

impl Sample {
    /// A conversation of these messages and nothing else.
    pub fn chat(messages: Vec<Message>) -> Self {
        Self::Chat(Chat {
            messages,
            ..Chat::default()
        })
    }

    /// All its words, for where there is no chat template.
    pub fn plain_text(&self) -> String {
        let chat = match self {
            Self::Text(text) => return text.clone(),
            Self::Chat(chat) => chat,
        };
        let show = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), String::from)
        };
        let mut parts: Vec<_> = chat.tools.iter().chain(&chat.documents).map(show).collect();
        for message in &chat.messages {
            let reasoning = REASONING.iter().find_map(|&it| message.extra.get(it));
            parts.extend(reasoning.map(show));
            parts.push(message.content.clone());
            parts.extend(message.extra.get("tool_calls").map(show));
        }
        parts.join("\n\n")
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.plain_text().trim().is_empty()
    }
}
