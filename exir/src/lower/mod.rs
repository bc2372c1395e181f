//! Lowering: from graphs to a program of delegate calls.

mod backend;

pub use backend::{DelegateMethod, Partitioner, Preprocess, Preprocessed, Support};
