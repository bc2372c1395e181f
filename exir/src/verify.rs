//! The verifier: the rules that no single call of the builder can check.

use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::{Constant, Data, Element, Error, Graph, Node, Op, TensorType, WeightFormat};

/// Something that is wrong with a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The graph's name.
    pub graph: String,
    /// The node at fault, unless it is the graph as a whole.
    pub node: Option<String>,
    /// What is wrong.
    pub message: String,
}

impl Problem {
    pub(crate) fn new(graph: &Graph, node: Option<&Node>, message: impl Into<String>) -> Self {
        Self {
            graph: graph.name().to_owned(),
            node: node.map(|node| node.name.clone()),
            message: message.into(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "`{}`, node `{node}`: {}", self.graph, self.message),
            None => write!(f, "`{}`: {}", self.graph, self.message),
        }
    }
}

/// Checks that these graphs can be the methods of one program. It guarantees that:
///
/// - each graph has a name of its own, and at least one output;
/// - the outputs are distinct, and none is an input or a constant;
/// - the weight of every linear layer and convolution is a constant;
/// - a quantized weight is not empty, has 4, 8 or 16 bits, and whole blocks in each row;
/// - constants of the same name have the same type and data in all graphs.
///
/// Order, names and types are already guaranteed by the [`Builder`](crate::Builder). Constants are
/// loaded only to compare two that are neither clones nor stored files.
///
/// # Errors
/// [`Error::Invalid`], with every problem found.
pub fn verify(methods: &[Graph]) -> Result<(), Error> {
    let mut problems = Vec::new();
    let mut names = HashSet::new();
    let mut constants = HashMap::new();
    for graph in methods {
        let mut report = |node, message: &str| problems.push(Problem::new(graph, node, message));
        if graph.name().is_empty() || !names.insert(graph.name()) {
            report(None, "each method needs a name of its own");
        }
        if graph.outputs().is_empty() {
            report(None, "there is no output");
        }
        let mut outputs = HashSet::new();
        for &id in graph.outputs() {
            if !outputs.insert(id) {
                report(Some(&graph[id]), "it is an output more than once");
            } else if graph[id].inputs.is_empty() {
                report(
                    Some(&graph[id]),
                    "an output must be computed; copy this value with a reshape",
                );
            }
        }
        for (_, node) in graph.nodes() {
            if matches!(node.op, Op::Linear | Op::Conv2d { .. })
                && graph[node.inputs[1]].constant().is_none()
            {
                report(
                    Some(node),
                    "the weight is not a constant; fold it, or use a matmul",
                );
            }
            if let Err(message) = check_weight_type(&node.ty) {
                report(Some(node), message);
            }
            if let Some(constant) = node.constant() {
                let (owner, first) = *constants
                    .entry(&node.name)
                    .or_insert((graph.name(), constant));
                if !same_constant(first, constant)? {
                    report(
                        Some(node),
                        &format!("`{owner}` has a different constant of this name"),
                    );
                }
            }
        }
    }
    if problems.is_empty() {
        Ok(())
    } else {
        Err(Error::Invalid { problems })
    }
}

/// Checks that data can exist for `ty`, if it is a quantized weight.
pub(crate) fn check_weight_type(ty: &TensorType) -> Result<(), &'static str> {
    let Element::Weight(format) = ty.element else {
        return Ok(());
    };
    if ty.shape.is_empty() || ty.element_count() == 0 {
        return Err("a quantized weight needs rows and columns");
    }
    let columns = ty.element_count() / ty.shape[0] as u64;
    match format {
        WeightFormat::PerChannel { bits: 4 | 8 | 16 } => Ok(()),
        WeightFormat::PerChannel { .. } => Err("a weight has 4, 8 or 16 bits"),
        WeightFormat::Block { size } if columns.is_multiple_of(size as u64) => Ok(()),
        WeightFormat::Block { .. } => Err("the block size does not divide the weight's columns"),
        WeightFormat::Lattice(_) if columns.is_multiple_of(crate::Lattice::TILE as u64) => Ok(()),
        WeightFormat::Lattice(_) => Err("a lattice needs a multiple of 32 columns"),
    }
}

/// Whether two constants hold the same data, bit for bit.
pub(crate) fn same_constant(a: &Constant, b: &Constant) -> Result<bool, Error> {
    if a == b || a.ty() != b.ty() {
        return Ok(a == b);
    }
    if let (Some(a), Some(b)) = (a.file(), b.file()) {
        return Ok(a.checksum == b.checksum);
    }
    Ok(match (a.load()?.data(), b.load()?.data()) {
        (Data::F32(a), Data::F32(b)) => {
            bytemuck::cast_slice::<_, u32>(a) == bytemuck::cast_slice::<_, u32>(b)
        }
        (a, b) => a == b,
    })
}
