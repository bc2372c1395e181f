//! Answers and errors in OpenAI's shapes.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::protocol::{Ending, Piece, Progress};
use super::request::{Endpoint, Request};
use crate::Error;

const END_OF_STREAM: &str = "[DONE]";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ApiError {
    status: u16,
    message: String,
    param: Option<String>,
    code: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status: status.as_u16(),
            message: message.to_string(),
            param: None,
            code: None,
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn field(name: &str, problem: &str) -> Self {
        let (name, problem) = (name.into(), problem.into());
        Error::Field { name, problem }.into()
    }

    pub fn code(mut self, code: &str) -> Self {
        self.code = Some(code.into());
        self
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match &error {
            Error::Field { name, .. } => Self {
                param: Some(name.clone()),
                ..Self::invalid(&error)
            },
            Error::ContextExceeded { .. } => Self::invalid(error).code("context_length_exceeded"),
            Error::Runtime(_) | Error::Allocation { .. } => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
            _ => Self::invalid(error),
        }
    }
}

/// Lays out one answer, whole or as a stream of chunks.
pub(super) struct Completion {
    endpoint: Endpoint,
    streams_usage: bool,
    has_logprobs: bool,
    /// The fields that every chunk repeats.
    head: Value,
    has_started: bool,
    /// The characters of the tokens so far, for `text_offset`.
    offset: usize,
}

impl Completion {
    pub fn new(request: &Request, model: &str) -> Self {
        let (prefix, object) = match request.endpoint {
            Endpoint::Chat if request.is_streamed => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(0));
        let created = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        Self {
            endpoint: request.endpoint,
            streams_usage: request.streams_usage,
            has_logprobs: request.has_logprobs,
            head: json!({"id": id, "object": object, "created": created, "model": model}),
            has_started: false,
            offset: 0,
        }
    }

    pub fn whole(&mut self, piece: Piece, ending: Ending) -> Value {
        let mut message = json!({"role": "assistant", "content": piece.text});
        if !piece.reasoning.is_empty() {
            message["reasoning_content"] = piece.reasoning.as_str().into();
        }
        if !ending.tool_calls.is_empty() {
            message["content"] = Some(&*piece.text).filter(|text| !text.is_empty()).into();
            message["tool_calls"] = ending.tool_calls.into();
        }
        let mut whole = self.choice("message", message, piece, Some(&ending.finish_reason));
        whole["usage"] = ending.usage;
        whole
    }

    /// The server-sent events that tell of `progress`.
    pub fn events(&mut self, progress: Progress) -> String {
        let event = |data: &dyn Display| format!("data: {data}\n\n");
        let ending = match progress {
            Progress::Failed(error) => return event(&error.to_json()),
            Progress::Piece(piece) => {
                let mut delta = json!({"content": piece.text});
                if !piece.reasoning.is_empty() {
                    delta["reasoning_content"] = piece.reasoning.as_str().into();
                }
                return event(&self.chunk(delta, piece, None));
            }
            Progress::Done(ending) => ending,
        };
        let mut events = String::new();
        for (index, mut call) in ending.tool_calls.into_iter().enumerate() {
            call["index"] = index.into();
            events += &event(&self.chunk(json!({"tool_calls": [call]}), Piece::default(), None));
        }
        events += &event(&self.chunk(json!({}), Piece::default(), Some(&ending.finish_reason)));
        if self.streams_usage {
            let mut last = self.head.clone();
            (last["choices"], last["usage"]) = (json!([]), ending.usage);
            events += &event(&last);
        }
        events + &event(&END_OF_STREAM)
    }

    fn chunk(&mut self, mut delta: Value, piece: Piece, finish_reason: Option<&str>) -> Value {
        if !std::mem::replace(&mut self.has_started, true) {
            delta["role"] = "assistant".into();
        }
        self.choice("delta", delta, piece, finish_reason)
    }

    /// A chat's choice has `message` under `key`, and a text completion's has only the text.
    fn choice(
        &mut self,
        key: &str,
        message: Value,
        piece: Piece,
        finish_reason: Option<&str>,
    ) -> Value {
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": finish_reason});
        let logprobs = match self.endpoint {
            Endpoint::Chat => {
                choice[key] = message;
                json!({"content": piece.logprobs})
            }
            Endpoint::Text => {
                choice["text"] = piece.text.into();
                self.text_logprobs(&piece.logprobs)
            }
        };
        if self.has_logprobs {
            choice["logprobs"] = logprobs;
        }
        let mut object = self.head.clone();
        object["choices"] = json!([choice]);
        object
    }

    /// The older form, with one list for each field.
    fn text_logprobs(&mut self, entries: &[Value]) -> Value {
        let token = |entry: &Value| entry["token"].as_str().unwrap_or_default().to_owned();
        let top = |entry: &Value| -> Map<_, _> {
            let top = entry["top_logprobs"].as_array().into_iter().flatten();
            top.map(|it| (token(it), it["logprob"].clone())).collect()
        };
        let offsets = entries.iter().map(|entry| {
            let start = self.offset;
            self.offset += token(entry).chars().count();
            start
        });
        json!({
            "text_offset": offsets.collect::<Value>(),
            "tokens": entries.iter().map(token).collect::<Value>(),
            "token_logprobs": entries.iter().map(|it| it["logprob"].clone()).collect::<Value>(),
            "top_logprobs": entries.iter().map(top).collect::<Value>(),
        })
    }
}
