//! What a backend implements to take part in lowering.

use std::path::Path;

use ptero_program_schema::{CompileSpec, Payload};

use crate::{Error, Graph, NodeId};

/// A backend's answer for one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Support {
    /// The backend takes the node.
    Yes,
    /// It does not, for this reason.
    No(String),
}

/// Decides which nodes a backend takes.
pub trait Partitioner {
    /// The id under which the backend's delegates are stored, such as `QnnBackend`.
    fn backend_id(&self) -> &str;

    /// Whether the backend takes this node. It is never asked about inputs and constants, which
    /// follow the nodes that read them. An error means that no answer could be had.
    fn supports(&self, graph: &Graph, node: NodeId) -> Result<Support, Error>;
}

/// Compiles partitions into a backend's own form.
pub trait Preprocess {
    /// Compiles one partition of every method into one blob.
    ///
    /// Each graph is named after its method. Constants of the same name hold the same data in all
    /// of them. A graph reads each of its inputs, and its outputs are distinct computed nodes.
    /// The delegate's arguments will be [`Graph::inputs`] in order, then the outputs in the order
    /// of [`DelegateMethod::output_order`].
    ///
    /// `work_dir` exists, belongs to this call, and stays until the program has been written, so
    /// payloads may refer to files in it.
    fn preprocess(&self, graphs: &[Graph], work_dir: &Path) -> Result<Preprocessed, Error>;
}

/// A backend's whole export side, for [`lower`](crate::lower()). Any type that implements both
/// traits is one.
pub trait Target: Partitioner + Preprocess {}

impl<T: Partitioner + Preprocess> Target for T {}

/// A compiled shard: one partition of every method.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preprocessed {
    /// The backend that runs it.
    pub backend_id: String,
    /// The compiled form, which all methods share.
    pub blob: Payload,
    /// Data that the delegate looks up by key. Keys are unique in the whole program.
    pub named_data: Vec<(String, Payload)>,
    /// One entry for each graph, in the order in which they were given.
    pub methods: Vec<DelegateMethod>,
}

impl Preprocessed {
    /// A result with no named data.
    pub fn new(backend_id: impl Into<String>, blob: Payload, methods: Vec<DelegateMethod>) -> Self {
        Self {
            backend_id: backend_id.into(),
            blob,
            named_data: Vec::new(),
            methods,
        }
    }
}

/// How one method calls a compiled shard.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DelegateMethod {
    /// Options that the delegate gets when it is loaded.
    pub compile_specs: Vec<CompileSpec>,
    /// The delegate's output `i` is `graph.outputs()[output_order[i]]`.
    pub output_order: Vec<usize>,
}

impl DelegateMethod {
    /// A call from its parts.
    pub fn new(compile_specs: Vec<CompileSpec>, output_order: Vec<usize>) -> Self {
        Self {
            compile_specs,
            output_order,
        }
    }

    /// A call that takes the outputs in the graph's own order.
    pub fn in_graph_order(graph: &Graph, compile_specs: Vec<CompileSpec>) -> Self {
        Self::new(compile_specs, (0..graph.outputs().len()).collect())
    }
}
