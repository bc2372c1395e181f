//! A pass that computes attention in pieces that fit on-chip memory. It changes no value.

use std::ops::Range;

use ptero_exir::{Attention, Builder, Entries, Error, Graph, NodeId, Op};

use super::take_turns::wait_for;

const HEADS: usize = 1;
const ROWS: usize = 2;
/// The compiler spills once the scores of one piece take more than this share of VTCM.
const VTCM_PER_SCORES: u64 = 16;
/// With this much, the scores of one whole head may take twice that share, and two pieces overlap.
const ROOMY_VTCM_BYTES: u64 = 8 << 20;
/// The weights of a model with wider attention leave no such room.
const MOST_ROOMY_WIDTH: usize = 2048;
/// Pieces take turns once the scores of all of them take more than this share of VTCM.
const VTCM_PER_ALL_SCORES: u64 = 4;
/// The mask, attention's result and the widest input of a weight may take this share of VTCM.
const MOST_HELD_SHARE: f64 = 7.0 / 16.0;
/// The NPU works on tiles of this many rows.
pub(super) const ROW_TILE: usize = 8;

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
        let (heads, rows) = (node.ty.shape[HEADS], node.ty.shape[ROWS]);
        let group_heads = heads / heads_of(graph, attention.values.all);
        let score_bytes = graph[attention.softmax].ty.byte_size();
        let row_bytes = score_bytes / (heads * rows) as u64;
        let fitting_rows = (vtcm_bytes / VTCM_PER_SCORES / row_bytes) as usize;
        let width = heads * node.ty.shape[ROWS + 1];
        let mask_bytes = attention.mask.map_or(0, |it| graph[it.mask].ty.byte_size());
        let held_bytes = mask_bytes + node.ty.byte_size() + widest_bytes;
        let is_crowded = held_bytes as f64 > MOST_HELD_SHARE * vtcm_bytes as f64;
        let is_roomy = vtcm_bytes >= ROOMY_VTCM_BYTES && width <= MOST_ROOMY_WIDTH && !is_crowded;
        layer += 1;
        let most_heads = if single_heads { 1 } else { group_heads };
        let (head_step, row_step) = match steps(most_heads, rows, fitting_rows) {
            (1, _) if is_roomy && rows <= 2 * fitting_rows => (1, rows),
            steps => steps,
        };
        if (head_step, row_step) == (heads, rows) {
            return builder.copy(node, inputs);
        }
        let (mut parts, mut pieces) = (Vec::new(), Vec::new());
        let takes_turns = score_bytes > vtcm_bytes / VTCM_PER_ALL_SCORES;
        let at_once = if is_roomy { 2 } else { 1 };
        for head in (0..heads).step_by(head_step) {
            let first = pieces.len();
            for row in (0..rows).step_by(row_step) {
                let mut piece = Piece {
                    graph,
                    builder,
                    group: head / group_heads,
                    heads: head..head + head_step,
                    rows: row..rows.min(row + row_step),
                    own_mask: is_crowded.then_some(layer),
                };
                let earlier = pieces.len().checked_sub(at_once).filter(|_| takes_turns);
                pieces.push(piece.attention(&attention, earlier.map(|it| pieces[it]))?);
            }
            parts.push(match &pieces[first..] {
                &[whole] => whole,
                bands => builder.concat(&format!("{}.head{head}", node.name), bands, ROWS)?,
            });
        }
        builder.concat(&node.name, &parts, HEADS)
    })
}

/// The heads and the rows of a piece, if the scores of `fitting_rows` rows fit together.
fn steps(group_heads: usize, rows: usize, fitting_rows: usize) -> (usize, usize) {
    let fits = |heads: &usize| group_heads.is_multiple_of(*heads) && heads * rows <= fitting_rows;
    match (1..=group_heads).rfind(fits) {
        Some(heads) => (heads, rows),
        None => {
            let bands = rows.div_ceil((fitting_rows / ROW_TILE).max(1) * ROW_TILE);
            (1, rows.div_ceil(bands).next_multiple_of(ROW_TILE).min(rows))
        }
    }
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
        let operands = [queries, self.entries(whole.keys)?];
        let mut x = self.again(whole.scores, &label, &operands)?;
        for &id in &whole.chain {
            let mut operands = vec![x];
            if let Some(mask) = whole.mask.filter(|mask| mask.sum == id) {
                operands.push(self.mask(mask.mask)?);
            }
            x = self.again(id, &label, &operands)?;
        }
        let values = self.entries(whole.values)?;
        self.again(whole.mixed, &label, &[x, values])
    }

    /// The group's keys or values. A cache is cut before it is joined, so the whole is never made.
    fn entries(&mut self, entries: Entries) -> Result<NodeId, Error> {
        let group = self.group;
        let mut of_group = |id| self.cut(self.renewed(id), HEADS, group..group + 1);
        match entries.cache {
            Some(cache) => {
                let parts = [of_group(cache)?, of_group(entries.new)?];
                self.again(entries.all, &format!("group{group}"), &parts)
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
