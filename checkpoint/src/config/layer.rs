//! The settings of a layer.

use crate::Error;
use crate::json::JsonObject;

/// Each tap is a few operators of every layer.
const MAX_TAPS: usize = 16;

/// What sets one layer apart from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// How its tokens see each other.
    pub mixer: MixerConfig,
    /// How many keys a query sees, its own included, if not all.
    pub window: Option<usize>,
    /// The position embedding.
    pub rope: LayerRope,
    /// The width of a head, if it is not the model's.
    pub head_dim: Option<usize>,
    /// The number of key and value heads, if it is not the model's.
    pub kv_heads: Option<usize>,
    /// The inner width of the MLP, if it is not the model's.
    pub hidden_dim: Option<usize>,
    /// The earlier layer whose keys and values it attends to, if it has none of its own.
    pub cache_of: Option<usize>,
    /// Whether the projection of the keys gives the values too.
    pub values_from_keys: bool,
}

/// A further embedding of each token for every layer, which is gated into the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerLayerEmbedding {
    /// Its width in one layer.
    pub dim: usize,
    /// The rows of the stored table, which may be more than there are tokens.
    pub rows: usize,
}

/// The part of a layer through which tokens see each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MixerConfig {
    /// Grouped-query attention.
    #[default]
    Attention,
    /// A gated, causal convolution of each channel.
    ShortConv {
        /// The tokens that it reads, the current one included.
        taps: usize,
        /// Whether it and its projections add a bias.
        biased: bool,
    },
    /// Linear attention by the gated delta rule.
    DeltaRule(DeltaRuleConfig),
}

/// The sizes of a [`MixerConfig::DeltaRule`]. Each value head has a matrix of `key_dim` by
/// `value_dim` as its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaRuleConfig {
    /// The number of query and key heads.
    pub key_heads: usize,
    /// Their width.
    pub key_dim: usize,
    /// The number of value heads, a multiple of `key_heads`.
    pub value_heads: usize,
    /// Their width.
    pub value_dim: usize,
    /// The tokens that the convolution before the rule reads.
    pub taps: usize,
}

/// The length of a convolution, which `key` states.
pub(super) fn taps(json: &JsonObject, key: &str) -> Result<usize, Error> {
    match json.require_size(key, MAX_TAPS)? {
        1 => Err(json.unsupported(format!("a convolution over a single token (`{key}` is 1)"))),
        taps => Ok(taps),
    }
}

/// Which of the model's position embeddings a layer uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LayerRope {
    /// [`ModelConfig::rope`](super::ModelConfig::rope).
    #[default]
    Global,
    /// [`ModelConfig::local_rope`](super::ModelConfig::local_rope).
    Local,
    /// None: the layer knows positions only through its mask.
    None,
}

/// What follows the MLP's gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    #[default]
    Silu,
    /// GELU with the error function.
    Gelu,
    /// GELU with its `tanh` approximation.
    GeluTanh,
}

/// Llama 4's factor on queries: `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    /// The weight of the logarithm.
    pub beta: f32,
    /// The positions between two steps of the factor.
    pub period: usize,
}

impl QueryScaling {
    /// The factor at `position`.
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}
