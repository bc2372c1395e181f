//! What an encoder's layers must provide.

use ptero_pipeline::{Error, Network, Sizes};
use ptero_quantizer::decoder::FirstToken;

/// The layers of an encoder.
pub trait Body: Sync {
    /// The float network for calls of so many `tokens`. It has the inputs that
    /// [`EncoderBatch`](ptero_runner_llama::EncoderBatch) fills, and gives
    /// [`Role::Hidden`](ptero_pipeline::Role::Hidden).
    fn network(&self, tokens: usize) -> Result<Network, Error>;

    /// The sizes that give the network that shape.
    fn sizes(&self, tokens: usize) -> Sizes;

    /// Patterns for the nodes that hold keys and values, which get the width of a recipe's cache.
    fn keys_and_values(&self) -> Vec<String>;

    /// Patterns for the nodes that need 16 bits in every recipe.
    fn wide_nodes(&self) -> Vec<String>;

    /// Where texts start, if their first row may have massive activations.
    fn first_token(&self, _network: &Network) -> Option<FirstToken> {
        None
    }
}
