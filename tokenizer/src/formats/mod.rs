//! Tells the file formats apart, and reads each into one [`Definition`].

mod json;
mod json_layout;
mod json_model;
mod llama2c;
mod sentencepiece;
mod tiktoken;

use std::fmt;

use self::json_model::Spelling;
use crate::added::AddedToken;
use crate::layout::Layout;
use crate::model::Model;
use crate::normalize::Normalize;
use crate::split::Split;
use crate::{Error, Result, file};

/// A kind of tokenizer file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's `tokenizer.json`.
    TokenizerJson,
    /// Lines of base64 and rank: Llama 3's `tokenizer.model`.
    Tiktoken,
    /// A SentencePiece protobuf: Llama 2's `tokenizer.model`.
    SentencePiece,
    /// The `tokenizer.bin` of llama2.c or ExecuTorch.
    Llama2c,
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::TokenizerJson => "tokenizer.json",
            Self::Tiktoken => "tiktoken",
            Self::SentencePiece => "SentencePiece",
            Self::Llama2c => "tokenizer.bin",
        })
    }
}

/// What a file says, in the order in which encoding uses it.
pub(crate) struct Definition {
    pub added: Vec<AddedToken>,
    pub normalizer: Vec<Normalize>,
    pub splits: Vec<Split>,
    pub model: Model,
    pub layout: Layout,
    pub strips_leading_space: bool,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
}

impl Definition {
    /// The id of the vocabulary's token that a model's files would write as `token`.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        let mut piece = Vec::new();
        match self.model.is_byte_level() {
            true => Spelling::ByteLevel.append_piece(token, &mut piece)?,
            false => piece.extend(token.as_bytes()),
        }
        self.model.vocabulary.id(&piece)
    }
}

pub(crate) fn parse(bytes: &[u8]) -> Result<(Format, Definition)> {
    file::check_size(bytes)?;
    // The binary formats go first: their opening bytes can pass for white space and a brace.
    if llama2c::is_match(bytes) {
        return Ok((Format::Llama2c, llama2c::parse(bytes)?));
    } else if sentencepiece::is_match(bytes) {
        return Ok((Format::SentencePiece, sentencepiece::parse(bytes)?));
    }
    match file::text(bytes) {
        Ok(text) if json::is_match(text.as_bytes()) => {
            Ok((Format::TokenizerJson, json::parse(&text)?))
        }
        Ok(text) if tiktoken::is_match(text.as_bytes()) => {
            Ok((Format::Tiktoken, tiktoken::parse(text.as_bytes())?))
        }
        Err(Error::NotText { .. }) if !json::is_match(bytes) => Err(Error::UnknownFormat),
        Err(error) => Err(error),
        Ok(_) => Err(Error::UnknownFormat),
    }
}
