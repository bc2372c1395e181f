//! What a file says of the network that reads pictures.

use ptero_picture::Processor;
use ptero_runtime::{MethodMeta, Program};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::module::convert;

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

    /// Whether a method takes a tile as `[1, 3, side, side]`, as ExecuTorch's do.
    pub(crate) fn takes_planes(meta: &MethodMeta) -> bool {
        meta.inputs.first().is_some_and(|it| it.shape.len() == 4)
    }

    /// Holds the method against this description, and against a decoder's `row_len`.
    pub(crate) fn check(&self, program: &Program, row_len: usize) -> Result<(), Error> {
        let misfit = |problem: String| Error::Contract {
            method: self.method.clone(),
            problem,
        };
        self.processor
            .check()
            .map_err(|it| misfit(it.to_string()))?;
        let side = self.processor.tile_side() as usize;
        let patch = self.patch as usize;
        if !(1..=side).contains(&patch) {
            return Err(misfit("its patches do not fit its tiles".into()));
        }
        let meta = MethodMeta::new(program, &self.method)?;
        let takes = match Self::takes_planes(&meta) {
            true => vec![1, 3, side, side],
            false => vec![1, (side / patch).pow(2), patch * patch * 3],
        };
        convert::check_shapes(&meta, &takes, &[1, self.processor.rows_per_tile(), row_len])
    }
}
