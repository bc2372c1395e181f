//! Finds attention in a graph, by its structure.

use ptero_attention::Step;

use crate::{BinaryOp, Graph, NodeId, Op};

/// The nodes of one `softmax(queries · keys + mask) · values`.
pub type Attention = ptero_attention::Attention<NodeId>;

/// The keys or the values of an [`Attention`].
pub type Entries = ptero_attention::Entries<NodeId>;

impl Graph {
    /// The attention whose last product is `mixed`.
    pub fn attention(&self, mixed: NodeId) -> Option<Attention> {
        Attention::ending_at(mixed, |id| {
            let node = &self[id];
            let inputs = node.inputs.as_slice();
            if let (&Op::Concat { axis }, &[first, second]) = (&node.op, inputs) {
                return Some(Step::Concat(first, second, node.ty.shape.len() - 1 - axis));
            }
            let is = |op| node.op == op;
            let is_map =
                matches!(node.op, Op::Convert | Op::Composite(_)) && node.op.is_elementwise();
            match *inputs {
                [a, b] if is(Op::MatMul) => Some(Step::MatMul(a, b)),
                [a, b] if is(Op::Binary(BinaryOp::Add)) => Some(Step::Add(a, b)),
                [x] if is(Op::Softmax) => Some(Step::Softmax(x)),
                [x] if is_map => Some(Step::Map(x)),
                _ => None,
            }
        })
    }

    /// Every attention, in order.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.nodes().filter_map(|(id, _)| self.attention(id))
    }
}
