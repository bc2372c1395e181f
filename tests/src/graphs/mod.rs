//! Quantized graphs with random weights, for testing and measuring backends.

mod decoder;
mod net;

pub use decoder::Decoder;
pub use net::{Case, Codes, Net};
