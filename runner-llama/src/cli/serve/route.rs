//! The routes that give a model work.

use std::cell::RefCell;
use std::rc::Rc;

use super::body::{MAX_PICTURES_BYTES, MAX_REQUEST_BYTES, MAX_TEXTS_BYTES};
use super::error::ApiError;
use super::fields::Fields;
use super::layout::Work;
use super::protocol::ModelInfo;
use super::responses::{self, History};
use super::{completion, embeddings, tokenize};
use crate::EncoderTask;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Chat,
    Completions,
    Responses,
    Embeddings,
    Rerank,
    Tokenize,
    Detokenize,
}

impl Route {
    pub fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completions,
            "/v1/responses" => Self::Responses,
            "/v1/embeddings" => Self::Embeddings,
            "/v1/rerank" | "/v2/rerank" | "/rerank" | "/v1/reranking" => Self::Rerank,
            "/tokenize" => Self::Tokenize,
            "/detokenize" => Self::Detokenize,
            _ => return None,
        })
    }

    pub fn suits(self, model: &ModelInfo) -> bool {
        match self {
            Self::Chat | Self::Completions | Self::Responses => model.task.is_none(),
            Self::Embeddings => model.task == Some(EncoderTask::Embed),
            Self::Rerank => model.task == Some(EncoderTask::Rerank),
            Self::Tokenize | Self::Detokenize => true,
        }
    }

    /// The most bytes of a body, without its pictures.
    pub fn text_limit(self) -> usize {
        match self {
            Self::Embeddings | Self::Rerank => MAX_TEXTS_BYTES,
            _ => MAX_REQUEST_BYTES,
        }
    }

    pub fn takes_pictures(self) -> bool {
        matches!(self, Self::Chat | Self::Responses | Self::Tokenize)
    }

    pub fn body_limit(self, serves_pictures: bool) -> usize {
        match self.takes_pictures() && serves_pictures {
            true => MAX_PICTURES_BYTES,
            false => self.text_limit(),
        }
    }

    pub fn read(
        self,
        fields: Fields,
        model: &ModelInfo,
        history: &Rc<RefCell<History>>,
    ) -> Result<Work, ApiError> {
        match self {
            Self::Chat => completion::chat(fields, model),
            Self::Completions => completion::text(fields, model),
            Self::Responses => responses::read(fields, model, history),
            Self::Embeddings => embeddings::embed(fields, model),
            Self::Rerank => embeddings::rerank(fields, model),
            Self::Tokenize => tokenize::tokenize(fields, model),
            Self::Detokenize => tokenize::detokenize(fields),
        }
    }
}
