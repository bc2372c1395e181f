//! Compiles exir graphs for the NPU.
//!
//! Quantize with [`rules`], then hand a [`Compiler`] to exir as the partitioner and the
//! preprocessor. A graph of floats runs in fp16, with f32 inputs and outputs.

mod compiled;
mod compiler;
mod composite;
mod convolution;
mod fold_concats;
mod fused;
mod lattice;
mod lower;
mod norm;
mod pad;
mod pad_rows;
mod rules;
#[cfg(test)]
mod sample;
mod schedule;
mod split_gates;
mod split_heads;
mod take_turns;
mod tensors;

pub use compiled::{Compiled, CompiledMethod, graph_spec, link};
pub use compiler::Compiler;
pub use rules::rules;
use serde::{Deserialize, Serialize};

use crate::Soc;

/// What to compile for, and how.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// The chip.
    pub soc: Soc,
    /// Whether the methods of a shard share one copy of their weights. The emulator cannot load
    /// such a binary. On by default where the chip supports it.
    pub share_weights: bool,
    /// How hard the compiler works, from 1 to 3. The default, 1, has the least memory traffic.
    pub optimization_level: u8,
}

impl Options {
    /// The defaults for a chip.
    pub fn new(soc: Soc) -> Self {
        Self {
            soc,
            share_weights: soc.supports_weight_sharing(),
            optimization_level: 1,
        }
    }
}
