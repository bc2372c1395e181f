//! `config.json`, as `transformers` 4 and 5 write it.

use super::family::{ARCHITECTURES, Architecture};
use super::{
    Activation, Biases, MAX_DIM, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN_DIM, MAX_LAYERS,
    MAX_POSITIONS, MAX_VOCAB_SIZE, ModelConfig, RopeScaling, Sizes, refuse_other_layers, rope_json,
};
use crate::Error;
use crate::json::JsonObject;

const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// The models that put an image encoder before a decoder that we know.
const WITH_VISION: [&str; 5] = ["gemma3", "gemma4", "lfm2_vl", "mistral3", "qwen3_5"];
/// Phi-3's folders bring the code that has since become part of `transformers`.
const ADOPTED_CODE: &str = "modeling_phi3.Phi3ForCausalLM";

/// The decoder's own settings, if `json` describes a model that sees images too.
pub(super) fn text_config(json: &JsonObject) -> Result<Option<JsonObject>, Error> {
    let model_type = json.get::<String>("model_type")?;
    if !model_type.is_some_and(|it| WITH_VISION.contains(&it.as_str())) {
        return Ok(None);
    }
    refuse_other_features(json)?;
    let tied = json.get("tie_word_embeddings")?.unwrap_or(true);
    let defaults = format!(r#"{{"tie_word_embeddings": {tied}}}"#);
    Ok(Some(json.object("text_config")?.with_defaults(&defaults)))
}

pub(super) fn parse(json: &JsonObject) -> Result<ModelConfig, Error> {
    let architecture = architecture(json)?;
    let json = &json.with_defaults(architecture.defaults);
    let dim = json.require_size("hidden_size", MAX_DIM)?;
    let layers = json.require_size("num_hidden_layers", MAX_LAYERS)?;
    let heads = json.require_size("num_attention_heads", MAX_HEADS)?;
    refuse_other_features(json)?;

    let attention_bias = json.flag("attention_bias")?;
    let sizes = Sizes {
        dim,
        layers,
        heads,
        kv_heads: json
            .size("num_key_value_heads", MAX_HEADS)?
            .unwrap_or(heads),
        head_dim: json.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(dim / heads),
        hidden_dim: json.require_size("intermediate_size", MAX_HIDDEN_DIM)?,
        vocab_size: json.require_size("vocab_size", MAX_VOCAB_SIZE)?,
    };
    let rope = rope_json::rope(json, &rope_json::settings(json)?, "rope_theta")?;
    let mut model = ModelConfig {
        family: architecture.family,
        norm_epsilon: json.get("rms_norm_eps")?.unwrap_or(1e-6),
        max_positions: json.size("max_position_embeddings", MAX_POSITIONS)?,
        tied_embeddings: json.flag("tie_word_embeddings")?,
        biases: Biases {
            qkv: attention_bias,
            attention_output: attention_bias,
            mlp: false,
        },
        activation: activation(json, "hidden_act")?,
        ..ModelConfig::llama(sizes, rope)
    };
    (architecture.adjust)(json, &mut model)?;
    refuse_other_layers(json, &model)?;
    refuse_other_rope(json, &model)?;
    Ok(model)
}

pub(crate) fn activation(json: &JsonObject, key: &str) -> Result<Activation, Error> {
    match json.get::<String>(key)?.as_deref() {
        None | Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu") => Ok(Activation::Gelu),
        Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Activation::GeluTanh),
        Some(name) => Err(json.unsupported(format!(
            "the activation `{name}` (`{key}`), only silu and gelu"
        ))),
    }
}

/// How many channels of a head `partial_rotary_factor` turns.
pub(super) fn rotary_dim(json: &JsonObject, head_dim: usize) -> Result<usize, Error> {
    let part: Option<f64> = json.get("partial_rotary_factor")?;
    Ok(part.map_or(head_dim, |part| (head_dim as f64 * part) as usize))
}

fn architecture(json: &JsonObject) -> Result<&'static Architecture, Error> {
    let model_type: Option<String> = json.get("model_type")?;
    let classes: Vec<String> = json.get("architectures")?.unwrap_or_default();
    let class = classes.first();
    // Early conversions spell the class `LLaMAForCausalLM`.
    let by_class = class.map(|name| {
        ARCHITECTURES
            .iter()
            .find(|it| name.eq_ignore_ascii_case(it.class))
    });
    let by_type = model_type
        .as_ref()
        .map(|name| ARCHITECTURES.iter().find(|it| name == it.model_type));
    let known = match (by_type, by_class) {
        (Some(Some(row)), Some(Some(other))) => Some(row).filter(|_| row.family == other.family),
        (Some(row), None) | (None, Some(row)) => row,
        _ => None,
    };
    known.ok_or_else(|| {
        let name = match (class, &model_type) {
            (Some(class), Some(model_type)) => format!("{class} (model_type `{model_type}`)"),
            (Some(name), None) | (None, Some(name)) => format!("`{name}`"),
            (None, None) => "with no name".into(),
        };
        let mut decoders = [json.clone()].into_iter().chain(json.object("text_config"));
        let has_experts = |decoder: JsonObject| {
            let count = |key| decoder.value(key).and_then(|it| it.as_u64());
            EXPERT_COUNTS.into_iter().any(|key| count(key) > Some(1))
        };
        if decoders.any(has_experts) {
            return json.unsupported(format!("mixtures of experts, such as {name}"));
        }
        let classes: Vec<_> = ARCHITECTURES.iter().map(|known| known.class).collect();
        let supported = classes.join(", ");
        json.unsupported(format!("the architecture {name}; it supports {supported}"))
    })
}

pub(crate) fn refuse_quantized(json: &JsonObject) -> Result<(), Error> {
    for key in ["quantization_config", "quantization", "compression_config"] {
        if let Some(settings) = json.value(key) {
            let method = settings["quant_method"]
                .as_str()
                .map(|method| format!(": {method}"));
            return Err(Error::Quantized {
                path: json.path.clone(),
                setting: format!("`{key}`{}", method.unwrap_or_default()),
            });
        }
    }
    Ok(())
}

fn refuse_other_features(json: &JsonObject) -> Result<(), Error> {
    refuse_quantized(json)?;
    // Gemma 4 has a switch, without which its number of experts means nothing.
    let has_experts: Option<bool> = json.get("enable_moe_block")?;
    if has_experts == Some(true) {
        return Err(json.unsupported("mixtures of experts (`enable_moe_block`)"));
    }
    for key in EXPERT_COUNTS {
        if has_experts.is_none() && json.get::<u64>(key)?.is_some_and(|experts| experts > 1) {
            return Err(json.unsupported(format!("mixtures of experts (`{key}`)")));
        }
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
    // With `vision`, only the tokens of a picture see later ones.
    let bidirectional = json.value("use_bidirectional_attention");
    if bidirectional.is_some_and(|it| it != false && it != "vision") {
        return Err(json.unsupported("bidirectional attention (`use_bidirectional_attention`)"));
    }
    let code = json.object("auto_map")?;
    let is_adopted = |name: &str| name.ends_with(ADOPTED_CODE);
    if code
        .value("AutoModelForCausalLM")
        .is_some_and(|it| !it.as_str().is_some_and(is_adopted))
    {
        return Err(json.unsupported("models that bring their own code (`auto_map`)"));
    }
    Ok(())
}

/// Refuses the settings of RoPE that only other families than the model's have.
fn refuse_other_rope(json: &JsonObject, model: &ModelConfig) -> Result<(), Error> {
    let family = model.family;
    let settings = rope_json::settings(json)?.or(json.clone());
    let stated = match model.rope.scaling {
        // It takes the factor for itself, and pairs the channels of the whole head.
        RopeScaling::Proportional { .. } => model.head_dim,
        _ => rotary_dim(&settings, model.head_dim)?,
    };
    if stated != model.rotary_dim {
        return Err(json.unsupported(format!(
            "partial rotary embeddings (`partial_rotary_factor`) in a {family} model"
        )));
    }
    for key in ["rope_scaling", "rope_parameters"] {
        if let Some((layer_type, _)) = json.object(key)?.entries().find(|(_, it)| it.is_object())
            && (model.local_rope.is_none() || key == "rope_scaling")
        {
            return Err(json.unsupported(format!(
                "RoPE settings for each layer type (`{layer_type}`) in a {family} model"
            )));
        }
    }
    Ok(())
}
