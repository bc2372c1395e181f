//! The attentions whose operands the quantizer may change.

use std::collections::BTreeMap;

use ptero_exir::{Attention, Entries, NodeId, Op};

use crate::uses::Uses;

/// Keys or values, with every attention that reads them. Layers that share a cache are in one.
pub(crate) struct Readers {
    /// The new entries.
    pub new: NodeId,
    pub attentions: Vec<Attention>,
}

/// The keys or values, as `entries` picks, that only attentions and the caller's cache see.
pub(crate) fn find_readers(uses: &Uses, entries: fn(&Attention) -> Entries) -> Vec<Readers> {
    // Nothing else may see the scores or the probabilities.
    let is_sealed = |attention: &Attention| {
        let mut inner = attention.chain.iter().chain([&attention.scores]);
        inner.all(|&id| uses.only_user(id).is_some())
    };
    let mut by_entries: BTreeMap<NodeId, Vec<Attention>> = BTreeMap::new();
    for attention in uses.graph.attentions().filter(is_sealed) {
        let readers = by_entries.entry(entries(&attention).new).or_default();
        readers.push(attention);
    }
    by_entries
        .into_iter()
        .filter(|(_, all)| are_private(uses, &Vec::from_iter(all.iter().map(entries))))
        .map(|(new, attentions)| Readers { new, attentions })
        .collect()
}

/// Whether nothing reads the parts of `all`, which have the same new entries, but their products.
fn are_private(uses: &Uses, all: &[Entries]) -> bool {
    let joined = Vec::from_iter(all.iter().map(|it| it.all));
    let is_own = |entries: &Entries| {
        // The new entries are an output too, which the caller feeds back as the cache.
        let is_own_cache = |cache| {
            uses.graph[cache].op == Op::Input
                && !uses.graph.outputs().contains(&cache)
                && uses.users(cache) == joined
                && uses.users(entries.new) == joined
        };
        uses.only_user(entries.all).is_some() && entries.cache.is_none_or(is_own_cache)
    };
    all.iter().all(is_own)
}
