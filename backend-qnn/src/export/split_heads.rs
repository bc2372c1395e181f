//! A pass that computes attention one group of heads at a time. It changes no value.

use std::ops::Range;

use ptero_exir::{Attention, Builder, Error, Graph, NodeId, Op};

const HEADS: usize = 1;

/// Rewrites each attention as a concatenation over the groups of its values. The nodes that it
/// replaces stay behind, unread.
pub fn split_heads(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let attention = graph.attention(id).filter(|it| can_split(graph, it));
        let Some(attention) = attention else {
            return builder.copy(node, inputs);
        };
        let (heads, groups) = (node.ty.shape[HEADS], heads_of(graph, attention.values.all));
        let mut parts = Vec::new();
        for group in 0..groups {
            let mut piece = Piece {
                graph,
                builder,
                group,
                heads: group * heads / groups..(group + 1) * heads / groups,
            };
            parts.push(piece.attention(&attention)?);
        }
        builder.concat(&node.name, &parts, HEADS)
    })
}

fn heads_of(graph: &Graph, id: NodeId) -> usize {
    graph[id].ty.shape.iter().rev().nth(2).copied().unwrap_or(1)
}

fn can_split(graph: &Graph, attention: &Attention) -> bool {
    let (shape, groups) = (
        |id| &graph[id].ty.shape,
        heads_of(graph, attention.values.all),
    );
    shape(attention.mixed).len() == 4
        && shape(attention.softmax) == shape(attention.scores)
        && groups == heads_of(graph, attention.keys.all)
        && groups > 1
}

/// Some heads of one group.
struct Piece<'a> {
    /// The old graph. Its nodes have the same names in the new one.
    graph: &'a Graph,
    builder: &'a mut Builder,
    group: usize,
    heads: Range<usize>,
}

impl Piece<'_> {
    fn attention(&mut self, whole: &Attention) -> Result<NodeId, Error> {
        let queries = self.share(whole.queries, self.heads.clone())?;
        let keys = self.entries(whole.keys.all, whole.keys.cache, whole.keys.new)?;
        let mut x = self.like(whole.scores, &[queries, keys])?;
        for &id in &whole.chain {
            let mut operands = vec![x];
            if let Some(mask) = whole.mask.filter(|mask| mask.sum == id) {
                operands.push(self.share(mask.mask, self.heads.clone())?);
            }
            x = self.like(id, &operands)?;
        }
        let values = self.entries(whole.values.all, whole.values.cache, whole.values.new)?;
        self.like(whole.mixed, &[x, values])
    }

    /// A cache is cut before it is joined, so that the whole is never made.
    fn entries(
        &mut self,
        all: NodeId,
        cache: Option<NodeId>,
        new: NodeId,
    ) -> Result<NodeId, Error> {
        let group = self.group..self.group + 1;
        match cache.filter(|&cache| self.graph[cache].op == Op::Input) {
            Some(cache) => {
                let parts = [self.share(cache, group.clone())?, self.share(new, group)?];
                self.like(all, &parts)
            }
            None => self.share(all, group),
        }
    }

    /// These heads of a value, unless it has one for all.
    fn share(&mut self, id: NodeId, heads: Range<usize>) -> Result<NodeId, Error> {
        let (node, new) = (&self.graph[id], self.builder.graph());
        let name = format!("{}.heads{}to{}", node.name, heads.start, heads.end);
        let whole = new.find(&node.name).expect("a rewrite keeps every name");
        match new.find(&name) {
            _ if heads_of(self.graph, id) == 1 => Ok(whole),
            Some(known) => Ok(known),
            None => (self.builder).slice(&name, whole, node.ty.shape.len() - 3, heads),
        }
    }

    /// The node `id` again, on this piece's operands.
    fn like(&mut self, id: NodeId, operands: &[NodeId]) -> Result<NodeId, Error> {
        let (node, builder) = (&self.graph[id], &mut *self.builder);
        let name = format!("{}.group{}", node.name, self.group);
        match (builder.graph().find(&name), self.graph.composite(id)) {
            (Some(known), _) => Ok(known),
            (None, Some(composite)) => {
                builder.composite(&name, composite, operands[0], node.ty.element)
            }
            (None, None) => builder.apply_as(&name, node.op.clone(), operands, node.ty.element),
        }
    }
}
