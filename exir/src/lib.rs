//! A typed tensor graph with passes, a float executor, partitioning and `.pte` emission.

mod builder;
mod constant;
mod error;
mod execute;
mod graph;
mod infer;
pub mod linalg;
mod lower;
mod op;
mod simd;
mod tensor;
mod types;

pub use builder::Builder;
pub use constant::Constant;
pub use error::Error;
pub use execute::{Observer, evaluate, execute, execute_batch, execute_observed};
pub use graph::{Graph, Node, NodeId};
pub use lower::{DelegateMethod, Partitioner, Preprocess, Preprocessed, Support};
pub use op::{BinaryOp, Op, PoolKind, UnaryOp};
pub use tensor::{Data, QuantizedWeight, Tensor, WeightCodes};
pub use types::{Element, Encoding, TensorType, WeightFormat};
