//! Finds a model, reads its configuration, and gives its weights as lazy constants.
//!
//! [`ModelSource::resolve`] reads only small files, so a model that cannot be exported is refused
//! before any weight is fetched. [`ModelSource::open`] then gives the [`Checkpoint`].

mod config;
mod error;
mod format;
mod json;
mod names;
mod place;
mod shards;
mod source;
mod store;
mod weights;

pub use config::{Biases, Family, ModelConfig, Rope, RopeScaling};
pub use error::Error;
pub use source::{ModelSource, SourceOptions};
pub use weights::Linear;
pub(crate) use weights::{Weights, scaled};

pub use crate::decoder::{Checkpoint, Layer};
