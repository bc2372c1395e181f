//! `config.json`, as `transformers` 4 and 5 write it.

use super::family::{ARCHITECTURES, Architecture};
use super::{
    Biases, MAX_DIM, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN_DIM, MAX_LAYERS, MAX_POSITIONS,
    MAX_VOCAB_SIZE, ModelConfig, Rope, RopeScaling, refuse_partial_layers,
};
use crate::checkpoint::Error;
use crate::checkpoint::json::JsonObject;

const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

pub(super) fn parse(json: &JsonObject) -> Result<ModelConfig, Error> {
    let architecture = architecture(json)?;
    let json = &json.with_defaults(architecture.defaults);
    let dim = json.require_size("hidden_size", MAX_DIM)?;
    let layers = json.require_size("num_hidden_layers", MAX_LAYERS)?;
    let heads = json.require_size("num_attention_heads", MAX_HEADS)?;
    refuse_other_features(json, layers)?;

    let attention_bias = json.flag("attention_bias")?;
    let max_positions = json.size("max_position_embeddings", MAX_POSITIONS)?;
    let mut model = ModelConfig {
        family: architecture.family,
        dim,
        layers,
        heads,
        kv_heads: json
            .size("num_key_value_heads", MAX_HEADS)?
            .unwrap_or(heads),
        head_dim: json.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(dim / heads),
        hidden_dim: json.require_size("intermediate_size", MAX_HIDDEN_DIM)?,
        vocab_size: json.require_size("vocab_size", MAX_VOCAB_SIZE)?,
        norm_epsilon: json.get("rms_norm_eps")?.unwrap_or(1e-6),
        max_positions,
        tied_embeddings: json.flag("tie_word_embeddings")?,
        qk_norm: false,
        biases: Biases {
            qkv: attention_bias,
            attention_output: attention_bias,
            mlp: false,
        },
        rope: rope(json, max_positions)?,
    };
    (architecture.adjust)(json, &mut model)?;
    Ok(model)
}

fn architecture(json: &JsonObject) -> Result<&'static Architecture, Error> {
    let model_type: Option<String> = json.get("model_type")?;
    let classes: Vec<String> = json.get("architectures")?.unwrap_or_default();
    let class = classes.first();
    // Early conversions spell the class `LLaMAForCausalLM`.
    let known = ARCHITECTURES.iter().find(|known| {
        (model_type.is_some() || class.is_some())
            && model_type
                .as_ref()
                .is_none_or(|name| name == known.model_type)
            && class.is_none_or(|name| name.eq_ignore_ascii_case(known.class))
    });
    known.ok_or_else(|| {
        let name = match (class, &model_type) {
            (Some(class), Some(model_type)) => format!("{class} (model_type `{model_type}`)"),
            (Some(name), None) | (None, Some(name)) => format!("`{name}`"),
            (None, None) => "with no name".into(),
        };
        let classes: Vec<_> = ARCHITECTURES.iter().map(|known| known.class).collect();
        let supported = classes.join(", ");
        json.unsupported(format!("the architecture {name}; it supports {supported}"))
    })
}

fn refuse_other_features(json: &JsonObject, layers: usize) -> Result<(), Error> {
    for key in ["quantization_config", "quantization", "compression_config"] {
        if let Some(settings) = json.value(key) {
            let method = settings["quant_method"]
                .as_str()
                .map(|method| format!(": {method}"));
            return Err(json.unsupported(format!(
                "quantized checkpoints (`{key}`{}); use the model's float weights",
                method.unwrap_or_default()
            )));
        }
    }
    if let Some(name) = json.get::<String>("hidden_act")?
        && !matches!(name.as_str(), "silu" | "swish")
    {
        return Err(json.unsupported(format!("the activation `{name}` (`hidden_act`), only silu")));
    }
    for key in EXPERT_COUNTS {
        if json.get::<u64>(key)?.is_some_and(|experts| experts > 1) {
            return Err(json.unsupported(format!("mixtures of experts (`{key}`)")));
        }
    }
    refuse_partial_layers(json)?;
    // Qwen's configs name a window even where no layer uses it.
    if json.value("layer_types").is_none()
        && json.flag("use_sliding_window")?
        && json.get::<usize>("max_window_layers")?.unwrap_or(0) < layers
    {
        return Err(json.unsupported("sliding window attention (`use_sliding_window`)"));
    }
    if json.flag("rope_interleaved")? {
        return Err(json.unsupported("interleaved RoPE in a config.json (`rope_interleaved`)"));
    }
    if json.value("dual_chunk_attention_config").is_some() {
        return Err(json.unsupported("dual chunk attention (`dual_chunk_attention_config`)"));
    }
    if json.get("is_causal")? == Some(false) {
        return Err(json.unsupported("bidirectional attention (`is_causal` is false)"));
    }
    if json
        .object("auto_map")?
        .value("AutoModelForCausalLM")
        .is_some()
    {
        return Err(json.unsupported("models that bring their own code (`auto_map`)"));
    }
    Ok(())
}

fn rope(json: &JsonObject, max_positions: Option<usize>) -> Result<Rope, Error> {
    let mut settings = json.object("rope_scaling")?;
    if settings.entries().next().is_none() {
        settings = json.object("rope_parameters")?;
    }
    if let Some((layer_type, _)) = settings.entries().find(|(_, value)| value.is_object()) {
        return Err(json.unsupported(format!(
            "RoPE settings for each layer type (`{layer_type}`)"
        )));
    }
    let inner_or_outer = |key| Ok::<_, Error>(settings.get::<f32>(key)?.or(json.get(key)?));
    if let Some(part) = inner_or_outer("partial_rotary_factor")?.filter(|&part| part != 1.0) {
        return Err(json.unsupported(format!(
            "partial rotary embeddings (`partial_rotary_factor` is {part})"
        )));
    }
    let kind = settings
        .get::<String>("rope_type")?
        .or(settings.get("type")?);
    let scaling = match kind.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear {
            factor: settings.require("factor")?,
        },
        Some("llama3") => {
            let key = "original_max_position_embeddings";
            RopeScaling::Llama3 {
                factor: settings.require("factor")?,
                low_freq_factor: settings.require("low_freq_factor")?,
                high_freq_factor: settings.require("high_freq_factor")?,
                original_positions: json
                    .size(key, MAX_POSITIONS)?
                    .or(settings.size(key, MAX_POSITIONS)?)
                    .or(max_positions)
                    .ok_or_else(|| json.invalid(format!("`{key}` is missing")))?,
            }
        }
        Some(other) => {
            return Err(json.unsupported(format!(
                "RoPE scaling of the type `{other}`, only linear and llama3"
            )));
        }
    };
    Ok(Rope {
        theta: inner_or_outer("rope_theta")?.unwrap_or(10_000.0),
        scaling,
    })
}
