//! Gives a decoder other sizes and outputs, while it keeps its weights and encodings.

use ptero_exir::{Builder, Error, Graph, Node, NodeId, Op, passes};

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

    fn of(self, node: &Node) -> Vec<usize> {
        let mut sizes = node.ty.shape.clone();
        match node.name.rsplit('.').next() {
            Some(super::names::MASK) => {
                (sizes[2], sizes[3]) = (self.tokens, self.past + self.tokens)
            }
            Some("key_cache") => sizes[3] = self.past,
            Some("value_cache") => sizes[2] = self.past,
            _ => sizes[1] = self.tokens,
        }
        sizes
    }
}

/// The same decoder, float or quantized, as the method `name` with another shape.
pub(crate) fn reshape(graph: &Graph, name: &str, shape: Shape) -> Result<Graph, Error> {
    rebuild(graph, name, graph.outputs(), |g, node, inputs| {
        match node.op {
            Op::Input => g.input(&node.name, node.ty.element, &shape.of(node)),
            Op::Reshape => g.reshape(&node.name, inputs[0], &shape.of(node)),
            _ => g.apply_as(&node.name, node.op.clone(), inputs, node.ty.element),
        }
    })
}

/// The part of `graph` that gives the nodes with these names. It takes the same inputs.
pub(crate) fn with_outputs(graph: &Graph, names: &[String]) -> Result<Graph, Error> {
    let find = |name: &String| graph.find(name).expect("a node of every decoder");
    let outputs: Vec<NodeId> = names.iter().map(find).collect();
    passes::remove_dead_code(&rebuild(graph, graph.name(), &outputs, Builder::copy)?)
}

fn rebuild(
    graph: &Graph,
    name: &str,
    outputs: &[NodeId],
    add: impl Fn(&mut Builder, &Node, &[NodeId]) -> Result<NodeId, Error>,
) -> Result<Graph, Error> {
    // Each node gives one node, so ids stay valid.
    let mut builder = Builder::new(name);
    for (_, node) in graph.nodes() {
        add(&mut builder, node, &node.inputs)?;
    }
    builder.finish(outputs)
}
