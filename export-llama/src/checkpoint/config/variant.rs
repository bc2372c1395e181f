//! How a decoder's maths departs from Llama's, for the whole model and layer by layer.

use serde::{Deserialize, Serialize};

use super::Rope;

/// The default is Llama's maths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Variant {
    /// A description of each layer.
    pub layers: Vec<LayerConfig>,
    pub activation: Activation,
    /// Whether each branch's output is normalized before it is added to the residual stream.
    pub output_norms: bool,
    /// Whether the files hold each norm's gain less one.
    pub gains_less_one: bool,
    /// Factors on the embedding, on each branch's output and on the logits.
    pub embedding_scale: Option<f32>,
    pub residual_scale: Option<f32>,
    pub logit_scale: Option<f32>,
    /// The factor on the scores, in place of `1 / sqrt(head_dim)`.
    pub score_scale: Option<f32>,
    /// The `c` of `c * tanh(x / c)` on the scores and on the logits.
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// How many of a head's first channels RoPE turns, if not all.
    pub rotary_dim: Option<usize>,
    /// For the layers with [`LayerRope::Local`].
    pub local_rope: Option<Rope>,
    /// LongRoPE's divisors of the frequencies, within the original context and beyond it.
    pub short_factors: Vec<f32>,
    pub long_factors: Vec<f32>,
    pub query_scaling: Option<QueryScaling>,
}

/// What sets one layer apart from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LayerConfig {
    /// How many keys a query sees, its own included, if not all.
    pub window: Option<usize>,
    pub rope: LayerRope,
}

/// Which of the model's position embeddings a layer uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LayerRope {
    #[default]
    Global,
    Local,
    None,
}

/// What follows the MLP's gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    #[default]
    Silu,
    Gelu,
    GeluTanh,
}

/// Llama 4's factor on queries: `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct QueryScaling {
    pub beta: f32,
    pub period: usize,
}

impl QueryScaling {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

impl Variant {
    pub(super) fn llama(layers: usize) -> Self {
        Self {
            layers: vec![LayerConfig::default(); layers],
            ..Self::default()
        }
    }

    /// Takes RoPE from the layers whose index `lacks_rope` accepts.
    pub(super) fn drop_rope(&mut self, lacks_rope: impl Fn(usize) -> bool) {
        let layers = self.layers.iter_mut().enumerate();
        for (_, layer) in layers.filter(|(index, _)| lacks_rope(*index)) {
            layer.rope = LayerRope::None;
        }
    }
}
