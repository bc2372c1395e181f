//! Reads and writes ExecuTorch's `.pte` files.
//!
//! A file is a *program*: a set of named *methods* ([`ExecutionPlan`]), the blobs that backends
//! compiled for them, constant tensors, and named data.
//!
//! - [`Program`] maps a file and verifies its description and its checksums. Blobs and weights are
//!   never copied: they come out as [`Bytes`] that point into the map.
//! - [`ProgramBuilder`] streams a file out from [`Payload`]s, which may themselves be files.
//!
//! ```
//! use ptero_program_schema::{Checksums, Program, ProgramBuilder, Value};
//!
//! let mut builder = ProgramBuilder::new();
//! builder.add_metadata("get_vocab_size", [49152_i64]);
//! builder.add_named_data("greeting", "hello");
//!
//! let program = Program::from_bytes(builder.to_vec()?)?;
//! assert_eq!(program.metadata_value("get_vocab_size"), Some(&Value::Int(49152)));
//! assert_eq!(program.named_data("greeting").as_deref(), Some(&b"hello"[..]));
//! assert_eq!(program.verify_checksums(), Checksums::Good);
//! # Ok::<(), ptero_program_schema::Error>(())
//! ```

mod bytes;
mod checksum;
mod error;
#[cfg(unix)]
mod fault;
mod header;
pub mod limits;
mod payload;
mod plan;
mod read;
mod scalar_type;
mod validate;
mod wire;
mod write;

pub use bytes::Bytes;
pub use checksum::{Checksums, DamagedPart};
pub use error::Error;
pub use payload::Payload;
pub use plan::{
    Allocation, BackendDelegate, CompileSpec, DataId, ExecutionPlan, Instruction, Operator,
    Storage, Tensor, Value,
};
pub use read::{Program, Revision};
pub use scalar_type::ScalarType;
pub use write::ProgramBuilder;
