//! Gemma 4's text decoder.

use super::{Architecture, Family, activation, rope_json, windows};
use crate::Error;
use crate::config::{
    LayerConfig, LayerRope, MAX_DIM, MAX_HEAD_DIM, MAX_HEADS, MAX_VOCAB_SIZE, ModelConfig,
    PerLayerEmbedding,
};
use crate::json::JsonObject;

/// Without `layer_types`, the last of so many layers sees the whole context.
const PERIOD: usize = 6;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    family: Family::Gemma4,
    model_type: "gemma4_text",
    class: "Gemma4ForCausalLM",
    defaults: r#"{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention":
                {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        }}"#,
    adjust,
};

fn adjust(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.qk_norm = true;
    model.value_norm = true;
    model.output_norms = true;
    model.layer_scalars = true;
    model.activation = activation(json, "hidden_activation")?;
    model.embedding_scale = Some((model.dim as f32).sqrt());
    model.score_scale = Some(1.0);
    model.logit_cap = json.factor("final_logit_softcapping")?;
    model.per_layer_embedding = per_layer_embedding(json)?;

    windows(json, model, |layer| !(layer + 1).is_multiple_of(PERIOD))?;
    // `transformers` makes it so, whatever `layer_types` says.
    if let Some(last) = model.layers.last_mut() {
        last.window = None;
    }
    let local = json
        .object("rope_parameters")?
        .object("sliding_attention")?;
    model.local_rope = Some(rope_json::rope(json, &local, "rope_local_base_freq")?);
    let values_from_keys = json.flag("attention_k_eq_v")?;
    for layer in &mut model.layers {
        match layer.window {
            Some(_) => layer.rope = LayerRope::Local,
            None => layer.values_from_keys = values_from_keys,
        }
    }
    read_head_sizes(json, model)?;
    share_caches(json, model)
}

fn per_layer_embedding(json: &JsonObject) -> Result<Option<PerLayerEmbedding>, Error> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    if json.value(WIDTH).is_none_or(|width| width == 0) {
        return Ok(None);
    }
    Ok(Some(PerLayerEmbedding {
        dim: json.require_size(WIDTH, MAX_DIM)?,
        rows: json.require_size("vocab_size_per_layer_input", MAX_VOCAB_SIZE)?,
    }))
}

/// The first releases have keys for the layers that see the whole context, and later ones a list.
fn read_head_sizes(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    const LIST: &str = "per_layer_config";
    if json.value(LIST).is_none() {
        let head_dim = json.size("global_head_dim", MAX_HEAD_DIM)?;
        let kv_heads = json.size("num_global_key_value_heads", MAX_HEADS)?;
        for layer in model.layers.iter_mut().filter(|it| it.window.is_none()) {
            layer.head_dim = head_dim;
            layer.kv_heads = kv_heads.filter(|_| layer.values_from_keys);
        }
    }
    let list = json.object(LIST)?;
    for (number, _) in list.entries() {
        let index = number.parse::<usize>().ok();
        let Some(layer) = index.and_then(|index| model.layers.get_mut(index)) else {
            return Err(json.invalid(format!("`{LIST}` has `{number}`, which is no layer")));
        };
        let own = list.object(number)?;
        let is_other = |key: &&str| !["head_dim", "num_key_value_heads"].contains(key);
        if let Some(key) = own.entries().map(|(key, _)| key).find(is_other) {
            return Err(json.unsupported(format!("`{key}` for a single layer (`{LIST}`)")));
        }
        layer.head_dim = own.size("head_dim", MAX_HEAD_DIM)?;
        layer.kv_heads = own.size("num_key_value_heads", MAX_HEADS)?;
    }

    // Layers of one type share their RoPE, and perhaps a cache.
    let sizes = |layer: &LayerConfig| {
        let head_dim = layer.head_dim.unwrap_or(model.head_dim);
        (head_dim, layer.kv_heads.unwrap_or(model.kv_heads))
    };
    for layer in &model.layers {
        let first = model.layers.iter().find(|it| it.window == layer.window);
        if first.is_some_and(|first| sizes(first) != sizes(layer)) {
            let feature = format!("layers of one type with different heads (`{LIST}`)");
            return Err(json.unsupported(feature));
        }
    }
    Ok(())
}

/// Each of the last layers reads the latest cache of its own type.
fn share_caches(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    const COUNT: &str = "num_kv_shared_layers";
    let count: usize = json.get(COUNT)?.unwrap_or(0);
    let is_wide = json.flag("use_double_wide_mlp")?;
    let first_reader = model.layers.len().saturating_sub(count);
    let (writers, readers) = model.layers.split_at_mut(first_reader);
    for reader in readers {
        reader.cache_of = writers.iter().rposition(|it| it.window == reader.window);
        if reader.cache_of.is_none() {
            return Err(json.invalid(format!(
                "`{COUNT}` is {count}, which leaves a type of layer with no cache to read"
            )));
        }
        reader.hidden_dim = is_wide.then_some(2 * model.hidden_dim);
    }
    Ok(())
}
