//! Finds the nodes that one kernel computes together.

use std::collections::HashMap;

use crate::net::{Net, Node, Op};
use crate::ops::attention::Attention;
use crate::ops::elementwise::Combine;
use crate::ops::linear::MAX_PROJECTIONS;
use crate::ops::product::Factors;
use crate::ops::rowwise::Softmax;

/// A node's part in a fusion.
#[derive(Default)]
pub enum Role {
    #[default]
    Alone,
    /// Another node's step computes it, or makes it needless.
    Absorbed,
    /// The first of these linear nodes, which have the same input.
    Linears(Vec<usize>),
    /// The last product of an attention.
    Attention(Box<FusedAttention>),
}

pub struct FusedAttention {
    pub kernel: Attention,
    pub queries: usize,
    pub mask: usize,
    /// The keys' two parts, then the values'. Without a cache, the first of each is missing.
    pub parts: [Option<usize>; 4],
}

pub fn roles(net: &Net) -> Vec<Role> {
    let mut uses = vec![0_usize; net.nodes.len()];
    let reads = net.nodes.iter().flat_map(|node| &node.inputs);
    reads.chain(&net.outputs).for_each(|&id| uses[id] += 1);

    let mut roles: Vec<Role> = net.nodes.iter().map(|_| Role::Alone).collect();
    let mut first_linear_of = HashMap::new();
    for (id, node) in net
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| node.len() > 0)
    {
        if node.op == Op::Linear {
            match first_linear_of
                .get(&node.inputs[0])
                .map(|&first| &mut roles[first])
            {
                Some(Role::Linears(group)) if group.len() < MAX_PROJECTIONS => {
                    group.push(id);
                    roles[id] = Role::Absorbed;
                }
                _ => {
                    first_linear_of.insert(node.inputs[0], id);
                    roles[id] = Role::Linears(vec![id]);
                }
            }
        }
        // An inner node has no other reader, and is not the result of another fusion.
        let inner =
            |id: usize| (uses[id] == 1 && matches!(roles[id], Role::Alone)).then(|| &net.nodes[id]);
        if let Some((fused, absorbed)) = attention(net, node, &inner) {
            absorbed
                .into_iter()
                .for_each(|id| roles[id] = Role::Absorbed);
            roles[id] = Role::Attention(Box::new(fused));
        }
    }
    roles
}

/// Matches `matmul(softmax(matmul(queries, keys) + mask), values)`, and lists its inner nodes.
fn attention<'a>(
    net: &'a Net,
    mixed: &Node,
    inner: &dyn Fn(usize) -> Option<&'a Node>,
) -> Option<(FusedAttention, Vec<usize>)> {
    let inner_op = |id: usize, op: Op| inner(id).filter(|node| node.op == op);
    let (&Op::MatMul, &[weights_id, values_id]) = (&mixed.op, mixed.inputs.as_slice()) else {
        return None;
    };
    let weights = inner_op(weights_id, Op::Softmax)?;
    let masked = inner_op(weights.inputs[0], Op::Add)?;
    let side = (0..2).find(|&side| inner_op(masked.inputs[side], Op::MatMul).is_some())?;
    let (scores_id, mask_id) = (masked.inputs[side], masked.inputs[1 - side]);
    let (scores, mask) = (&net.nodes[scores_id], &net.nodes[mask_id]);
    let [queries, keys, values] =
        [scores.inputs[0], scores.inputs[1], values_id].map(|id| &net.nodes[id]);

    let rank = scores.shape.len();
    let (tokens, slots) = (scores.shape[rank - 2], scores.width());
    let fits = masked.shape == scores.shape
        && (mask.len(), mask.width()) == (tokens * slots, slots)
        && mask.shape.ends_with(&[tokens, slots])
        && keys.shape[..rank - 2] == values.shape[..rank - 2]
        && keys.len() > 0
        // Only then do slots with no weight add nothing to a coarse sum.
        && weights.encoding().zero == 0;
    if !fits {
        return None;
    }

    let mut absorbed = vec![weights_id, weights.inputs[0], scores_id];
    let halves = |id: usize, axis: usize| match *inner_op(id, Op::Concat { axis })?.inputs {
        [cache, new] => Some((cache, new, net.nodes[cache].shape[axis])),
        _ => None,
    };
    let (parts, cached) = match (
        halves(scores.inputs[1], rank - 1),
        halves(values_id, rank - 2),
    ) {
        (Some(k), Some(v)) if k.2 == v.2 => {
            absorbed.extend([scores.inputs[1], values_id]);
            ([k.0, k.1, v.0, v.1].map(Some), k.2)
        }
        _ => ([None, Some(scores.inputs[1]), None, Some(values_id)], 0),
    };
    let factors = |left: &Node, right: &Node, to: &Node| Factors {
        left: left.encoding(),
        right: right.encoding(),
        to: to.encoding(),
    };
    let batches = |node: &Node| node.shape[..rank - 2].iter().product::<usize>();
    let kernel = Attention {
        heads: batches(queries) / batches(keys),
        tokens,
        key_width: queries.width(),
        value_width: values.width(),
        slots: [cached, slots - cached],
        scores: factors(queries, keys, scores),
        masking: Combine::add(scores.encoding(), mask.encoding(), 1.0, masked.encoding()),
        softmax: Softmax::new(slots, masked.encoding(), weights.encoding()),
        mixing: factors(weights, values, mixed),
    };
    let fused = FusedAttention {
        kernel,
        queries: scores.inputs[0],
        mask: mask_id,
        parts,
    };
    Some((fused, absorbed))
}
