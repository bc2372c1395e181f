//! The shape of a decoder, whichever file described it.

mod config_json;
mod family;
mod params_json;
mod rope;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::family::Family;
pub use self::rope::{Rope, RopeScaling};
use super::Error;
use super::json::JsonObject;

const MAX_DIM: usize = 1 << 16;
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 12;
const MAX_HIDDEN_DIM: usize = 1 << 18;
const MAX_VOCAB_SIZE: usize = 1 << 22;
const MAX_POSITIONS: usize = 1 << 30;

/// Which projections add a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Biases {
    /// The query, key and value projections.
    pub qkv: bool,
    /// The attention's output projection.
    pub attention_output: bool,
    /// The gate, up and down projections.
    pub mlp: bool,
}

/// A pre-norm decoder with RMS norms, rotary grouped-query attention and a SiLU-gated MLP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The family. The other fields say all that the maths depends on.
    pub family: Family,
    /// The width of the residual stream.
    pub dim: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of query heads, a multiple of `kv_heads`.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of a head. It is even, and need not be `dim / heads`.
    pub head_dim: usize,
    /// The inner width of the MLP.
    pub hidden_dim: usize,
    /// The number of rows in the embedding table.
    pub vocab_size: usize,
    /// What the norms add to the mean square.
    pub norm_epsilon: f32,
    /// The longest context that the model is made for. Meta's `params.json` does not say.
    pub max_positions: Option<usize>,
    /// Whether the head is the embedding table. The weights have the last word, in
    /// [`Checkpoint::config`](super::Checkpoint::config).
    pub tied_embeddings: bool,
    /// Whether each query and key head is normalized before RoPE.
    pub qk_norm: bool,
    /// Which projections add a bias.
    pub biases: Biases,
    /// The rotary position embedding.
    pub rope: Rope,
}

impl ModelConfig {
    /// RoPE's `head_dim / 2` angles for each step in position.
    pub fn inverse_frequencies(&self) -> Vec<f32> {
        self.rope.inverse_frequencies(self.head_dim)
    }

    /// The rules that join several keys, or that hold for derived values.
    fn check(&self) -> Result<(), String> {
        let Self {
            heads,
            kv_heads,
            head_dim,
            hidden_dim,
            vocab_size,
            norm_epsilon,
            ..
        } = *self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!(
                "{heads} attention heads cannot share {kv_heads} key and value heads evenly"
            ));
        }
        for (what, size, max) in [
            ("head size", head_dim, MAX_HEAD_DIM),
            ("MLP's width", hidden_dim, MAX_HIDDEN_DIM),
            ("vocabulary's size", vocab_size, MAX_VOCAB_SIZE),
        ] {
            if !(1..=max).contains(&size) {
                return Err(format!(
                    "the {what} comes to {size}, but must be from 1 to {max}"
                ));
            }
        }
        if !head_dim.is_multiple_of(2) {
            return Err(format!(
                "the head size is {head_dim}, but RoPE needs an even one"
            ));
        }
        if !(norm_epsilon > 0.0 && norm_epsilon < 1.0) {
            return Err(format!(
                "the norms' epsilon is {norm_epsilon}, but must lie between 0 and 1"
            ));
        }
        self.rope.check()
    }
}

/// Who defined a configuration file's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// `config.json`.
    Transformers,
    /// `params.json`, which also says how the query and key rows are ordered.
    Params { interleaved: bool },
}

/// A configuration and where it came from.
#[derive(Clone, Debug)]
pub(super) struct ConfigFile {
    pub path: PathBuf,
    pub dialect: Dialect,
    pub model: ModelConfig,
}

impl ConfigFile {
    /// Tells the dialects apart by content. `embedding_rows` serves a file with no vocabulary size.
    pub fn read(
        path: &Path,
        embedding_rows: impl FnOnce() -> Result<usize, Error>,
    ) -> Result<Self, Error> {
        let json = JsonObject::read(path)?;
        let has = |key| json.value(key).is_some();
        let (model, dialect) = if has("model_type") || has("architectures") {
            (config_json::parse(&json)?, Dialect::Transformers)
        } else if has("dim") {
            let interleaved = !json.flag("use_hf_rope")?;
            (
                params_json::parse(&json, embedding_rows)?,
                Dialect::Params { interleaved },
            )
        } else {
            return Err(json.invalid("this is neither a config.json (it has no `model_type`) nor a params.json (it has no `dim`)"));
        };
        model.check().map_err(|reason| json.invalid(reason))?;
        Ok(Self {
            path: path.into(),
            dialect,
            model,
        })
    }
}

fn refuse_partial_layers(json: &JsonObject) -> Result<(), Error> {
    let types: Vec<String> = json.get("layer_types")?.unwrap_or_default();
    match types.iter().find(|kind| *kind != "full_attention") {
        Some(kind) if kind == "sliding_attention" => {
            Err(json.unsupported("sliding window attention (`layer_types` has sliding_attention)"))
        }
        Some(kind) => Err(json.unsupported(format!("layers of the type `{kind}` (`layer_types`)"))),
        None => Ok(()),
    }
}
