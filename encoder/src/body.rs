//! What an encoder's layers must provide.

use ptero_pipeline::{Error, Network, Sizes};
use ptero_quantizer::decoder::FirstToken;
use ptero_quantizer::{Override, Width};

/// The layers of an encoder.
pub trait Body: Sync {
    /// The float network for calls of so many `tokens`. It has the inputs that
    /// [`EncoderBatch`](ptero_runner_llama::EncoderBatch) fills, and gives
    /// [`Role::Hidden`](ptero_pipeline::Role::Hidden).
    fn network(&self, tokens: usize) -> Result<Network, Error>;

    /// The sizes that give the network that shape.
    fn sizes(&self, tokens: usize) -> Sizes;

    /// Exceptions for its nodes, by which keys and values get the width `cache`.
    fn overrides(&self, cache: Width) -> Vec<Override>;

    /// Where texts start, if their first row may have massive activations.
    fn first_token(&self, _network: &Network) -> Option<FirstToken> {
        None
    }
}
