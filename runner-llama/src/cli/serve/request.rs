//! Reads the body of a request for a completion.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::protocol::{Input, Job};
use super::response::ApiError;
use crate::{Generation, messages_from_json};

/// OpenAI's default for `/v1/completions`.
const DEFAULT_TEXT_TOKENS: usize = 16;
/// Well within the depth that `serde_json` reads, so that the worker can read the job around it.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Text,
}

#[derive(Debug)]
pub(super) struct Request {
    pub endpoint: Endpoint,
    pub job: Job,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
}

impl Request {
    pub fn parse(endpoint: Endpoint, body: &[u8]) -> Result<Self, ApiError> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|error| ApiError::invalid(format!("the body is no JSON object: {error}")))?;
        fields.retain(|_, value| !value.is_null());
        let mut take = |name| fields.shift_remove(name).unwrap_or_default();
        let input = match endpoint {
            Endpoint::Chat => take("messages"),
            Endpoint::Text => take("prompt"),
        };
        let is_streamed = flag("stream", &take("stream"))?;
        let streams_usage = flag("stream_options", &take("stream_options")["include_usage"])?;
        if depth(&input) > MAX_DEPTH || fields.values().any(|it| depth(it) > MAX_DEPTH) {
            return Err(ApiError::invalid(format!(
                "the body is nested over {MAX_DEPTH} deep"
            )));
        }

        let mut settings = Map::new();
        if endpoint == Endpoint::Text {
            settings.insert("max_tokens".into(), DEFAULT_TEXT_TOKENS.into());
        }
        for (name, value) in fields {
            let refuse = |problem: &str| Err(ApiError::field(&name, problem));
            match (name.as_str(), only_value(&name)) {
                // There is one model, and the others name the caller for OpenAI's own records.
                ("model" | "user" | "metadata" | "safety_identifier" | "prompt_cache_key", _) => {}
                (_, Some(only)) if value == only => {}
                (_, Some(only)) => return refuse(&format!("only {only} is supported")),
                ("reasoning_effort", _) if value == "none" => {
                    settings.insert("thinking".into(), false.into());
                }
                ("reasoning_effort", _) => return refuse("only \"none\" is supported"),
                ("tools" | "tool_choice" | "thinking" | "chat_template_kwargs", _)
                    if endpoint == Endpoint::Text =>
                {
                    return refuse("it needs a chat template, so use /v1/chat/completions");
                }
                _ => {
                    settings.insert(name, value);
                }
            }
        }
        let mut generation = Generation::default();
        generation.update(&settings)?;
        let input = match endpoint {
            Endpoint::Chat if input == json!([]) => {
                return Err(ApiError::field("messages", "it is empty"));
            }
            Endpoint::Chat => Input::Messages(messages_from_json(&input)?),
            Endpoint::Text => prompt(&input)?,
        };
        Ok(Self {
            endpoint,
            job: Job { input, settings },
            is_streamed,
            streams_usage,
            has_logprobs: generation.logprobs.is_some(),
        })
    }
}

/// For the fields that are honoured only where they ask for what happens anyway.
fn only_value(name: &str) -> Option<Value> {
    match name {
        "n" | "best_of" => Some(json!(1)),
        "echo" | "store" => Some(json!(false)),
        "suffix" => Some(json!("")),
        "modalities" => Some(json!(["text"])),
        "service_tier" => Some(json!("auto")),
        _ => None,
    }
}

fn flag(name: &str, value: &Value) -> Result<bool, ApiError> {
    let flag =
        Option::deserialize(value).map_err(|error| ApiError::field(name, &error.to_string()));
    flag.map(Option::unwrap_or_default)
}

fn prompt(value: &Value) -> Result<Input, ApiError> {
    let single = match value.as_array().map(Vec::as_slice) {
        Some([only]) if !only.is_number() => only,
        _ => value,
    };
    let text = single.as_str().map(|text| Input::Text(text.into()));
    text.or_else(|| Vec::deserialize(single).ok().map(Input::Ids))
        .ok_or_else(|| ApiError::field("prompt", "expected one text, or one list of token ids"))
}

fn depth(value: &Value) -> usize {
    let deepest = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(fields) => fields.values().map(depth).max(),
        _ => None,
    };
    deepest.map_or(0, |depth| depth + 1)
}
