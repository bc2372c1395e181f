//! The attentions whose operands the quantizer may change.

use ptero_exir::{Attention, Entries, NodeId, Op};

use crate::uses::Uses;

/// Those of which nothing else sees the scores or the probabilities.
pub(crate) fn find_attention(uses: &Uses) -> Vec<Attention> {
    let is_sealed = |attention: &Attention| {
        let mut inner = attention.chain.iter().chain([&attention.scores]);
        inner.all(|&id| uses.only_user(id).is_some())
    };
    uses.graph.attentions().filter(is_sealed).collect()
}

/// The new keys or values behind `all`, if only this attention and the caller's cache see them.
pub(crate) fn new_entries(uses: &Uses, entries: Entries) -> Option<NodeId> {
    uses.only_user(entries.all)?;
    let is_own = |cache| {
        // The new entries are an output too, which the caller feeds back as the cache.
        uses.graph[cache].op == Op::Input
            && uses.only_user(cache).is_some()
            && uses.users(entries.new) == [entries.all]
    };
    entries.cache.is_none_or(is_own).then_some(entries.new)
}
