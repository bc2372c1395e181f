//! The largest inputs that this crate accepts. All lie well above what real models need.

use crate::{Error, Result};

/// Bytes in a tokenizer or configuration file.
pub const FILE_BYTES: usize = 128 << 20;
/// Tokens in a vocabulary.
pub const TOKENS: usize = 1 << 21;
/// Bytes in one token.
pub const TOKEN_BYTES: usize = 4096;
/// Bytes in one piece of a WordPiece or Unigram vocabulary.
pub const PIECE_BYTES: usize = 256;
/// How many times as long a normalizer may make a text.
pub const NORMALIZER_GROWTH: usize = 32;
/// Bytes in all added tokens together.
pub const ADDED_TOKEN_BYTES: usize = 1 << 20;
/// Steps in a normalizer, a pre-tokenizer or a decoder.
pub const STEPS: usize = 16;
/// Bytes in a split pattern.
pub const PATTERN_BYTES: usize = 4096;
/// Bytes of text in one call to encode.
pub const TEXT_BYTES: usize = 256 << 20;
/// Bytes in the source of a chat template.
pub const TEMPLATE_BYTES: usize = 256 << 10;
/// Names, literals and operators in one tag of a chat template.
pub const TEMPLATE_TAG_TOKENS: usize = 400;
/// Depth of a chat template's brackets, and of the values that it works on.
pub const TEMPLATE_NESTING: usize = 32;
/// Depth of a chat template's blocks, where each `elif` is one level.
pub const TEMPLATE_BLOCK_NESTING: usize = 100;
/// Instructions in one rendering, plus [`TEMPLATE_FUEL_PER_MESSAGE`].
pub const TEMPLATE_FUEL: usize = 1_000_000;
/// Further instructions for each message or tool.
pub const TEMPLATE_FUEL_PER_MESSAGE: usize = 10_000;
/// Bytes that one rendering may read and write, plus [`TEMPLATE_WORK_PER_BYTE`].
pub const TEMPLATE_WORK: usize = 16 << 20;
/// Further bytes for each byte of the conversation.
pub const TEMPLATE_WORK_PER_BYTE: usize = 128;

pub(crate) fn check(what: &'static str, found: usize, limit: usize) -> Result<()> {
    if found > limit {
        return Err(Error::Limit { what, limit });
    }
    Ok(())
}
