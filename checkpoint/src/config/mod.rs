//! The shape of a decoder, whichever file described it.

mod config_json;
mod family;
mod layer;
mod params_json;
mod rope;
mod rope_json;
mod vision;

use std::path::{Path, PathBuf};

use ptero_problem::{Text, option, problem, text};
use serde_json::{Map, Value};

pub(crate) use self::config_json::{activation, refuse_quantized};
pub use self::family::Family;
pub use self::layer::{
    Activation, DeltaRuleConfig, LayerConfig, LayerRope, MixerConfig, PerLayerEmbedding,
    QueryScaling,
};
pub use self::rope::{Rope, RopeScaling};
pub use self::vision::VisionConfig;
use super::Error;
use super::adapter::Adapter;
use super::json::JsonObject;
use super::prequantized::Prequantized;

pub(crate) const MAX_DIM: usize = 1 << 16;
pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 12;
pub(crate) const MAX_HIDDEN_DIM: usize = 1 << 18;
pub(crate) const MAX_VOCAB_SIZE: usize = 1 << 22;
pub(crate) const MAX_POSITIONS: usize = 1 << 30;

/// Which projections add a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Biases {
    /// The query, key and value projections.
    pub qkv: bool,
    /// The attention's output projection.
    pub attention_output: bool,
    /// The gate, up and down projections.
    pub mlp: bool,
}

/// A pre-norm decoder with RMS norms, rotary grouped-query attention and a gated MLP.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The family. The other fields say all that its maths depends on.
    pub family: Family,
    /// The width of the residual stream.
    pub dim: usize,
    /// The layers, first to last.
    pub layers: Vec<LayerConfig>,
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
    /// [`WeightStore::config`](crate::WeightStore::config).
    pub tied_embeddings: bool,
    /// Whether each query and key head is normalized before RoPE.
    pub qk_norm: bool,
    /// Whether each value head is normalized, with no weight.
    pub value_norm: bool,
    /// Which projections add a bias.
    pub biases: Biases,
    /// The rotary position embedding.
    pub rope: Rope,
    /// The position embedding of the layers with [`LayerRope::Local`].
    pub local_rope: Option<Rope>,
    /// How many of a head's first channels RoPE turns.
    pub rotary_dim: usize,
    /// Whether attention's result is multiplied by the sigmoid of a further projection.
    pub attention_gate: bool,
    /// A factor on the queries that grows with the position.
    pub query_scaling: Option<QueryScaling>,
    /// What follows the MLP's gate.
    pub activation: Activation,
    /// Whether each branch's output is normalized before it is added to the residual stream.
    pub output_norms: bool,
    /// Whether the files hold each norm's weight less one.
    pub norm_weights_less_one: bool,
    /// Whether each layer ends with a learned factor on the residual stream.
    pub layer_scalars: bool,
    /// The embedding that each layer adds.
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    /// A factor on the embedding.
    pub embedding_scale: Option<f32>,
    /// A factor on each branch's output.
    pub residual_scale: Option<f32>,
    /// A factor on the logits.
    pub logit_scale: Option<f32>,
    /// The factor on the attention scores, in place of `1 / sqrt(head_dim)`.
    pub score_scale: Option<f32>,
    /// The `c` of `c * tanh(x / c)` on the attention scores.
    pub score_cap: Option<f32>,
    /// The `c` of `c * tanh(x / c)` on the logits.
    pub logit_cap: Option<f32>,
    /// The image encoder, if ptero can export it.
    pub vision: Option<VisionConfig>,
}

impl ModelConfig {
    /// The `head_dim / 2` angles for each step in position of one of the model's RoPEs, in a text of
    /// `length` tokens. Pairs of channels that do not turn have a 0.
    pub fn frequencies(&self, rope: &Rope, length: usize) -> Vec<f32> {
        let mut frequencies = rope.frequencies(self.rotary_dim, length);
        frequencies.resize(self.head_dim / 2, 0.0);
        frequencies
    }

    /// The configuration with the sizes that `layer` has in place of the model's.
    pub fn of_layer(&self, layer: &LayerConfig) -> Self {
        Self {
            head_dim: layer.head_dim.unwrap_or(self.head_dim),
            rotary_dim: layer.head_dim.unwrap_or(self.rotary_dim),
            kv_heads: layer.kv_heads.unwrap_or(self.kv_heads),
            hidden_dim: layer.hidden_dim.unwrap_or(self.hidden_dim),
            ..self.clone()
        }
    }

    /// Llama's maths in these sizes, for a file's other keys to change.
    fn llama(sizes: Sizes, rope: Rope) -> Self {
        Self {
            family: Family::Llama,
            dim: sizes.dim,
            layers: vec![LayerConfig::default(); sizes.layers],
            heads: sizes.heads,
            kv_heads: sizes.kv_heads,
            head_dim: sizes.head_dim,
            hidden_dim: sizes.hidden_dim,
            vocab_size: sizes.vocab_size,
            norm_epsilon: 1e-6,
            max_positions: None,
            tied_embeddings: false,
            qk_norm: false,
            value_norm: false,
            biases: Biases::default(),
            rope,
            local_rope: None,
            rotary_dim: sizes.head_dim,
            attention_gate: false,
            query_scaling: None,
            activation: Activation::Silu,
            output_norms: false,
            norm_weights_less_one: false,
            layer_scalars: false,
            per_layer_embedding: None,
            embedding_scale: None,
            residual_scale: None,
            logit_scale: None,
            score_scale: None,
            score_cap: None,
            logit_cap: None,
            vision: None,
        }
    }

    /// Whether a layer carries state that cannot be cut at an earlier token.
    pub fn has_fixed_state(&self) -> bool {
        (self.layers.iter()).any(|layer| layer.mixer != MixerConfig::Attention)
    }

    /// Takes RoPE from the layers whose index `lacks_rope` accepts.
    fn drop_rope(&mut self, lacks_rope: impl Fn(usize) -> bool) {
        let layers = self.layers.iter_mut().enumerate();
        for (_, layer) in layers.filter(|(index, _)| lacks_rope(*index)) {
            layer.rope = LayerRope::None;
        }
    }

    /// The rules that join several keys, or that hold for derived values.
    fn check(&self) -> Result<(), String> {
        if let Some(embedding) = self.per_layer_embedding
            && embedding.rows < self.vocab_size
        {
            return Err(format!(
                "the model has {} tokens, but `vocab_size_per_layer_input` is only {}",
                self.vocab_size, embedding.rows
            ));
        }
        self.check_sizes()?;
        let mut layers = self.layers.iter();
        layers.try_for_each(|layer| self.of_layer(layer).check_sizes())
    }

    fn check_sizes(&self) -> Result<(), String> {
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
        self.check_rope()
    }

    fn check_rope(&self) -> Result<(), String> {
        let rotary_dim = self.rotary_dim;
        if !(2..=self.head_dim).contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
            return Err(format!(
                "`partial_rotary_factor` turns {rotary_dim} of a head's {} channels, but must turn whole pairs",
                self.head_dim
            ));
        }
        let mut ropes = self.local_rope.iter().chain([&self.rope]);
        ropes.try_for_each(|rope| rope.check(rotary_dim))
    }
}

/// The sizes that every configuration file states or implies.
struct Sizes {
    dim: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    hidden_dim: usize,
    vocab_size: usize,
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
    pub fields: Map<String, Value>,
    pub dialect: Dialect,
    pub model: ModelConfig,
    /// Whether the files hold an image encoder too.
    pub has_vision: bool,
    pub prequantized: Option<Prequantized>,
}

impl ConfigFile {
    /// Tells the dialects apart by content. `embedding_rows` serves a file with no vocabulary size.
    pub fn read(
        path: &Path,
        embedding_rows: impl FnOnce() -> Result<usize, Error>,
    ) -> Result<Self, Error> {
        Self::parse(JsonObject::read(path)?, embedding_rows)
    }

    pub fn parse(
        json: JsonObject,
        embedding_rows: impl FnOnce() -> Result<usize, Error>,
    ) -> Result<Self, Error> {
        let text_config = config_json::text_config(&json)?;
        let has = |key| json.value(key).is_some();
        let (model, dialect) = if let Some(model) = vision::parse(&json)? {
            (model, Dialect::Transformers)
        } else if has("model_type") || has("architectures") {
            (
                config_json::parse(text_config.as_ref().unwrap_or(&json))?,
                Dialect::Transformers,
            )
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
            path: json.path.clone(),
            dialect,
            model,
            has_vision: text_config.is_some(),
            prequantized: Prequantized::read(&json)?,
            fields: json.into_fields(),
        })
    }

    /// Takes in what the user and an adapter say about the model.
    pub fn fit(&mut self, spinquant: Option<bool>, adapter: Option<&Adapter>) -> Result<(), Error> {
        match (&mut self.prequantized, spinquant) {
            (Some(_), _) if adapter.is_some() => {
                let feature = problem!("an adapter on a quantized checkpoint"; "use the float model that it was trained on");
                return Err(Error::unsupported(&self.path, feature));
            }
            (Some(format), Some(given)) => format.spinquant = given,
            (None, Some(true)) => {
                let reason = "it has no `quantization_args`, so this is no SpinQuant checkpoint";
                return Err(Error::bad_config(&self.path, reason));
            }
            _ => {}
        }
        if let Some(adapter) = adapter {
            self.model.vocab_size = adapter.vocab_size(self.model.vocab_size);
            self.model
                .check()
                .map_err(|reason| Error::bad_config(&adapter.config, reason))?;
        }
        Ok(())
    }

    pub fn notes(&self) -> impl Iterator<Item = Text> {
        let has = |key| self.fields.get(key).is_some_and(|it| !it.is_null());
        // Only Gemma 4 may come without an image encoder.
        let sees = has("vision_config") || self.model.family != Family::Gemma4;
        let left_out = match (sees, has("audio_config")) {
            _ if !self.has_vision => None,
            (true, true) => Some("the image and audio encoders are"),
            (true, false) => Some("the image encoder is"),
            (false, true) => Some("the audio encoder is"),
            (false, false) => None,
        };
        let vision = left_out.map(|it| text!["{it} left out: the file reads only text"]);
        let quantized = self.prequantized.map(|it| {
            text![
                "the checkpoint is read into float weights, ",
                if it.spinquant { "with" } else { "without" },
                " SpinQuant's Hadamard transform (",
                option("spinquant"),
                " changes that), and quantized again"
            ]
        });
        vision.into_iter().chain(quantized)
    }
}

/// Refuses an entry of `layer_types` that the model's description of that layer does not match.
fn refuse_other_layers(json: &JsonObject, model: &ModelConfig) -> Result<(), Error> {
    let types: Vec<String> = json.get("layer_types")?.unwrap_or_default();
    // Gemma 4's last layer sees the whole context, whatever its entry says.
    let listed = model.layers.len() - usize::from(model.family == Family::Gemma4);
    for (kind, layer) in types.iter().zip(&model.layers[..listed]) {
        let feature = match (kind.as_str(), layer.window) {
            // A family gives another mixer only to the layers that name it.
            _ if layer.mixer != MixerConfig::Attention => continue,
            ("full_attention" | "attention", None) | ("sliding_attention", Some(_)) => continue,
            ("sliding_attention", None) => {
                format!(
                    "sliding window attention in this {} model, which sets no window",
                    model.family
                )
            }
            _ => format!("layers of the type `{kind}`"),
        };
        return Err(json.unsupported(format!("{feature} (`layer_types`)")));
    }
    if (model.layers.iter()).all(|layer| layer.mixer != MixerConfig::Attention) {
        return Err(json.unsupported("models in which no layer has attention"));
    }
    Ok(())
}
