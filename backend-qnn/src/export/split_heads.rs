//! A pass that computes attention in pieces that fit on-chip memory. It changes no value.

use std::ops::Range;

use ptero_exir::{Attention, Builder, Entries, Error, Graph, NodeId, Op};

use super::schedule::{HEADS, ROWS, Schedule, heads_of};
use super::take_turns::{wait_for, wait_for_end};

/// Rewrites each attention as a concatenation of pieces: one for each group of heads, or fewer
/// heads and then fewer rows at a time where the scores are large. The nodes that it replaces stay
/// behind, unread. With `single_heads`, no piece has more than one head.
pub fn split_heads(graph: &Graph, vtcm_bytes: u64, single_heads: bool) -> Result<Graph, Error> {
    let linears = graph.nodes().filter(|(_, node)| node.op == Op::Linear);
    let input_bytes = linears.map(|(_, node)| graph[node.inputs[0]].ty.byte_size());
    let (widest_bytes, mut layer) = (input_bytes.max().unwrap_or(0), 0);
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let Some(attention) = graph.attention(id).filter(|it| can_split(graph, it)) else {
            return builder.copy(node, inputs);
        };
        layer += 1;
        let plan = Schedule::of(graph, &attention, vtcm_bytes, widest_bytes, single_heads);
        if plan.pieces.len() == 1 {
            return builder.copy(node, inputs);
        }
        let mut done: Vec<(usize, NodeId)> = Vec::new();
        for (heads, rows) in plan.pieces {
            let first_head = heads.start;
            let mut piece = Piece {
                graph,
                builder,
                group: first_head / plan.group_heads,
                heads,
                rows,
                own_mask: plan.has_own_mask.then_some(layer),
                caches_wait: plan.caches_wait,
            };
            let earlier = plan.at_once.and_then(|it| done.len().checked_sub(it));
            let result = piece.attention(&attention, earlier.map(|it| done[it].1))?;
            done.push((first_head, result));
        }
        done.sort_by_key(|&(head, _)| head);
        let mut parts = Vec::new();
        for bands in done.chunk_by(|a, b| a.0 == b.0) {
            let name = format!("{}.head{}", node.name, bands[0].0);
            parts.push(match &Vec::from_iter(bands.iter().map(|it| it.1))[..] {
                &[whole] => whole,
                bands => builder.concat(&name, bands, ROWS)?,
            });
        }
        builder.concat(&node.name, &parts, HEADS)
    })
}

fn can_split(graph: &Graph, attention: &Attention) -> bool {
    let (shape, groups) = (
        |id| &graph[id].ty.shape,
        heads_of(graph, attention.values.all),
    );
    shape(attention.mixed).len() == 4
        && shape(attention.softmax) == shape(attention.scores)
        && groups == heads_of(graph, attention.keys.all)
        && graph[attention.softmax].ty.element_count() > 0
}

/// Some rows of some heads of one group.
struct Piece<'a> {
    /// The old graph. Its nodes have the same names in the new one.
    graph: &'a Graph,
    builder: &'a mut Builder,
    group: usize,
    heads: Range<usize>,
    rows: Range<usize>,
    /// The layer's number, if it is to read the mask from main memory itself.
    own_mask: Option<usize>,
    caches_wait: bool,
}

impl Piece<'_> {
    fn attention(&mut self, whole: &Attention, after: Option<NodeId>) -> Result<NodeId, Error> {
        let label = format!("head{}.row{}", self.heads.start, self.rows.start);
        let mut queries = self.share(whole.queries)?;
        // The compiler would otherwise start many pieces at once.
        if let Some(earlier) = after
            && self.builder.shape(earlier) == self.builder.shape(queries)
        {
            queries = wait_for(self.builder, earlier, queries)?;
        }
        // The first group waits for the layer's queries, and each later one for the group before.
        let ready = after.map_or(self.renewed(whole.queries), |_| queries);
        let ready = self.caches_wait.then_some(ready);
        let operands = [queries, self.entries(whole.keys, ready)?];
        let mut x = self.again(whole.scores, &label, &operands)?;
        for &id in &whole.chain {
            let mut operands = vec![x];
            if let Some(mask) = whole.mask.filter(|mask| mask.sum == id) {
                operands.push(self.mask(mask.mask)?);
            }
            x = self.again(id, &label, &operands)?;
        }
        let values = self.entries(whole.values, ready)?;
        self.again(whole.mixed, &label, &[x, values])
    }

    /// The group's keys or values. A cache is cut before it is joined, so the whole is never made.
    fn entries(&mut self, entries: Entries, after: Option<NodeId>) -> Result<NodeId, Error> {
        let group = self.group;
        let label = format!("group{group}");
        let name = format!("{}.{label}", self.graph[entries.all].name);
        if let Some(known) = self.builder.graph().find(&name) {
            return Ok(known);
        }
        let mut of_group = |id| self.cut(self.renewed(id), HEADS, group..group + 1);
        match entries.cache {
            Some(cache) => {
                let mut parts = [of_group(cache)?, of_group(entries.new)?];
                if let Some(earlier) = after {
                    parts[0] = wait_for_end(self.builder, &name, earlier, parts[0])?;
                }
                self.again(entries.all, &label, &parts)
            }
            None => of_group(entries.all),
        }
    }

    /// The compiler merges equal steps, and so would hold one mask on chip from the first layer to
    /// the last. To have its own, each layer cuts the rows at another place and joins them again.
    fn mask(&mut self, id: NodeId) -> Result<NodeId, Error> {
        let has_rows = self.graph[id].ty.shape.len() == 4 && self.graph[id].ty.shape[ROWS] > 1;
        let Range { start, end } = self.rows;
        let Some(layer) = self.own_mask.filter(|_| has_rows && end - start > 1) else {
            return self.share(id);
        };
        let heads = self.cut(self.renewed(id), HEADS, self.heads.clone())?;
        let seam = start + 1 + layer % (end - start - 1);
        let name = format!(
            "{}.rows{start}to{seam}to{end}",
            self.builder.graph()[heads].name
        );
        if let Some(known) = self.builder.graph().find(&name) {
            return Ok(known);
        }
        let parts = [
            self.cut(heads, ROWS, start..seam)?,
            self.cut(heads, ROWS, seam..end)?,
        ];
        self.builder.concat(&name, &parts, ROWS)
    }

    /// The piece's heads and rows of the queries or the mask.
    fn share(&mut self, id: NodeId) -> Result<NodeId, Error> {
        let heads = self.cut(self.renewed(id), HEADS, self.heads.clone())?;
        self.cut(heads, ROWS, self.rows.clone())
    }

    fn renewed(&self, id: NodeId) -> NodeId {
        let found = self.builder.graph().find(&self.graph[id].name);
        found.expect("a rewrite keeps every name")
    }

    /// A range of an axis out of four, unless the value is broadcast along it.
    fn cut(&mut self, id: NodeId, axis: usize, range: Range<usize>) -> Result<NodeId, Error> {
        let (graph, shape) = (self.builder.graph(), self.builder.shape(id));
        let own_axis = (axis + shape.len()).checked_sub(4);
        let Some(axis) = own_axis.filter(|&axis| shape[axis] > range.len()) else {
            return Ok(id);
        };
        let name = format!(
            "{}.axis{axis}.{}to{}",
            graph[id].name, range.start, range.end
        );
        (graph.find(&name)).map_or_else(|| self.builder.slice(&name, id, axis, range), Ok)
    }

    /// The node `id` of the old graph again, on other operands.
    fn again(&mut self, id: NodeId, label: &str, operands: &[NodeId]) -> Result<NodeId, Error> {
        let node = &self.graph[id];
        let name = format!("{}.{label}", node.name);
        match self.builder.graph().find(&name) {
            Some(known) => Ok(known),
            None => self
                .builder
                .apply_as(&name, node.op.clone(), operands, node.ty.element),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::sample::Sample;
    use crate::export::schedule::VTCM_PER_SCORES;

    #[test]
    fn pieces_of_any_size_give_the_same_values() {
        let source = "graph forward {
          q = input : f32[1, 6, 20, 4]
          cache = input : f32[1, 2, 4, 12]
          new = input : f32[1, 2, 4, 20]
          v = input : f32[1, 2, 32, 4]
          mask = input : f32[1, 1, 20, 32]
          k = concat(cache, new) axis=3 : f32[1, 2, 4, 32]
          scores = matmul(q, k) : f32[1, 6, 20, 32]
          capped = soft_cap(scores) cap=2 : f32[1, 6, 20, 32]
          sum = add(capped, mask) : f32[1, 6, 20, 32]
          weights = softmax(sum) : f32[1, 6, 20, 32]
          mixed = matmul(weights, v) : f32[1, 6, 20, 4]
          return mixed
        }";
        let sample = Sample::parse(source, |_, at| (at as f32 * 1.7).sin());
        let (whole, expected) = (&sample.graph, sample.output_of(&sample.graph));
        for (fitting_rows, pieces) in [(60, 2), (59, 6), (19, 12), (0, 18)] {
            let split = split_heads(whole, fitting_rows * 128 * VTCM_PER_SCORES, false).unwrap();
            assert_eq!(split.attentions().count(), pieces);
            let has_seams = split
                .nodes()
                .any(|(_, it)| it.name.starts_with("mask.rows"));
            assert_eq!(has_seams, fitting_rows == 0);
            let actual = sample.output_of(&split);
            assert!(
                actual
                    .iter()
                    .zip(&expected)
                    .all(|(a, b)| (a - b).abs() < 1e-6)
            );
        }
    }
}
