//! What the server and its worker say to each other: JSON, one message to a line.
//!
//! Workers take turns on one socket, and one that crashes may leave half a line. So each message
//! also starts with a line end, and readers skip the lines that they cannot parse.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use ptero_tokenizer::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::response::ApiError;

/// To the worker. Each order also stops the answer that is under way.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Answer(u64, Job),
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub input: Input,
    /// For [`Generation::update`](crate::Generation::update).
    pub settings: Map<String, Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Input {
    Messages(Vec<Message>),
    Text(String),
    Ids(Vec<u32>),
}

/// From the worker, or about it.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Event {
    Loaded(ModelInfo),
    CannotLoad(String),
    Crashed(String),
    /// Progress on the job with this number.
    Job(u64, Progress),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ModelInfo {
    pub name: String,
    pub backend: String,
    pub context_len: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Progress {
    Piece(Piece),
    Done(Ending),
    Failed(ApiError),
}

/// Some of an answer.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Piece {
    pub text: String,
    pub reasoning: String,
    /// In the form of a chat completion's `logprobs.content`.
    pub logprobs: Vec<Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ending {
    pub finish_reason: String,
    /// In OpenAI's form.
    pub tool_calls: Vec<Value>,
    pub usage: Value,
}

pub(super) fn line(message: &impl Serialize) -> io::Result<String> {
    Ok(format!("\n{}\n", serde_json::to_string(message)?))
}

pub(super) fn send(mut socket: &UnixStream, event: &Event) -> io::Result<()> {
    socket.write_all(line(event)?.as_bytes())
}
