//! Compiles exir graphs for the NPU.
//!
//! Quantize with [`rules`], then hand a [`Compiler`] to exir as the partitioner and the
//! preprocessor. A graph of floats runs in fp16, with f32 inputs and outputs.

mod compiled;
mod compiler;
mod composite;
mod fold_concats;
mod lower;
mod masked_softmax;
mod pad_rows;
mod rules;
#[cfg(test)]
mod sample;
mod split_gates;
mod split_heads;
mod tensors;

pub use compiled::{Compiled, CompiledMethod, link};
pub use compiler::Compiler;
pub use rules::rules;
use serde::{Deserialize, Serialize};

use crate::Soc;

/// How attention's products are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Heads {
    /// One batched product for all heads.
    Grouped,
    /// One chain of products for each KV head, or for fewer heads and rows where the scores would
    /// not fit on-chip memory.
    Split,
}

/// What to compile for, and in which form. `docs/qnn.md` compares the forms.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// The chip.
    pub soc: Soc,
    /// Whether the methods of a shard share one copy of their weights. The emulator cannot load
    /// such a binary. On by default where the chip supports it.
    pub share_weights: bool,
    /// The layout of attention.
    pub heads: Heads,
    /// Compiles `softmax(scores + mask)`, where the mask is an input, by replacing the scores
    /// wherever the mask is not zero. Only for masks that either keep a score or hide it.
    pub masked_softmax: bool,
    /// How hard the compiler works, from 1 to 3. The default, 1, has the least memory traffic.
    pub optimization_level: u8,
    /// Compresses activations on their way to main memory.
    pub dlbc: bool,
    /// Compresses weights in main memory. The compiler refuses this together with shared weights.
    pub dlbc_weights: bool,
}

impl Options {
    /// The defaults for a chip.
    pub fn new(soc: Soc) -> Self {
        Self {
            soc,
            share_weights: soc.supports_weight_sharing(),
            heads: Heads::Split,
            masked_softmax: false,
            optimization_level: 1,
            dlbc: false,
            dlbc_weights: false,
        }
    }
}
