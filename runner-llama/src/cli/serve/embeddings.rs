//! `/v1/embeddings` as OpenAI has it, and `/v1/rerank` as llama.cpp and vLLM have it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use super::layout::{Layout, Work, new_id};
use super::protocol::{ModelInfo, Progress, Task};
use crate::{EmbedRequest, Embeddings, Ranking, Reading, RerankRequest};

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Float,
    /// Of little-endian `f32`.
    Base64,
}

pub(super) fn embed(mut fields: Fields, model: &ModelInfo) -> Result<Work, ApiError> {
    let format = fields.read("encoding_format")?.unwrap_or_default();
    read_truncation(&mut fields)?;
    let request = EmbedRequest::from_json(fields.take_rest())?;
    check_count("input", request.inputs.len())?;
    let list = List {
        format,
        ..List::new("embd-", model, &mut fields)
    };
    Ok(list.work(&fields, Task::Embed(request)))
}

pub(super) fn rerank(mut fields: Fields, model: &ModelInfo) -> Result<Work, ApiError> {
    let returns_documents = fields.read("return_documents")?.unwrap_or(true);
    read_truncation(&mut fields)?;
    let request = RerankRequest::from_json(fields.take_rest())?;
    check_count("documents", request.documents.len())?;
    let list = List {
        documents: returns_documents.then(|| request.documents.clone()),
        ..List::new("rerank-", model, &mut fields)
    };
    Ok(list.work(&fields, Task::Rerank(request)))
}

/// vLLM's clients ask with -1 for a cut at the model's length.
fn read_truncation(fields: &mut Fields) -> Result<(), ApiError> {
    if !fields.get("truncate_prompt_tokens").is_null() {
        fields.allow_only("truncate_prompt_tokens", -1)?;
        fields.allow_only("truncate", true)?;
        fields.set("truncate", true);
    }
    Ok(())
}

fn check_count(name: &str, count: usize) -> Result<(), ApiError> {
    match count {
        0 => Err(ApiError::field(name, "it is empty")),
        1..=MAX_TEXTS => Ok(()),
        _ => Err(ApiError::field(
            name,
            format!("it has over {MAX_TEXTS} texts; send them in several requests"),
        )),
    }
}

struct List {
    /// The response, but for its entries and what the model read.
    head: Value,
    notes: Vec<String>,
    format: Format,
    documents: Option<Vec<String>>,
    whole: Option<String>,
}

impl Layout for List {
    fn add(&mut self, progress: Progress) -> String {
        self.whole = match progress {
            Progress::Embedded(embeddings) => self.embeddings(embeddings),
            Progress::Ranked(ranking) => Some(self.ranking(ranking).to_string()),
            _ => None,
        };
        String::new()
    }

    fn whole(&mut self) -> Option<String> {
        self.whole.take()
    }
}

impl List {
    fn new(id_prefix: &str, model: &ModelInfo, fields: &mut Fields) -> Self {
        Self {
            head: json!({"id": new_id(id_prefix), "object": "list", "model": model.name}),
            notes: std::mem::take(&mut fields.notes),
            format: Format::default(),
            documents: None,
            whole: None,
        }
    }

    fn work(self, fields: &Fields, task: Task) -> Work {
        Work {
            jobs: vec![fields.job(task)],
            layout: Box::new(self),
            is_streamed: false,
        }
    }

    /// Goes from floats to text directly, as a `Value` for each would take 20 times the memory.
    fn embeddings(&self, found: Embeddings) -> Option<String> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Vector {
            Floats(Vec<f32>),
            Base64(String),
        }
        #[derive(Serialize)]
        struct Entry {
            object: &'static str,
            index: usize,
            embedding: Vector,
            truncated: usize,
        }
        #[derive(Serialize)]
        struct Response {
            #[serde(flatten)]
            head: Value,
            data: Vec<Entry>,
        }
        let entry = |(index, floats): (usize, Vec<f32>)| Entry {
            object: "embedding",
            index,
            embedding: match self.format {
                Format::Float => Vector::Floats(floats),
                Format::Base64 => {
                    let bytes = floats.into_iter().flat_map(f32::to_le_bytes);
                    Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(bytes)))
                }
            },
            truncated: found.reading.truncated[index],
        };
        let response = Response {
            head: self.head(&found.reading),
            data: (found.embeddings.into_iter().enumerate().map(entry)).collect(),
        };
        serde_json::to_string(&response).ok()
    }

    fn ranking(&self, ranking: Ranking) -> Value {
        let results = ranking.results.iter().map(|ranked| {
            let mut result = json!({
                "index": ranked.index,
                "relevance_score": ranked.score,
                "truncated": ranking.reading.truncated[ranked.index],
            });
            if let Some(documents) = &self.documents {
                result["document"] = json!({"text": documents[ranked.index]});
            }
            result
        });
        let mut response = self.head(&ranking.reading);
        response["results"] = results.collect();
        response
    }

    fn head(&self, reading: &Reading) -> Value {
        let mut head = self.head.clone();
        let tokens = reading.prompt_tokens;
        head["usage"] = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        let notes = [&self.notes[..], &reading.notes].concat();
        if !notes.is_empty() {
            head["notes"] = notes.into();
        }
        head
    }
}
