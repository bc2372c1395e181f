//! `params.json`, as Meta and ExecuTorch write it.

use ptero_problem::problem;
use serde_json::Value;

use super::config_json::rotary_dim;
use super::rope_json::{self, ORIGINAL_POSITIONS};
use super::{
    Biases, Family, MAX_DIM, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN_DIM, MAX_LAYERS, MAX_POSITIONS,
    MAX_VOCAB_SIZE, ModelConfig, Rope, RopeScaling, Sizes, refuse_other_layers,
};
use crate::Error;
use crate::json::JsonObject;

const KEYS_READ: &[&str] = &[
    "attention_qkv_bias",
    "dim",
    "ffn_dim_multiplier",
    "head_dim",
    "hidden_dim",
    "high_freq_factor",
    "layer_types",
    "lora_args",
    "max_position_embeddings",
    "multiple_of",
    "n_heads",
    "n_kv_heads",
    "n_layers",
    "norm_eps",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "qk_norm_before_rope",
    "quantization_args",
    "rope_freq_base",
    "rope_scale_factor",
    "rope_scaling_long_factor",
    "rope_scaling_short_factor",
    "rope_theta",
    "sliding_window",
    "use_hf_rope",
    "use_qk_norm",
    "use_scaled_rope",
    "vocab_size",
];

/// Settings of training or of another exporter, which are no part of the model's maths.
const KEYS_WITHOUT_EFFECT: &[&str] = &[
    "bos_count",
    "bos_idx",
    "device",
    "dropout",
    "enable_dynamic_shape",
    "eos_count",
    "eos_idx",
    "generate_full_logits",
    "kv_io_bit_width",
    "max_batch_size",
    "max_context_len",
    "max_seq_len",
    "model_architecture",
    "use_kv_cache",
    "use_sdpa_with_kv_cache_op",
];

pub(super) fn parse(
    json: &JsonObject,
    embedding_rows: impl FnOnce() -> Result<usize, Error>,
) -> Result<ModelConfig, Error> {
    refuse_other_features(json)?;
    let dim = json.require_size("dim", MAX_DIM)?;
    let heads = json.require_size("n_heads", MAX_HEADS)?;
    let qk_norm = json.flag("use_qk_norm")?;
    if qk_norm && !json.flag("qk_norm_before_rope")? {
        return Err(
            json.unsupported("a Q/K norm after RoPE (`use_qk_norm` without `qk_norm_before_rope`)")
        );
    }
    let biases = Biases {
        qkv: json.flag("attention_qkv_bias")?,
        ..Biases::default()
    };
    let sizes = Sizes {
        dim,
        layers: json.require_size("n_layers", MAX_LAYERS)?,
        heads,
        kv_heads: json.size("n_kv_heads", MAX_HEADS)?.unwrap_or(heads),
        head_dim: json.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(dim / heads),
        hidden_dim: hidden_dim(json, dim)?,
        // Llama 2 leaves the size open with a -1.
        vocab_size: match json.value("vocab_size") {
            Some(size) if size != -1 => json.require_size("vocab_size", MAX_VOCAB_SIZE)?,
            _ => embedding_rows()?,
        },
    };
    let mut model = ModelConfig {
        family: match (qk_norm, biases.qkv) {
            (true, _) => Family::Qwen3,
            (false, true) => Family::Qwen2,
            (false, false) => Family::Llama,
        },
        norm_epsilon: json.get("norm_eps")?.unwrap_or(1e-5),
        max_positions: json.size("max_position_embeddings", MAX_POSITIONS)?,
        qk_norm,
        biases,
        ..ModelConfig::llama(sizes, rope(json, dim)?)
    };
    read_phi_and_mistral(json, &mut model)?;
    refuse_other_layers(json, &model)?;
    Ok(model)
}

/// ExecuTorch's keys for Phi-4-mini, and the window in Mistral's own files.
fn read_phi_and_mistral(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.rotary_dim = rotary_dim(json, model.head_dim)?;
    if model.rotary_dim != model.head_dim && !json.flag("use_hf_rope")? {
        return Err(json.unsupported("partial rotary embeddings without `use_hf_rope`"));
    }
    if let Some(short_factors) = json.get("rope_scaling_short_factor")? {
        let original_positions = json.require_size(ORIGINAL_POSITIONS, MAX_POSITIONS)?;
        let longest = json.require_size("max_position_embeddings", MAX_POSITIONS)?;
        let factor = longest as f64 / original_positions as f64;
        model.rope.scaling = RopeScaling::LongRope {
            short_factors,
            long_factors: json.require("rope_scaling_long_factor")?,
            original_positions,
            attention_factor: rope_json::long_rope_attention_factor(factor, original_positions),
        };
        model.family = Family::Phi3;
    }
    if let Some(window) = json.size("sliding_window", MAX_POSITIONS)? {
        model
            .layers
            .iter_mut()
            .for_each(|layer| layer.window = Some(window));
        model.family = Family::Mistral;
    }
    Ok(())
}

/// The file names no architecture, so any key that we do not know may change the maths.
fn refuse_other_features(json: &JsonObject) -> Result<(), Error> {
    for (key, value) in json.entries() {
        if KEYS_READ.contains(&key) || KEYS_WITHOUT_EFFECT.contains(&key) || is_neutral(key, value)
        {
            continue;
        }
        let feature = match key {
            "moe" | "moe_args" | "num_experts" => "mixtures of experts",
            "act_fn" => "activations other than silu",
            _ => "this setting",
        };
        return Err(json.unsupported(problem!(
            "{feature} in a params.json (`{key}` is {value})";
            "try the model's Hugging Face weights and config.json"
        )));
    }
    Ok(())
}

fn is_neutral(key: &str, value: &Value) -> bool {
    match key {
        "act_fn" => value == "silu",
        "attention_type" => value == "mha",
        "norm_type" => value == "rmsnorm",
        "embedding_scale_factor" | "scale_query_by" => value == 1.0,
        "apply_embedding" | "apply_output" | "qk_norm_affine" | "use_ffn_norm" => value == true,
        _ => value == false,
    }
}

fn hidden_dim(json: &JsonObject, dim: usize) -> Result<usize, Error> {
    if let Some(stated) = json.size("hidden_dim", MAX_HIDDEN_DIM)? {
        return Ok(stated);
    }
    let multiplier: f64 = json.get("ffn_dim_multiplier")?.unwrap_or(1.0);
    let multiple = json.size("multiple_of", MAX_HIDDEN_DIM)?.unwrap_or(256);
    let width = (multiplier * (8 * dim / 3) as f64) as usize;
    Ok(width.checked_next_multiple_of(multiple).unwrap_or(width))
}

fn rope(json: &JsonObject, dim: usize) -> Result<Rope, Error> {
    // Meta's files leave the factor out. It is 32 for Llama 3.2 1B and 3B, which are the only
    // ones narrower than Llama 3.1 8B, and 8 for the rest.
    let implied_factor = if dim < 4096 { 32.0 } else { 8.0 };
    let scaling = if json.flag("use_scaled_rope")? {
        RopeScaling::Llama3 {
            factor: json.get("rope_scale_factor")?.unwrap_or(implied_factor),
            low_freq_factor: 1.0,
            high_freq_factor: json.get("high_freq_factor")?.unwrap_or(4.0),
            original_positions: 8192,
        }
    } else {
        RopeScaling::None
    };
    let theta = json.get("rope_theta")?.or(json.get("rope_freq_base")?);
    Ok(Rope {
        theta: theta.unwrap_or(10_000.0),
        scaling,
    })
}
