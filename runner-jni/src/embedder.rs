//! Embedding models and rerankers. Embeddings cross as one byte array.

use std::path::Path;

use ptero_runner_llama::{Cancel, EmbedRequest, Embedder, LoadOptions, RerankRequest};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::handles::{self, Handle, with};

/// A use of an embedder, with the request for it.
#[derive(Deserialize)]
pub struct Call {
    embedder: Handle,
    request: Map<String, Value>,
    cancel: Handle,
}

pub fn load(path: &Path, options: &LoadOptions) -> Result<Value, Failure> {
    let embedder = Embedder::load(path, options)?;
    let mut description = embedder.describe();
    description["handle"] = handles::insert(embedder).into();
    Ok(description)
}

impl Call {
    pub fn embed(self) -> Result<Value, Failure> {
        let cancel = self.cancel()?;
        let request = EmbedRequest::from_json(self.request)?;
        let found = with(self.embedder, |it| Ok(request.run(it, |_| cancel.flow())?))?;
        let floats = found.embeddings.iter().flatten();
        let bytes: Vec<u8> = floats.flat_map(|it| it.to_le_bytes()).collect();
        let mut reply = json!(found.reading);
        reply["bytes"] = handles::insert(bytes).into();
        Ok(reply)
    }

    pub fn rerank(self) -> Result<Value, Failure> {
        let cancel = self.cancel()?;
        let request = RerankRequest::from_json(self.request)?;
        with(self.embedder, |it| {
            Ok(json!(request.run(it, |_| cancel.flow())?))
        })
    }

    fn cancel(&self) -> Result<Cancel, Failure> {
        with(self.cancel, |cancel: &mut Cancel| Ok(cancel.clone()))
    }
}
