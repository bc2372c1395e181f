//! The model that is exported: its weights, its tokenizer and the lengths of its file.

use ptero_pipeline::Network;

use crate::decoder::{self, Checkpoint, Positions, Shape};
use crate::language::Language;
use crate::lengths::Lengths;

pub(crate) struct Model {
    pub checkpoint: Checkpoint,
    pub language: Language,
    /// The start token that the model's files name, whether or not prompts use it.
    pub named_bos_id: Option<u32>,
    pub lengths: Lengths,
}

impl Model {
    /// The rows of the file's tables of positions.
    pub fn positions(&self) -> Positions {
        Positions::up_to(self.lengths.context, &self.checkpoint.config)
    }

    /// The file's network in floats, for `tokens` at once and no cache.
    pub fn network(&self, tokens: usize) -> Result<Network, ptero_pipeline::Error> {
        Ok(decoder::build(&self.checkpoint, self.positions(), Shape::whole(tokens))?.network)
    }
}
