//! LFM2 and LFM2.5: most layers have a short convolution in place of attention.

use super::{Architecture, Family, for_each_layer};
use crate::Error;
use crate::config::layer::taps;
use crate::config::{Activation, Biases, MAX_HIDDEN_DIM, MixerConfig, ModelConfig};
use crate::json::JsonObject;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    family: Family::Lfm2,
    model_type: "lfm2",
    class: "Lfm2ForCausalLM",
    defaults: r#"{"num_key_value_heads": 8, "intermediate_size": 12288, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}"#,
    adjust,
};

fn adjust(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.qk_norm = true;
    model.biases = Biases::default();
    model.activation = Activation::Silu;
    model.norm_epsilon = json.get("norm_eps")?.unwrap_or(1e-5);
    model.tied_embeddings = json.get("tie_embedding")?.unwrap_or(model.tied_embeddings);
    model.hidden_dim = mlp_width(json, model.hidden_dim)?;

    let convolution = MixerConfig::ShortConv {
        taps: taps(json, "conv_L_cache")?,
        biased: json.flag("conv_bias")?,
    };
    let types: Option<Vec<String>> = for_each_layer(json, "layer_types", model)?;
    let attending: Option<Vec<usize>> = json.get("full_attn_idxs")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let convolves = match &types {
            Some(types) => types[index] == "conv",
            None => attending.as_ref().is_some_and(|it| !it.contains(&index)),
        };
        if convolves {
            layer.mixer = convolution;
        }
    }
    Ok(())
}

fn mlp_width(json: &JsonObject, intermediate_size: usize) -> Result<usize, Error> {
    let stated = json.size("block_ff_dim", MAX_HIDDEN_DIM)?;
    let stated = stated.unwrap_or(intermediate_size);
    if !json.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let two_thirds = 2 * stated / 3;
    let Some(multiplier) = json.get::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(two_thirds);
    };
    // The cast saturates, and a width beyond the limit is refused with the other sizes.
    let scaled = (multiplier * two_thirds as f64) as u32 as usize;
    Ok(scaled.next_multiple_of(json.require_size("block_multiple_of", MAX_HIDDEN_DIM)?))
}
