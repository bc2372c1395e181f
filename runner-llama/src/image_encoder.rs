//! What a file says of the network that reads pictures.

use ptero_picture::Processor;
use serde::{Deserialize, Serialize};

/// How a picture becomes rows of the decoder's input.
///
/// The method takes one tile as [patches](Processor::patches), `[1, patches, values]`, and returns
/// `[1, rows, width]`. The decoder gets each row as its [`Role::PictureRows`](crate::Role).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageEncoder {
    /// The name of the method.
    pub method: String,
    /// The pixels on each side of a patch.
    pub patch: u32,
    /// The token that stands in the prompt for each of a picture's rows.
    pub token_id: u32,
    /// How a picture is cut into tiles, and laid out in the prompt.
    pub processor: Processor,
}

impl ImageEncoder {
    /// The name of the encoder's network.
    pub const NETWORK: &str = "image_encoder";

    /// Describes the encoder in `method`.
    pub fn new(method: impl Into<String>, patch: u32, token_id: u32, processor: Processor) -> Self {
        Self {
            method: method.into(),
            patch,
            token_id,
            processor,
        }
    }
}
