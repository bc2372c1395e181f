//! Reads tensors from safetensors files and PyTorch checkpoints, whole or in shards.
//!
//! ```
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! # let header = r#"{"bias": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]}}"#;
//! # let length = (header.len() as u64).to_le_bytes();
//! # std::fs::write(&path, [&length, header.as_bytes(), &[0, 0x3c]].concat())?;
//! let tensors = ptero_weights::open(&path)?;
//! assert_eq!(tensors["bias"].shape(), [1]);
//! assert_eq!(tensors["bias"].read()?, [1.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`open`] reads only where the tensors are, and checks that each lies inside its file. A pickle
//! is parsed into inert data, so nothing in a checkpoint is ever run.

mod error;
mod format;
mod pickle;
mod safetensors;
mod shards;
mod stored;
mod torch;

use std::collections::BTreeMap;

pub use error::Error;
pub use format::refuse_placeholder;
pub use shards::{open, shard_names};
pub use stored::StoredTensor;

/// Tensors by name.
pub type Tensors = BTreeMap<String, StoredTensor>;
