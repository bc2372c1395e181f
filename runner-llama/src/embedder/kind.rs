//! Tells a caller who has the wrong kind of file what the file is.

use ptero_problem::problem;
use ptero_runtime::Program;

use super::EncoderTask;
use crate::decoder::Contract;
use crate::{Error, Manifest};

impl EncoderTask {
    /// The error for a caller who wants a model for this task to do something else, such as to
    /// "write text".
    pub(crate) fn cannot(self, work: &str, manifest: &Manifest) -> Error {
        let model = &manifest.model;
        Error::WrongModel(match self {
            Self::Embed => problem!(
                "the file holds an embedding model ({model}), which cannot {work}";
                "use it with `embed`, or load it as an embedder"
            ),
            Self::Rerank => problem!(
                "the file holds a reranker ({model}), which cannot {work}";
                "use it with `rerank`, which an embedder also has"
            ),
        })
    }
}

/// Refuses an encoder's file to a caller who wants a language model.
pub(crate) fn refuse_encoder(manifest: Option<&Manifest>) -> Result<(), Error> {
    match manifest.and_then(|manifest| Some((manifest, manifest.encoder.as_ref()?))) {
        Some((manifest, config)) => Err(config.task.cannot("write text", manifest)),
        None => Ok(()),
    }
}

pub(super) fn no_encoder(program: &Program) -> Error {
    let export = "export one such as sentence-transformers/all-MiniLM-L6-v2 to embed texts, or \
                  cross-encoder/ms-marco-MiniLM-L6-v2 to rerank them";
    Error::WrongModel(match Contract::detect(program) {
        Ok(_) => problem!(
            "the file holds a language model, which writes text, and is no embedding model";
            "use it with `run` or `chat`; {export}"
        ),
        Err(_) => problem!(
            "the file holds no embedding model that ptero exported";
            "`inspect` shows what it holds and `call` runs it; {export}"
        ),
    })
}
