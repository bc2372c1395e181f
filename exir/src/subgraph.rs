//! Parts of a graph as graphs of their own.

use std::collections::{BTreeSet, HashMap};

use crate::{Builder, Error, Graph, NodeId, Op};

impl Graph {
    /// `roots` and every node that they depend on.
    pub(crate) fn ancestors(&self, roots: &[NodeId]) -> BTreeSet<NodeId> {
        let mut found = BTreeSet::new();
        let mut pending = roots.to_vec();
        while let Some(id) = pending.pop() {
            if found.insert(id) {
                pending.extend(&self[id].inputs);
            }
        }
        found
    }

    /// A graph of `members`, under their own names. What they read from outside is copied if it
    /// is a constant, and otherwise becomes an input.
    pub(crate) fn subgraph(
        &self,
        members: &BTreeSet<NodeId>,
        outputs: &[NodeId],
    ) -> Result<Self, Error> {
        let mut needed = members.clone();
        needed.extend(members.iter().flat_map(|&id| &self[id].inputs));
        let mut builder = Builder::new(self.name());
        let mut new_ids = HashMap::new();
        for id in needed {
            let node = &self[id];
            let new_id = if members.contains(&id) || node.constant().is_some() {
                let inputs: Vec<NodeId> = node.inputs.iter().map(|input| new_ids[input]).collect();
                builder.copy(node, &inputs)?
            } else {
                builder.typed(&node.name, Op::Input, &[], node.ty.clone())?
            };
            new_ids.insert(id, new_id);
        }
        builder.finish(
            &outputs
                .iter()
                .map(|output| new_ids[output])
                .collect::<Vec<_>>(),
        )
    }
}
