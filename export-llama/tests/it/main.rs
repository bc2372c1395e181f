//! Tests of the library. Those that run the binaries are in the `tests` crate.

mod dependencies;
mod gate;
mod guides;
mod outliers;
mod prequantized;
mod released;
mod support;
mod text;
mod transformers;
