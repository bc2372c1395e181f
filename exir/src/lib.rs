//! A typed tensor graph with passes, a float executor, partitioning and `.pte` emission.
//!
//! - A [`Builder`] makes a [`Graph`] of [`Op`]s, and checks each node's type as it is added.
//!   Weights are [`Constant`]s, which are read only when they are needed. A [`Composite`] is an
//!   operator that is defined by a body of others, such as GELU.
//! - [`passes`] simplify a graph, [`verify()`] checks it, [`text`] prints and parses it, and
//!   [`store`] keeps it on disk.
//! - [`execute()`] runs a float or quantized graph, on the products of [`linalg`].
//! - [`lower()`] hands it to backends, which implement [`Partitioner`] and [`Preprocess`], and
//!   gives an ExecuTorch program. [`partition()`] and [`emit()`] are its separate steps.
//!
//! ```
//! use ptero_exir::{Builder, Constant, Element, Op, Tensor, UnaryOp, execute, passes, verify};
//!
//! let weight = Tensor::from_f32([2, 2], vec![1.0, 2.0, -3.0, -4.0])?;
//!
//! let mut builder = Builder::new("forward");
//! let x = builder.input("x", Element::F32, &[1, 2])?;
//! let hidden = builder.linear("hidden", x, Constant::new(weight))?;
//! let y = builder.apply("y", Op::Unary(UnaryOp::Relu), &[hidden])?;
//! let graph = passes::simplify(&builder.finish(&[y])?)?;
//! verify(std::slice::from_ref(&graph))?;
//!
//! let outputs = execute(&graph, vec![Tensor::from_f32([1, 2], vec![1.0, 1.0])?])?;
//! assert_eq!(*outputs[0].to_real(), [3.0, 0.0]);
//! assert!(graph.to_string().contains("y = relu(hidden) : f32[1, 2]"));
//! # Ok::<(), ptero_exir::Error>(())
//! ```

mod attention;
mod builder;
mod composite;
mod constant;
mod error;
mod execute;
mod graph;
mod infer;
mod lattice;
mod lower;
mod op;
pub mod passes;
mod simd;
pub mod store;
mod subgraph;
mod tensor;
pub mod text;
mod types;
mod verify;

pub use attention::{Attention, Entries};
pub use builder::Builder;
pub use composite::Composite;
pub use constant::Constant;
pub use error::Error;
pub use execute::{
    Observer, evaluate, evaluate_with, execute, execute_batch, execute_batch_with, execute_observed,
};
pub use graph::{Graph, Node, NodeId};
pub use lattice::Lattice;
pub use lower::{
    DelegateMethod, HostGather, Partitioned, Partitioner, Preprocess, Preprocessed, Shard, Support,
    Target, emit, emit_into, lower, partition,
};
pub use op::{BinaryOp, Op, PadMode, PoolKind, ReduceKind, UnaryOp};
pub use ptero_linalg as linalg;
pub use tensor::{Data, QuantizedWeight, Tensor, WeightCodes};
pub use types::{Element, Encoding, TensorType, WeightFormat};
pub use verify::{Problem, verify};
