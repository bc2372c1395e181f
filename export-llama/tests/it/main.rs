//! Tests of the library. Those that run the binaries are in the `tests` crate.

mod checkpoint;
mod dependencies;
mod gate;
mod guides;
mod hub;
mod outliers;
mod released;
mod support;
mod text;
mod transformers;
