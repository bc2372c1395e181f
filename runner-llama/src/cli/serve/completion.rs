//! `/v1/chat/completions` and `/v1/completions`.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::ApiError;
use super::fields::{Fields, Streaming};
use super::layout::{Layout, Work, new_id, unix_time};
use super::protocol::{Call, Ending, Input, ModelInfo, Piece, Progress, Task, Usage};
use crate::messages_from_json;

/// OpenAI's default for `/v1/completions`.
const DEFAULT_TEXT_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 128;
const END_OF_STREAM: &str = "[DONE]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Chat,
    Text,
}

pub(super) fn chat(mut fields: Fields, model: &ModelInfo) -> Result<Work, ApiError> {
    let messages = messages(&mut fields)?;
    fields.allow_only("modalities", ["text"])?;
    fields.has_no_effect(
        "verbosity",
        &[json!("medium")],
        "the model has no such setting",
    );
    fields.has_no_effect("prediction", &[], "drafts come from the prompt");
    work(Route::Chat, fields, vec![messages], model)
}

pub(super) fn text(mut fields: Fields, model: &ModelInfo) -> Result<Work, ApiError> {
    let prompts = prompts(&fields.take("prompt"))?;
    fields.allow_only("best_of", 1)?;
    fields.allow_only("echo", false)?;
    fields.allow_only("suffix", "")?;
    refuse_template_fields(&fields, "use /v1/chat/completions")?;
    let limits = ["max_tokens", "max_completion_tokens", "max_new_tokens"];
    if limits.iter().all(|name| fields.get(name).is_null()) {
        fields.set("max_tokens", DEFAULT_TEXT_TOKENS);
    }
    work(Route::Text, fields, prompts, model)
}

pub(super) fn messages(fields: &mut Fields) -> Result<Input, ApiError> {
    match fields.take("messages") {
        messages if messages == json!([]) => Err(ApiError::field("messages", "it is empty")),
        messages => Ok(Input::Messages(messages_from_json(&messages)?)),
    }
}

pub(super) fn refuse_template_fields(fields: &Fields, fix: &str) -> Result<(), ApiError> {
    let problem = format!("it needs a chat template, so {fix}");
    [
        "tools",
        "tool_choice",
        "thinking",
        "reasoning_effort",
        "chat_template_kwargs",
        "continue_final_message",
    ]
    .iter()
    .try_for_each(|name| fields.refuse(name, &problem))
}

fn prompts(value: &Value) -> Result<Vec<Input>, ApiError> {
    let list = match value.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        _ => std::slice::from_ref(value),
    };
    if list.len() > MAX_PROMPTS {
        let problem = format!("it has over {MAX_PROMPTS} prompts; send them in several requests");
        return Err(ApiError::field("prompt", problem));
    }
    let read = |prompt: &Value| match prompt {
        Value::String(text) => Some(Input::Text(text.clone())),
        ids => Vec::deserialize(ids).ok().map(Input::Ids),
    };
    let expected = "expected a text, a list of token ids, or a list of those";
    let prompts: Option<_> = list.iter().map(read).collect();
    prompts.ok_or_else(|| ApiError::field("prompt", expected))
}

fn work(
    route: Route,
    mut fields: Fields,
    inputs: Vec<Input>,
    model: &ModelInfo,
) -> Result<Work, ApiError> {
    let streaming = fields.streaming()?;
    fields.allow_only("n", 1)?;
    let not_kept = "the server keeps no completions";
    fields.has_no_effect("store", &[json!(false)], not_kept);
    fields.has_no_effect("metadata", &[json!({})], not_kept);
    let generation = fields.check()?;
    let (prefix, object) = match route {
        Route::Chat if streaming.is_on => ("chatcmpl-", "chat.completion.chunk"),
        Route::Chat => ("chatcmpl-", "chat.completion"),
        Route::Text => ("cmpl-", "text_completion"),
    };
    let job = |input| fields.job(Task::Answer(input));
    let jobs: Vec<_> = inputs.into_iter().map(job).collect();
    let completion = Completion {
        route,
        streaming,
        has_logprobs: generation.logprobs.is_some(),
        head: json!({"id": new_id(prefix), "object": object, "created": unix_time(), "model": model.name}),
        prompts: jobs.len(),
        notes: fields.notes,
        usage: Usage::default(),
        choices: Vec::new(),
        current: Choice::default(),
    };
    Ok(Work {
        jobs,
        layout: Box::new(completion),
        is_streamed: streaming.is_on,
    })
}

struct Completion {
    route: Route,
    streaming: Streaming,
    has_logprobs: bool,
    /// The fields that every chunk repeats.
    head: Value,
    prompts: usize,
    notes: Vec<String>,
    usage: Usage,
    /// The finished ones. In a stream, each is only its last chunk's.
    choices: Vec<Value>,
    current: Choice,
}

/// The answer that is under way.
#[derive(Default)]
struct Choice {
    /// What has not been sent of it.
    unsent: Piece,
    has_started: bool,
    /// The characters of the tokens so far, for `text_offset`.
    offset: usize,
}

impl Layout for Completion {
    fn add(&mut self, progress: Progress) -> String {
        match progress {
            Progress::Failed(error) => event(error.to_json()),
            Progress::Piece(piece) => self.add_piece(piece),
            Progress::Done(ending) => self.end_choice(ending),
            _ => String::new(),
        }
    }

    fn whole(&mut self) -> Option<String> {
        (self.choices.len() == self.prompts).then(|| {
            let choices = std::mem::take(&mut self.choices);
            let mut whole = self.with_notes(self.object(choices));
            whole["usage"] = self.usage();
            whole.to_string()
        })
    }
}

impl Completion {
    /// The log-probabilities of tokens that are held back wait for their text.
    fn add_piece(&mut self, piece: Piece) -> String {
        let unsent = &mut self.current.unsent;
        unsent.text += &piece.text;
        unsent.reasoning += &piece.reasoning;
        unsent.logprobs.extend(piece.logprobs);
        if !self.streaming.is_on || unsent.text.is_empty() && unsent.reasoning.is_empty() {
            return String::new();
        }
        let choice = self.choice(Vec::new(), None);
        event(self.object(vec![choice]))
    }

    fn end_choice(&mut self, ending: Ending) -> String {
        self.usage.prompt += ending.usage.prompt;
        self.usage.cached += ending.usage.cached;
        self.usage.answer += ending.usage.answer;
        self.usage.reasoning += ending.usage.reasoning;
        self.notes.extend(ending.notes);
        let reason = match (ending.is_cut, ending.calls.is_empty()) {
            (true, _) => "length",
            (false, true) => "stop",
            (false, false) => "tool_calls",
        };
        let mut calls: Vec<_> = ending.calls.iter().map(tool_call).collect();
        let mut events = String::new();
        if self.streaming.is_on {
            for (index, mut call) in calls.drain(..).enumerate() {
                call["index"] = index.into();
                let choice = self.choice(vec![call], None);
                events += &event(self.object(vec![choice]));
            }
        }
        let choice = self.choice(calls, Some(reason));
        self.choices.push(choice.clone());
        self.current = Choice::default();
        if !self.streaming.is_on {
            return events;
        }
        let chunk = self.object(vec![choice]);
        if self.choices.len() < self.prompts {
            return events + &event(chunk);
        }
        events += &event(self.with_notes(chunk));
        if self.streaming.has_usage {
            let mut last = self.object(Vec::new());
            last["usage"] = self.usage();
            events += &event(last);
        }
        events + &event(END_OF_STREAM)
    }

    /// Takes all that is unsent.
    fn choice(&mut self, calls: Vec<Value>, finish_reason: Option<&str>) -> Value {
        let piece = std::mem::take(&mut self.current.unsent);
        let index = self.choices.len();
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": finish_reason});
        let logprobs = match self.route {
            Route::Chat => {
                let key = if self.streaming.is_on {
                    "delta"
                } else {
                    "message"
                };
                choice[key] = self.message(&piece, calls);
                json!({"content": piece.logprobs})
            }
            Route::Text => {
                choice["text"] = piece.text.into();
                self.text_logprobs(&piece.logprobs)
            }
        };
        if self.has_logprobs {
            choice["logprobs"] = logprobs;
        }
        choice
    }

    fn message(&mut self, piece: &Piece, calls: Vec<Value>) -> Value {
        let mut message = json!({});
        if !std::mem::replace(&mut self.current.has_started, true) {
            message["role"] = "assistant".into();
        }
        // Vercel's SDK opens a text part for any `content` in a stream, even an empty one.
        if !piece.text.is_empty() || !self.streaming.is_on && calls.is_empty() {
            message["content"] = piece.text.as_str().into();
        } else if !self.streaming.is_on {
            message["content"] = Value::Null;
        }
        if !piece.reasoning.is_empty() {
            message["reasoning_content"] = piece.reasoning.as_str().into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn object(&self, choices: Vec<Value>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        object
    }

    fn with_notes(&self, mut object: Value) -> Value {
        if !self.notes.is_empty() {
            object["notes"] = self.notes.as_slice().into();
        }
        object
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.usage.prompt,
            "completion_tokens": self.usage.answer,
            "total_tokens": self.usage.prompt + self.usage.answer,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning},
        })
    }

    /// The older form, with one list for each field.
    fn text_logprobs(&mut self, entries: &[Value]) -> Value {
        let token = |entry: &Value| entry["token"].as_str().unwrap_or_default().to_owned();
        let top = |entry: &Value| -> Map<_, _> {
            let top = entry["top_logprobs"].as_array().into_iter().flatten();
            top.map(|it| (token(it), it["logprob"].clone())).collect()
        };
        let offsets = entries.iter().map(|entry| {
            let start = self.current.offset;
            self.current.offset += token(entry).chars().count();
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

fn tool_call(call: &Call) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments});
    json!({"id": call.id, "type": "function", "function": function})
}

fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}
