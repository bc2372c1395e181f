//! Finds the nodes that one kernel computes together.

use std::collections::HashMap;

use ptero_attention::{Entries, Step};

use crate::code::Encoding;
use crate::net::{Net, Node, Op};
use crate::ops::attention::Attention;
use crate::ops::elementwise::Combine;
use crate::ops::linear::MAX_PROJECTIONS;
use crate::ops::product::Factors;
use crate::ops::rowwise::Softmax;
use crate::simd::lanes::Term;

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
    pub mask: Option<usize>,
    /// The keys' two parts, then the values'. Without a cache, the first of each is missing.
    pub parts: [Option<usize>; 4],
    /// The table that the scores go through before the mask.
    pub cap_table: Option<usize>,
}

/// The addition of a constant row to a product, which the product's step computes too.
#[derive(Clone, Copy)]
pub struct FusedBias {
    pub sum: usize,
    pub bias: usize,
    pub addition: ([Term<f32>; 2], Encoding),
}

/// Each node's role, and the bias of each product that has one.
pub fn roles(net: &Net) -> (Vec<Role>, HashMap<usize, FusedBias>) {
    let mut uses = vec![0_usize; net.nodes.len()];
    let reads = net.nodes.iter().flat_map(|node| &node.inputs);
    reads.chain(&net.outputs).for_each(|&id| uses[id] += 1);

    let mut roles: Vec<Role> = net.nodes.iter().map(|_| Role::Alone).collect();
    let mut biases = HashMap::new();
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
        if let Some(fused) = bias(net, id).filter(|_| uses[node.inputs[0]] == 1) {
            biases.insert(node.inputs[0], fused);
            roles[id] = Role::Absorbed;
        }
        // An inner node has no other reader, and is not the result of another fusion.
        let is_inner = |id: usize| uses[id] == 1 && matches!(roles[id], Role::Alone);
        if let Some((fused, absorbed)) = attention(net, id, &is_inner) {
            absorbed
                .into_iter()
                .for_each(|id| roles[id] = Role::Absorbed);
            roles[id] = Role::Attention(Box::new(fused));
        }
    }
    (roles, biases)
}

/// A single row keeps its own step for the bias, as memory alone sets the pace of its product.
fn bias(net: &Net, sum: usize) -> Option<FusedBias> {
    let node = &net.nodes[sum];
    let (Op::Add, &[product, bias]) = (&node.op, &node.inputs[..]) else {
        return None;
    };
    let [product, row] = [product, bias].map(|id| &net.nodes[id]);
    let fits = matches!(product.op, Op::Linear | Op::Conv2d { .. })
        && matches!(row.op, Op::Constant { .. })
        && product.shape == node.shape
        && row.shape.last() == Some(&row.len())
        && row.len() == node.width()
        && row.len() < node.len();
    let combine = Combine::add(product.encoding(), row.encoding(), 1.0, node.encoding());
    let addition = combine.as_addition().filter(|_| fits)?;
    Some(FusedBias {
        sum,
        bias,
        addition,
    })
}

/// What node `id` is, as far as attention goes.
fn step(net: &Net, id: usize) -> Option<Step<usize>> {
    let node = &net.nodes[id];
    if let (&Op::Concat { axis }, &[first, second]) = (&node.op, &node.inputs[..]) {
        return Some(Step::Concat(first, second, node.shape.len() - 1 - axis));
    }
    match node.inputs[..] {
        [a, b] if node.op == Op::MatMul => Some(Step::MatMul(a, b)),
        [a, b] if node.op == Op::Add => Some(Step::Add(a, b)),
        [x] if node.op == Op::Softmax => Some(Step::Softmax(x)),
        [x, _] if node.op == Op::LookUp => Some(Step::Map(x)),
        _ => None,
    }
}

/// The kernel for the attention that ends at `mixed`, and the nodes that it makes needless.
fn attention(
    net: &Net,
    mixed: usize,
    is_inner: &dyn Fn(usize) -> bool,
) -> Option<(FusedAttention, Vec<usize>)> {
    let found = ptero_attention::Attention::ending_at(mixed, |id| step(net, id))?;
    let logits = net.nodes[found.softmax].inputs[0];
    let unmasked = found.mask.map_or(logits, |it| it.scores);
    let cap = Some(unmasked).filter(|&id| id != found.scores);
    let steps = [cap, found.mask.map(|it| it.sum), Some(found.softmax)];
    let chain = Vec::from_iter(steps.into_iter().flatten());
    let mut absorbed = [&[found.scores], &chain[..]].concat();
    let [queries, keys, values, scores, capped, masked, weights] = [
        found.queries,
        found.keys.all,
        found.values.all,
        found.scores,
        unmasked,
        logits,
        found.softmax,
    ]
    .map(|id| &net.nodes[id]);

    let rank = scores.shape.len();
    let (tokens, slots) = (scores.shape[rank - 2], scores.width());
    let mask = found.mask.map(|it| &net.nodes[it.mask]);
    let has_a_row_a_token =
        |mask: &Node| mask.len() == tokens * slots && mask.shape.ends_with(&[tokens, slots]);
    let fits = found.chain == chain
        && absorbed.iter().all(|&id| is_inner(id))
        && masked.shape == scores.shape
        && mask.is_none_or(has_a_row_a_token)
        && keys.shape[..rank - 2] == values.shape[..rank - 2]
        && keys.len() > 0
        // Only then do slots with no weight add nothing to a coarse sum.
        && weights.encoding().zero == 0;
    if !fits {
        return None;
    }

    let (k, v) = (found.keys, found.values);
    let cache_slots = |entries: Entries<usize>, axis: usize| {
        let cache = entries.cache.filter(|_| is_inner(entries.all))?;
        Some(net.nodes[cache].shape[axis])
    };
    let (parts, cached) = match (cache_slots(k, rank - 1), cache_slots(v, rank - 2)) {
        (Some(cached), Some(same)) if cached == same => {
            absorbed.extend([k.all, v.all]);
            ([k.cache, Some(k.new), v.cache, Some(v.new)], cached)
        }
        _ => ([None, Some(k.all), None, Some(v.all)], 0),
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
        highest_score: capped.encoding().max,
        masking: mask
            .map(|it| Combine::add(capped.encoding(), it.encoding(), 1.0, masked.encoding())),
        softmax: Softmax::new(slots, masked.encoding(), weights.encoding()),
        mixing: factors(weights, values, &net.nodes[mixed]),
    };
    let fused = FusedAttention {
        kernel,
        queries: found.queries,
        mask: found.mask.map(|it| it.mask),
        parts,
        cap_table: cap.map(|_| capped.inputs[1]),
    };
    Some((fused, absorbed))
}
