//! Takes the caches out of a decoder.

use std::collections::HashMap;

use ptero_exir::{Builder, Op, passes};
use ptero_problem::problem;
use ptero_runner_llama::Role;

use super::{BlockKind, Network};
use crate::error::Error;

impl Network {
    /// The network `name` that reads whole texts, from one whose caches have no slots. It has only
    /// the first result, under `role`, which every call wants.
    pub fn without_caches(&self, name: &str, role: Role) -> Result<Self, Error> {
        let refusal = || {
            Error::Mismatch(problem!(
                "the network `",
                &self.name,
                "` keeps other state than empty caches"
            ))
        };
        let caches = Vec::from_iter(self.inputs().filter(|it| it.0.is_cache()).map(|it| it.1));
        let mut g = Builder::new(self.graph.name());
        let mut copies = HashMap::new();
        for (id, node) in self.graph.nodes().filter(|it| !caches.contains(&it.0)) {
            let inputs =
                Vec::from_iter(node.inputs.iter().filter_map(|it| copies.get(it).copied()));
            let copy = match (&node.op, &inputs[..]) {
                _ if inputs.len() == node.inputs.len() => g.copy(node, &inputs)?,
                (Op::Concat { .. }, &[new]) if g.graph()[new].ty == node.ty => new,
                _ => return Err(refusal()),
            };
            copies.insert(id, copy);
        }
        let result = self.results().next().ok_or_else(refusal)?;
        let graph = passes::remove_dead_code(&g.finish(&[copies[&result]])?)?;
        let mut network = self.described(graph, vec![role]);
        network.name = name.into();
        network.inputs.retain(|it| !it.is_cache());
        for head in network
            .blocks
            .iter_mut()
            .filter(|it| it.kind == BlockKind::Head)
        {
            head.kind = BlockKind::Dense;
        }
        Ok(network)
    }
}
