//! Qwen3.5's text decoder: most layers have the gated delta rule, and the others gated attention.

use super::{Architecture, Family, for_each_layer};
use crate::Error;
use crate::config::config_json::rotary_dim;
use crate::config::layer::taps;
use crate::config::{
    Activation, DeltaRuleConfig, MAX_HEADS, MAX_LAYERS, MixerConfig, ModelConfig, rope_json,
};
use crate::json::JsonObject;

/// A head's state grows with the square of this.
const MAX_DELTA_HEAD_DIM: usize = 512;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    family: Family::Qwen3_5,
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128}"#,
    adjust,
};

fn adjust(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    if model.activation != Activation::Silu {
        return Err(json.unsupported("another activation than silu in Qwen3.5 (`hidden_act`)"));
    }
    model.qk_norm = true;
    model.attention_gate = true;
    model.norm_weights_less_one = true;
    // For text, the three sections of its RoPE all have the token's position.
    let rope = rope_json::settings(json)?.or(json.clone());
    model.rotary_dim = rotary_dim(&rope, model.head_dim)?;

    let delta_rule = MixerConfig::DeltaRule(delta_rule(json)?);
    let types: Option<Vec<String>> = for_each_layer(json, "layer_types", model)?;
    let interval = json.require_size("full_attention_interval", MAX_LAYERS)?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let listed = types.as_ref().map(|it| it[index] == "linear_attention");
        if listed.unwrap_or(!(index + 1).is_multiple_of(interval)) {
            layer.mixer = delta_rule;
        }
    }
    Ok(())
}

fn delta_rule(json: &JsonObject) -> Result<DeltaRuleConfig, Error> {
    let key_heads = json.require_size("linear_num_key_heads", MAX_HEADS)?;
    let value_heads = json.require_size("linear_num_value_heads", MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(json.invalid(format!(
            "`linear_num_value_heads` is {value_heads}, but must be a multiple of the {key_heads} \
             of `linear_num_key_heads`"
        )));
    }
    Ok(DeltaRuleConfig {
        key_heads,
        key_dim: json.require_size("linear_key_head_dim", MAX_DELTA_HEAD_DIM)?,
        value_heads,
        value_dim: json.require_size("linear_value_head_dim", MAX_DELTA_HEAD_DIM)?,
        taps: taps(json, "linear_conv_kernel_dim")?,
    })
}
