//! What a generation gives back.

use std::time::Duration;

use ptero_tokenizer::Message;
use serde::ser::SerializeMap;
use serde_json::{Value, json};

use super::ToolCall;
use crate::Logprobs;

/// One token of an answer.
///
/// Text that may turn out to be a stop string or a marker is held back, and comes with a later
/// token. If the answer ends first, it comes in one more call that repeats the last id.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// The whole characters that it completes. Empty for a special token, for the first bytes of a
    /// character, and when there is no tokenizer.
    pub text: &'a str,
    /// The same for reasoning, with [`Generation::separate_reasoning`](crate::Generation).
    pub reasoning: &'a str,
    /// How likely it was, if that was asked for.
    pub logprobs: Option<&'a Logprobs>,
}

/// A finished answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The text of all its tokens, but for tool calls, separated reasoning and a stop string.
    pub text: String,
    /// What the model wrote before it answered, if that was to be separated.
    pub reasoning: String,
    /// The tools that it asks to have run.
    pub tool_calls: Vec<ToolCall>,
    /// One entry for each of its tokens, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// Its tokens, without the prompt and without the stop token.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub stop: Stop,
    /// How many of a [`Chat`](crate::Chat)'s oldest turns were dropped from the prompt to make room for it.
    pub dropped_turns: usize,
    /// What the caller should know, such as that a setting had no effect.
    pub notes: Vec<String>,
    /// What it took.
    pub stats: Stats,
}

impl Answer {
    /// The answer as a turn of a conversation, with its reasoning and its calls.
    pub fn to_message(&self) -> Message {
        let mut message = Message::assistant(&self.text);
        if !self.reasoning.is_empty() {
            message = message.with_reasoning(&self.reasoning);
        }
        for call in &self.tool_calls {
            let arguments = call.arguments_json.as_str().into();
            message = message.with_tool_call(&call.id, &call.name, arguments);
        }
        message.with_parsed_arguments()
    }

    /// The answer to a prompt that was cancelled before it was laid out.
    pub(super) fn cancelled() -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            logprobs: Vec::new(),
            token_ids: Vec::new(),
            stop: Stop::Cancelled,
            dropped_turns: 0,
            notes: Vec::new(),
            stats: Stats::default(),
        }
    }

    /// The answer as `run --json` prints it, but for `backend`. A [`Value`] cannot hold every
    /// number, so each call also has its [`ToolCall::arguments_json`].
    pub fn to_json(&self) -> Value {
        let call = |call: &ToolCall| {
            json!({
                "id": call.id,
                "name": call.name,
                "arguments": call.arguments,
                "arguments_json": call.arguments_json,
            })
        };
        json!({
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": Value::from_iter(self.tool_calls.iter().map(call)),
            "token_ids": self.token_ids,
            "logprobs": self.logprobs,
            "stop": self.stop,
            "dropped_turns": self.dropped_turns,
            "notes": self.notes,
            "prompt_tokens": self.stats.prompt_tokens,
            "reused_tokens": self.stats.reused_tokens,
            "encoded_tiles": self.stats.encoded_tiles,
            "image_encoding_s": self.stats.image_encoding.as_secs_f64(),
            "decode_calls": self.stats.decode_steps,
            "drafted_tokens": self.stats.drafted_tokens,
            "accepted_tokens": self.stats.accepted_tokens,
            "draft_calls": self.stats.draft_calls,
            "prefill_tokens_per_s": self.stats.prefill_tokens_per_s(),
            "decode_tokens_per_s": self.stats.decode_tokens_per_s(),
        })
    }
}

/// As [`Answer::to_json`], but each call has only its `arguments`, with their exact numbers.
impl serde::Serialize for Answer {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (key, value) in self.to_json().as_object().into_iter().flatten() {
            match key.as_str() {
                "tool_calls" => map.serialize_entry(key, &self.tool_calls)?,
                _ => map.serialize_entry(key, value)?,
            }
        }
        map.end()
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// The model produced a stop token, or its constraint allows nothing more.
    StopToken,
    /// It reached [`Generation::max_new_tokens`](crate::Generation).
    MaxNewTokens,
    /// The context has no room for another token.
    ContextFull,
    /// The callback or [`Cancel`](crate::Cancel) stopped it.
    Cancelled,
    /// The model wrote one of the stop strings.
    StopString,
    /// The model was stuck: it had written the same tokens in a cycle for hundreds of tokens.
    Repetition,
}

impl Stop {
    /// Whether the answer was cut before the model ended it.
    pub fn is_cut(self) -> bool {
        !matches!(self, Self::StopToken | Self::StopString)
    }
}

/// Counts and times of one answer.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many of those were in the cache already.
    pub reused_tokens: usize,
    /// The calls of the model after the prompt's.
    pub decode_steps: usize,
    /// With [`Speculation`](crate::Speculation), the draft tokens that those calls checked.
    pub drafted_tokens: usize,
    /// The draft tokens that were right. Each saved a call.
    pub accepted_tokens: usize,
    /// The calls of the draft model, its prompt's counted as one.
    pub draft_calls: usize,
    /// The calls of the image encoder. A picture that the model has seen before takes none.
    pub encoded_tiles: usize,
    /// The time to decode the pictures and make those calls, which comes before the prompt runs.
    pub image_encoding: Duration,
    /// The time to run the prompt.
    pub prefill: Duration,
    /// The time from there to the end, sampling and the callback included.
    pub decode: Duration,
    /// The part of that spent on picking tokens.
    pub sampling: Duration,
}

impl Stats {
    /// The speed of reading the part of the prompt that was not cached.
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.prompt_tokens - self.reused_tokens, self.prefill)
    }

    /// The speed of producing the tokens after the first.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.decode_steps + self.accepted_tokens, self.decode)
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    if time.is_zero() {
        return 0.0;
    }
    count as f64 / time.as_secs_f64()
}
