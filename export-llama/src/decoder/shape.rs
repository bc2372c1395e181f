//! Gives a decoder other sizes and outputs, while it keeps its weights and encodings.

use ptero_exir::{Builder, Error, Graph, Node, NodeId, Op, passes};
use ptero_runner_llama::Role;

use super::input_role;

/// The sizes of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub tokens: usize,
    /// The slots of the cache.
    pub past: usize,
}

impl Shape {
    /// A whole text at once, with no cache.
    pub fn window(tokens: usize) -> Self {
        Self { tokens, past: 0 }
    }

    /// `tokens` at a time, with a cache for the rest of `context`.
    pub fn within(context: usize, tokens: usize) -> Self {
        Self {
            tokens,
            past: context - tokens,
        }
    }

    fn of(self, role: Role, node: &Node) -> Vec<usize> {
        let mut sizes = node.ty.shape.clone();
        match role {
            Role::Mask { .. } => (sizes[2], sizes[3]) = (self.tokens, self.past + self.tokens),
            Role::Keys { .. } => sizes[3] = self.past,
            Role::Values { .. } => sizes[2] = self.past,
            _ => sizes[1] = self.tokens,
        }
        sizes
    }
}

/// The same decoder, float or quantized, as the method `name` with another shape.
pub(crate) fn reshape(graph: &Graph, name: &str, shape: Shape) -> Result<Graph, Error> {
    rebuild(graph, name, graph.outputs(), |g, id, node| {
        let mut node = node.clone();
        if node.op == Op::Input {
            node.ty.shape = shape.of(input_role(graph, id), &node);
        } else if node.op == Op::Reshape {
            // Every reshape of a decoder has the tokens where their ids have them.
            node.ty.shape = shape.of(Role::Tokens, &node);
        } else {
            return g.apply_as(&node.name, node.op, &node.inputs, node.ty.element);
        }
        g.copy(&node, &node.inputs)
    })
}

/// The part of `graph` that gives the nodes with these names. It takes the same inputs.
pub(crate) fn with_outputs(graph: &Graph, names: &[String]) -> Result<Graph, Error> {
    let find = |name: &String| graph.find(name).expect("a node of every decoder");
    let outputs: Vec<NodeId> = names.iter().map(find).collect();
    let copy = |g: &mut Builder, _, node: &Node| g.copy(node, &node.inputs);
    passes::remove_dead_code(&rebuild(graph, graph.name(), &outputs, copy)?)
}

fn rebuild(
    graph: &Graph,
    name: &str,
    outputs: &[NodeId],
    add: impl Fn(&mut Builder, NodeId, &Node) -> Result<NodeId, Error>,
) -> Result<Graph, Error> {
    // Each node gives one node, so ids stay valid.
    let mut builder = Builder::new(name);
    for (id, node) in graph.nodes() {
        add(&mut builder, id, node)?;
    }
    builder.finish(outputs)
}
