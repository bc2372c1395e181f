//! The values of an attention mask, which is added to the scores.

use ptero_exir::Encoding;
use ptero_quantizer::{Override, Width};
use ptero_runner_llama::Role;

use crate::network::Network;

/// What the runner's mask adds to a hidden score in a quantized graph.
pub const HIDDEN_IN_CODES: f32 = -255.0;
/// Hides a score of any size, for the float reference.
pub const HIDDEN_EXACTLY: f32 = -1e30;

/// The encoding in which ExecuTorch's runners write the mask.
const ENCODING: Encoding = Encoding {
    scale: -HIDDEN_IN_CODES / 65535.0,
    zero_point: 65535,
};

/// Gives each mask of `network` the encoding that runners write.
pub fn overrides(network: &Network) -> Vec<Override> {
    let masks = network
        .inputs()
        .filter(|it| matches!(it.0, Role::Mask { .. }));
    let name = |(_, id)| &network.graph()[id].name;
    Vec::from_iter(
        masks
            .map(name)
            .map(|name| Override::encoding(name, Width::U16, ENCODING)),
    )
}
