//! What to embed or to rerank, as every interface takes it.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;
use crate::model::{field, read};

/// How texts are embedded or reranked. The default is what the model's makers state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// The name of one of the model's prompts, such as `query`, which goes before each text.
    pub prompt_name: Option<String>,
    /// A prompt of your own, such as `"query: "`. An empty one turns the model's default off.
    pub prompt: Option<String>,
    /// Keeps this many numbers of each embedding, scaled to length 1 again if it had that.
    pub dimensions: Option<NonZeroUsize>,
    /// Whether each embedding is scaled to length 1. A model that does so itself always does.
    pub normalize: Option<bool>,
    /// Cuts off the end of a text that is too long. Without it, such a text is an error.
    pub truncate: bool,
}

/// One thing to embed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EmbedInput {
    /// A text. Special-token text in it stays text.
    Text(String),
    /// Token ids, used as they are, with no prompt and no special token added.
    Ids(Vec<u32>),
}

/// Texts to embed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EmbedRequest {
    /// Each gets an embedding.
    pub inputs: Vec<EmbedInput>,
    /// How.
    pub options: EmbedOptions,
}

/// Documents to put in the order of how well they answer a query.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RerankRequest {
    /// What is searched for.
    pub query: String,
    /// Each gets a score.
    pub documents: Vec<String>,
    /// How many of the best are given. The default is all.
    pub top_n: Option<NonZeroUsize>,
    /// How. A prompt goes before the query.
    pub options: EmbedOptions,
}

impl EmbedOptions {
    /// Reads options by the names of their fields. An unknown name gives [`Error::Field`].
    pub fn from_json(fields: &Map<String, Value>) -> Result<Self, Error> {
        let mut options = Self::default();
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            options.set(name, value).map_err(|why| field(name, why))?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &Value) -> Result<(), String> {
        match name {
            "prompt_name" => self.prompt_name = Some(read(value)?),
            "prompt" => self.prompt = Some(read(value)?),
            "dimensions" => self.dimensions = Some(read(value)?),
            "normalize" => self.normalize = Some(read(value)?),
            "truncate" => self.truncate = read(value)?,
            _ => return Err("ptero has no such option; leave it out".into()),
        }
        Ok(())
    }
}

impl EmbedRequest {
    /// Reads the options, and `input`: a text, a list of token ids, or a list of those.
    pub fn from_json(mut fields: Map<String, Value>) -> Result<Self, Error> {
        let list = match take(&mut fields, "input") {
            Value::Array(list) if !list.first().is_some_and(Value::is_number) => list,
            one => vec![one],
        };
        let input = |value| match value {
            Value::String(text) => Ok(EmbedInput::Text(text)),
            ids => read(&ids).map(EmbedInput::Ids),
        };
        let inputs: Result<_, _> = list.into_iter().map(input).collect();
        let expected = "expected a text, a list of token ids, or a list of those";
        Ok(Self {
            inputs: inputs.map_err(|_| field("input", expected))?,
            options: EmbedOptions::from_json(&fields)?,
        })
    }
}

impl RerankRequest {
    /// Reads `query`, `top_n`, the options, and `documents`: texts, or objects with a `text`.
    pub fn from_json(mut fields: Map<String, Value>) -> Result<Self, Error> {
        let Value::String(query) = take(&mut fields, "query") else {
            return Err(field("query", "expected a text"));
        };
        let text = |document: &Value| {
            let text = document.get("text").unwrap_or(document);
            text.as_str().map(str::to_owned)
        };
        let documents = take(&mut fields, "documents");
        let documents = (documents.as_array()).and_then(|list| list.iter().map(text).collect());
        let expected = "expected a list of texts, or of objects with a `text`";
        let top_n: Option<usize> =
            read(&take(&mut fields, "top_n")).map_err(|why| field("top_n", why))?;
        Ok(Self {
            query,
            documents: documents.ok_or_else(|| field("documents", expected))?,
            // vLLM takes 0 for all.
            top_n: top_n.and_then(NonZeroUsize::new),
            options: EmbedOptions::from_json(&fields)?,
        })
    }
}

fn take(fields: &mut Map<String, Value>, name: &str) -> Value {
    fields.shift_remove(name).unwrap_or_default()
}
