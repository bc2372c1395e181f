//! Tells the roles of a method's arguments from their order, for files that do not state them.

use ptero_runtime::schema::Tensor;

use super::contract::is_index;
use crate::{MethodRoles, Role};

/// ExecuTorch's order: tokens, one or two masks, positions, all keys, all values. Its files with a
/// cache for each head count each head as a layer. `window` is the file's `get_sliding_window`.
pub(super) fn roles(
    name: &str,
    inputs: &[Tensor],
    outputs: &[Tensor],
    window: Option<usize>,
) -> Result<MethodRoles, String> {
    let ([_, rest @ ..], [_, new @ ..]) = (inputs, outputs) else {
        return Err("it has no inputs or no outputs".into());
    };
    let is_mask = |tensor: &&Tensor| tensor.shape == rest[0].shape && !is_index(tensor);
    let masks = rest.iter().take(2).take_while(is_mask).count();
    if masks == 2 && window.is_none() {
        return Err("it takes two masks but has no `get_sliding_window`".into());
    }
    let keys = (0..new.len() / 2).map(|layer| Role::Keys {
        layer,
        window: None,
    });
    let caches = keys.chain((0..new.len() / 2).map(|layer| Role::Values {
        layer,
        window: None,
    }));
    let masks = [None, window].into_iter().take(masks);
    let all_inputs = [Role::Tokens]
        .into_iter()
        .chain(masks.map(|window| Role::Mask { window }))
        .chain([Role::Positions])
        .chain(caches.clone());
    Ok(MethodRoles::new(
        name,
        all_inputs.take(inputs.len()).collect(),
        [Role::Logits].into_iter().chain(caches).collect(),
    ))
}
