//! What sets each family apart, as `transformers` defines it.

mod gemma4;
mod lfm2;
mod qwen3_5;

use std::fmt;

use super::config_json::{activation, rotary_dim};
use super::rope_json::{self, ORIGINAL_POSITIONS};
use super::{LayerRope, MAX_HIDDEN_DIM, MAX_LAYERS, MAX_POSITIONS, ModelConfig, QueryScaling};
use crate::Error;
use crate::json::JsonObject;

/// A line of models that share an architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 2 and 3.x, and models of their architecture such as SmolLM2.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Qwen3.
    Qwen3,
    /// The text decoder of Qwen3.5.
    Qwen3_5,
    /// LFM2 and LFM2.5.
    Lfm2,
    /// Granite 3.x, and the dense models of Granite 4.0.
    Granite,
    /// SmolLM3.
    SmolLm3,
    /// Mistral and Ministral.
    Mistral,
    /// Phi-3, Phi-3.5 and Phi-4-mini.
    Phi3,
    /// Gemma 2.
    Gemma2,
    /// The text models of Gemma 3.
    Gemma3,
    /// The dense text models of Gemma 4.
    Gemma4,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One `model_type` of `config.json`.
pub(super) struct Architecture {
    pub family: Family,
    pub model_type: &'static str,
    pub class: &'static str,
    /// The values of keys that the file leaves out, where they are not Llama's. A JSON object.
    pub defaults: &'static str,
    /// Changes what the common keys gave into the family's own maths.
    pub adjust: fn(&JsonObject, &mut ModelConfig) -> Result<(), Error>,
}

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture {
        family: Family::Llama,
        model_type: "llama",
        class: "LlamaForCausalLM",
        defaults: "{}",
        adjust: llama,
    },
    Architecture {
        family: Family::Qwen2,
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        defaults: r#"{"sliding_window": 4096}"#,
        adjust: qwen2,
    },
    Architecture {
        family: Family::Qwen3,
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        defaults: r#"{"head_dim": 128, "sliding_window": 4096}"#,
        adjust: qwen3,
    },
    qwen3_5::ARCHITECTURE,
    lfm2::ARCHITECTURE,
    Architecture {
        family: Family::Granite,
        model_type: "granite",
        class: "GraniteForCausalLM",
        defaults: "{}",
        adjust: granite,
    },
    Architecture {
        family: Family::Granite,
        model_type: "granitemoehybrid",
        class: "GraniteMoeHybridForCausalLM",
        defaults: r#"{"num_local_experts": 8, "layer_types": ["mamba"]}"#,
        adjust: granite4,
    },
    Architecture {
        family: Family::SmolLm3,
        model_type: "smollm3",
        class: "SmolLM3ForCausalLM",
        defaults: r#"{"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true}"#,
        adjust: smollm3,
    },
    Architecture {
        family: Family::Mistral,
        model_type: "mistral",
        class: "MistralForCausalLM",
        defaults: r#"{"num_key_value_heads": 8, "sliding_window": 4096}"#,
        adjust: mistral,
    },
    Architecture {
        family: Family::Mistral,
        model_type: "ministral",
        class: "MinistralForCausalLM",
        defaults: r#"{"num_key_value_heads": 8, "sliding_window": 4096}"#,
        adjust: mistral,
    },
    Architecture {
        family: Family::Mistral,
        model_type: "ministral3",
        class: "Ministral3ForCausalLM",
        defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}"#,
        adjust: ministral3,
    },
    Architecture {
        family: Family::Phi3,
        model_type: "phi3",
        class: "Phi3ForCausalLM",
        defaults: r#"{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}"#,
        adjust: phi3,
    },
    Architecture {
        family: Family::Gemma2,
        model_type: "gemma2",
        class: "Gemma2ForCausalLM",
        defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
            "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}"#,
        adjust: gemma2,
    },
    Architecture {
        family: Family::Gemma3,
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
        defaults: r#"{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": true, "vocab_size": 262208, "sliding_window": 4096,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4}"#,
        adjust: gemma3,
    },
    gemma4::ARCHITECTURE,
];

fn llama(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.biases.mlp = json.flag("mlp_bias")?;
    Ok(())
}

fn qwen2(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.biases.qkv = true;
    model.biases.attention_output = false;
    qwen_windows(json, model)
}

fn qwen3(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.qk_norm = true;
    qwen_windows(json, model)
}

/// Qwen's configs name a window even where no layer uses it.
fn qwen_windows(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    if !json.flag("use_sliding_window")? {
        return Ok(());
    }
    let first: usize = json.get("max_window_layers")?.unwrap_or(28);
    windows(json, model, |layer| layer >= first)
}

fn granite(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.embedding_scale = json.factor("embedding_multiplier")?;
    model.residual_scale = json.factor("residual_multiplier")?;
    model.logit_scale = json.factor("logits_scaling")?.map(f32::recip);
    model.score_scale = json.factor("attention_multiplier")?.or(Some(1.0));
    llama(json, model)
}

/// With no experts, all that is left of the MLP is the part that they would share.
fn granite4(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    if json.get::<u64>("num_local_experts")? != Some(0) {
        return Err(json.unsupported("mixtures of experts (`num_local_experts`)"));
    }
    model.hidden_dim = json.require_size("shared_intermediate_size", MAX_HIDDEN_DIM)?;
    let has_rope = json
        .value("position_embedding_type")
        .is_some_and(|it| it == "rope");
    model.drop_rope(|_| !has_rope);
    granite(json, model)
}

fn smollm3(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    let interval = json
        .size("no_rope_layer_interval", MAX_LAYERS)?
        .unwrap_or(4);
    // Despite the key's name, a 1 stands for a layer that has RoPE.
    let listed: Option<Vec<u8>> = for_each_layer(json, "no_rope_layers", model)?;
    let lacks_rope = |layer: usize| match &listed {
        Some(has_rope) => has_rope[layer] == 0,
        None => (layer + 1).is_multiple_of(interval),
    };
    model.drop_rope(lacks_rope);
    if json.flag("use_sliding_window")? {
        windows(json, model, lacks_rope)?;
    }
    llama(json, model)
}

fn mistral(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    windows(json, model, |_| true)
}

fn ministral3(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    let rope = rope_json::settings(json)?;
    model.query_scaling = Some(QueryScaling {
        beta: match rope.require::<f32>("llama_4_scaling_beta")? {
            0.0 => 0.0,
            _ => rope.factor("llama_4_scaling_beta")?.unwrap_or_default(),
        },
        period: rope.require_size(ORIGINAL_POSITIONS, MAX_POSITIONS)?,
    });
    mistral(json, model)
}

fn phi3(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    let settings = rope_json::settings(json)?.or(json.clone());
    model.rotary_dim = rotary_dim(&settings, model.head_dim)?;
    windows(json, model, |_| true)
}

fn gemma(json: &JsonObject, model: &mut ModelConfig, period: usize) -> Result<(), Error> {
    model.output_norms = true;
    model.norm_weights_less_one = true;
    model.activation = activation(json, "hidden_activation")?;
    model.embedding_scale = Some((model.dim as f32).sqrt());
    model.score_scale = json
        .factor("query_pre_attn_scalar")?
        .map(|it| it.sqrt().recip());
    model.logit_cap = json.factor("final_logit_softcapping")?;
    windows(json, model, |layer| !(layer + 1).is_multiple_of(period))
}

fn gemma2(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.score_cap = json.factor("attn_logit_softcapping")?;
    gemma(json, model, 2)
}

fn gemma3(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.qk_norm = true;
    let period = json.size("sliding_window_pattern", MAX_LAYERS)?;
    gemma(json, model, period.unwrap_or(6))?;
    let local = json
        .object("rope_parameters")?
        .object("sliding_attention")?;
    model.local_rope = Some(rope_json::rope(json, &local, "rope_local_base_freq")?);
    for layer in model.layers.iter_mut().filter(|it| it.window.is_some()) {
        layer.rope = LayerRope::Local;
    }
    Ok(())
}

/// Gives `sliding_window` to the layers that `layer_types` names, or else that `is_local` accepts.
fn windows(
    json: &JsonObject,
    model: &mut ModelConfig,
    is_local: impl Fn(usize) -> bool,
) -> Result<(), Error> {
    let window = json.size("sliding_window", MAX_POSITIONS)?;
    let types: Option<Vec<String>> = for_each_layer(json, "layer_types", model)?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let listed = types.as_ref().map(|it| it[index] == "sliding_attention");
        layer.window = window.filter(|_| listed.unwrap_or_else(|| is_local(index)));
    }
    Ok(())
}

/// The list under `key`, which has an entry for every layer.
fn for_each_layer<T: serde::de::DeserializeOwned>(
    json: &JsonObject,
    key: &str,
    model: &ModelConfig,
) -> Result<Option<Vec<T>>, Error> {
    match json.get::<Vec<T>>(key)? {
        Some(list) if list.len() < model.layers.len() => Err(json.invalid(format!(
            "`{key}` has {} entries for {} layers",
            list.len(),
            model.layers.len()
        ))),
        list => Ok(list),
    }
}
