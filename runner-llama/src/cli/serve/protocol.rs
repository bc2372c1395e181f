//! What the server and its worker say to each other: JSON, one message to a line.
//!
//! Workers take turns on one socket, and one that crashes may leave half a line. So each message
//! also starts with a line end, and readers skip the lines that they cannot parse.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use ptero_tokenizer::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::error::ApiError;
use crate::{EmbedRequest, Embeddings, EncoderTask, Ranking, RerankRequest};

/// To the worker. Each order also stops the answer that is under way.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Start(u64, Box<Job>),
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub task: Task,
    /// For [`Generation::update`](crate::Generation::update).
    pub settings: Map<String, Value>,
    pub owner: Owner,
}

/// Who asks. Requests share cached prefixes only if all three agree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Owner {
    pub user: Option<String>,
    pub safety_identifier: Option<String>,
    pub prompt_cache_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Task {
    Answer(Input),
    /// Gives the ids that an answer to this input would start from.
    Encode(Input),
    /// Gives the ids of a text alone, with no BOS token.
    Tokenize {
        text: String,
        parse_special: bool,
    },
    Detokenize(Vec<u32>),
    Embed(EmbedRequest),
    Rerank(RerankRequest),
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
    /// Whether the NPU is out of reach, as it is while the DSP restarts.
    NpuLost(bool),
    /// Progress on the job with this number.
    Job(u64, Progress),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ModelInfo {
    pub name: String,
    pub backend: String,
    pub context_len: usize,
    /// `None` for a model that writes text.
    pub task: Option<EncoderTask>,
    pub dimensions: Option<usize>,
    pub takes_pictures: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Progress {
    Piece(Piece),
    Done(Ending),
    /// The result of a task that only needs the tokenizer, with each id's bytes.
    Tokens(Vec<(u32, Vec<u8>)>),
    Text(String),
    Embedded(Embeddings),
    Ranked(Ranking),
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
    /// Whether a limit or a cycle ended the answer before the model did.
    pub is_cut: bool,
    pub calls: Vec<Call>,
    pub notes: Vec<String>,
    pub usage: Usage,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Call {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub answer: usize,
    pub reasoning: usize,
}

pub(super) fn line(message: &impl Serialize) -> io::Result<String> {
    Ok(format!("\n{}\n", serde_json::to_string(message)?))
}

pub(super) fn send(mut socket: &UnixStream, event: &Event) -> io::Result<()> {
    socket.write_all(line(event)?.as_bytes())
}
