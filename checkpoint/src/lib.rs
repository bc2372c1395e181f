//! Finds a language model, reads its configuration, and gives its weights as lazy constants.
//!
//! ```no_run
//! use ptero_checkpoint::{ModelSource, SourceOptions};
//!
//! let quiet = |_: &str, _, _| {};
//! let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
//! let source = ModelSource::resolve(id, &SourceOptions::default(), &quiet)?;
//! let store = source.open(&quiet)?;
//! let norm = store.get("model.norm.weight", &[store.config().dim])?;
//! println!("{:?}", norm.load_real()?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`ModelSource::resolve`] reads only small files, so a model that cannot be read is refused
//! before any weight is fetched. [`ModelSource::open`] then gives the [`WeightStore`], which
//! answers to the names of `transformers` whatever the files call their tensors, and merges a LoRA
//! adapter into each weight as it is read.

mod adapter;
mod config;
mod encoder;
mod error;
mod files;
mod json;
mod names;
mod per_layer;
mod place;
mod prequantized;
mod source;
mod store;
mod tensor_index;
mod weight_files;
mod weights;

pub use config::DeltaRuleConfig;
pub use config::{
    Activation, Biases, Family, LayerConfig, LayerRope, MixerConfig, ModelConfig,
    PerLayerEmbedding, QueryScaling, Rope, RopeScaling, VisionConfig,
};
pub use encoder::{
    BertConfig, Dense, EncoderBody, EncoderSource, EncoderStore, Module, SentenceConfig,
};
pub use error::Error;
pub use files::{ModelFiles, ModelKind};
pub use source::{ModelSource, SourceOptions};
pub use store::WeightStore;
pub use weights::{Linear, Weights, reorder_heads, scaled, slice_rows};
