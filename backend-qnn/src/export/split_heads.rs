//! A pass that computes attention one group of heads at a time. It changes no value.

use ptero_exir::{Builder, Error, Graph, NodeId, Op};

const HEADS: usize = 1;

/// Rewrites each `matmul(softmax(..), values)` as a concatenation over the groups of `values`.
/// The nodes that it replaces stay behind, unread.
pub fn split_heads(graph: &Graph) -> Result<Graph, Error> {
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let is_attention = node.op == Op::MatMul
            && node.ty.shape.len() == 4
            && graph[node.inputs[0]].op == Op::Softmax;
        let groups = if is_attention {
            graph[node.inputs[1]].ty.shape[HEADS]
        } else {
            1
        };
        if groups == 1 {
            return builder.copy(node, inputs);
        }
        let mut parts = Vec::new();
        for index in 0..groups {
            let group = Group { index, groups };
            let operands = [group.of(builder, inputs[0])?, group.of(builder, inputs[1])?];
            parts.push(builder.apply_as(
                &group.name(&node.name),
                Op::MatMul,
                &operands,
                node.ty.element,
            )?);
        }
        builder.concat(&node.name, &parts, HEADS)
    })
}

#[derive(Clone, Copy)]
struct Group {
    index: usize,
    groups: usize,
}

impl Group {
    fn name(self, whole: &str) -> String {
        format!("{whole}.group{}of{}", self.index, self.groups)
    }

    /// This group's share of a value: computed from shares as far back as the query and the
    /// cache, and sliced from there.
    fn of(self, builder: &mut Builder, id: NodeId) -> Result<NodeId, Error> {
        let graph = builder.graph();
        let node = graph[id].clone();
        let (name, heads) = (self.name(&node.name), |id: NodeId| {
            graph[id].ty.shape.iter().rev().nth(2).copied().unwrap_or(1)
        });
        if let Some(known) = graph.find(&name) {
            return Ok(known);
        }
        if heads(id) == 1 {
            return Ok(id);
        }
        let divides = |id: &NodeId| heads(*id) == 1 || heads(*id) % self.groups == 0;
        let is_product = |id: &NodeId| graph[*id].op == Op::MatMul;
        let computes_by_group = node.ty.shape.len() == 4
            && node.inputs.iter().all(divides)
            && match node.op {
                Op::Softmax | Op::MatMul => true,
                Op::Binary(_) | Op::Convert => node.inputs.iter().any(is_product),
                Op::Concat { axis } => {
                    axis > HEADS && node.inputs.iter().any(|id| graph[*id].op == Op::Input)
                }
                _ => false,
            };
        if !computes_by_group {
            let size = heads(id) / self.groups;
            return builder.slice(
                &name,
                id,
                node.ty.shape.len() - 3,
                self.index * size..(self.index + 1) * size,
            );
        }
        let inputs = node
            .inputs
            .iter()
            .map(|input| self.of(builder, *input))
            .collect::<Result<Vec<_>, _>>()?;
        builder.apply_as(&name, node.op, &inputs, node.ty.element)
    }
}
