//! Reads what ExecuTorch's files leave unsaid: the roles of a method's arguments, which follow
//! from their order, and the true types of their tensors.

use ptero_runtime::schema::Tensor;
use ptero_runtime::{Program, ScalarType};

use super::contract::positive;
use super::signature::is_index;
use crate::{MethodRoles, Role};

/// ExecuTorch's order: tokens, one or two masks, positions, all keys, all values. Its files with a
/// cache for each head count each head as a layer. `window` is the file's `get_sliding_window`.
pub(super) fn roles(
    name: &str,
    inputs: &[Tensor],
    outputs: &[Tensor],
    window: Option<usize>,
) -> Result<MethodRoles, String> {
    let ([first, rest @ ..], [_, new @ ..]) = (inputs, outputs) else {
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
    // A multimodal model's decoder takes embeddings in place of tokens.
    let takes_rows = !is_index(first) && first.shape.len() == 3 && masks.len() > 0;
    let first = if takes_rows {
        Role::PictureRows
    } else {
        Role::Tokens
    };
    let all_inputs = [first]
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

/// Before ExecuTorch 1.4 every file declares f32, and only its metadata says otherwise. Gives the
/// tensors of such a file the types of their bytes, and says whether it is one.
pub(super) fn declare_integers(
    program: &Program,
    inputs: &mut [Tensor],
    outputs: &mut [Tensor],
) -> bool {
    let (Some(mask), Some(entry)) = (inputs.get(1), outputs.get(1)) else {
        return false;
    };
    let kv_bits = positive(program, "get_kv_io_bit_width");
    // The oldest have none of that, but a mask and caches of rank 3.
    let is_old = mask.shape.len() == 3 || entry.shape.len() == 3;
    if entry.scalar_type != ScalarType::F32 || !kv_bits.map_or(is_old, |bits| bits != 32) {
        return false;
    }
    let first_cache = inputs.iter().rposition(is_index).filter(|&at| at > 0);
    let (own, caches) = inputs.split_at_mut(first_cache.unwrap_or(inputs.len()));
    let (logits, entries) = outputs.split_at_mut(1);
    let narrow = match kv_bits {
        Some(16) => ScalarType::U16,
        _ => ScalarType::U8,
    };
    let wide = own.iter_mut().chain(logits).map(|it| (it, ScalarType::U16));
    for (tensor, integer) in wide.chain(caches.iter_mut().chain(entries).map(|it| (it, narrow))) {
        if tensor.scalar_type == ScalarType::F32 {
            tensor.scalar_type = integer;
        }
    }
    true
}
