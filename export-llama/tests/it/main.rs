//! Tests of the library. Those that run the binaries are in the `tests` crate.

mod dependencies;
mod encoders;
mod fixed_state;
mod gate;
mod gemma4;
mod guides;
mod long_rope;
mod outliers;
mod pictures;
mod prequantized;
mod released;
mod stages;
mod support;
mod text;
mod transformers;
