//! A typed tensor graph with passes, a float executor, partitioning and `.pte` emission.

mod builder;
mod constant;
mod error;
mod graph;
mod infer;
mod op;
mod tensor;
mod types;

pub use builder::Builder;
pub use constant::Constant;
pub use error::Error;
pub use graph::{Graph, Node, NodeId};
pub use op::{BinaryOp, Op, PoolKind, UnaryOp};
pub use tensor::{Data, QuantizedWeight, Tensor, WeightCodes};
pub use types::{Element, Encoding, TensorType, WeightFormat};
