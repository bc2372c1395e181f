//! Finds a model, reads its configuration, and gives its weights as lazy constants.
//!
//! [`ModelSource::resolve`] reads only small files, so a model that cannot be exported is refused
//! before any weight is fetched. [`ModelSource::open`] then gives the [`Checkpoint`].

mod adapter;
mod config;
mod error;
mod format;
mod json;
mod ledger;
mod names;
mod place;
mod prequantized;
mod shards;
mod source;
mod store;
mod weights;

pub(crate) use config::{Activation, LayerConfig, LayerRope};
pub use config::{Biases, Family, ModelConfig, Rope, RopeScaling};
pub use error::Error;
pub use source::{ModelSource, SourceOptions};
pub use weights::Linear;
pub(crate) use weights::{Weights, reorder_heads, scaled};

pub use crate::decoder::{Checkpoint, Layer};
