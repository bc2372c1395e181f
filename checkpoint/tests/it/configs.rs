//! `config.json` and `params.json`.

use std::fs;

use ptero_checkpoint::{Error, ModelConfig, RopeScaling};
use ptero_tests::{Family, Variant, as_people_save, assert_fails};
use serde_json::{Value, json};

use super::tiny;
use crate::support::resolve;

/// The folder holds no weights, so what is refused here is refused before any is read.
fn read(name: &str, content: impl AsRef<[u8]>) -> Result<ModelConfig, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    Ok(resolve(folder.path())?.config().clone())
}

fn changed(mut base: Value, changes: Value) -> String {
    let changes = changes.as_object().unwrap().clone();
    base.as_object_mut().unwrap().extend(changes);
    format!("{base:#}")
}

fn config(changes: Value) -> Result<ModelConfig, Error> {
    read(
        "config.json",
        changed(tiny(Family::Llama32).config_json(), changes),
    )
}

fn params(changes: Value) -> Result<ModelConfig, Error> {
    read(
        "params.json",
        changed(tiny(Family::Llama32).params_json(), changes),
    )
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (changes, name) in [
        (
            json!({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}),
            "MambaForCausalLM",
        ),
        (
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "LlamaForSequenceClassification",
        ),
        (
            json!({"architectures": null, "model_type": "mixtral"}),
            "mixtral",
        ),
        (json!({"hidden_act": "relu2"}), "relu2"),
        (json!({"num_local_experts": 8}), "experts"),
        (
            json!({"quantization_config": {"quant_method": "awq"}}),
            "awq",
        ),
        (
            json!({"layer_types": ["sliding_attention"]}),
            "sliding window",
        ),
        (
            json!({"layer_types": ["linear_attention"]}),
            "linear_attention",
        ),
        (
            json!({"rope_scaling": null, "rope_parameters": {"rope_type": "dynamic"}}),
            "dynamic",
        ),
        (json!({"partial_rotary_factor": 0.5}), "partial rotary"),
        (json!({"rope_interleaved": true}), "interleaved"),
        (
            json!({"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
            "own code",
        ),
    ] {
        assert_fails(config(changes), &["config.json", "does not support", name]);
    }
    for (changes, name) in [
        (json!({"moe_args": {"num_experts": 16}}), "experts"),
        (
            json!({"quantization_args": {"group_size": 32, "scheme": "fp8"}}),
            "fp8",
        ),
        (json!({"lora_args": {"rank": 16}}), "LoRA"),
        (json!({"act_fn": "gelu_approx"}), "gelu_approx"),
        (json!({"use_qk_norm": true}), "after RoPE"),
        (
            json!({"no_rope_layer_interval": 4}),
            "no_rope_layer_interval",
        ),
    ] {
        assert_fails(params(changes), &["params.json", "does not support", name]);
    }
}

#[test]
fn what_a_family_cannot_be_is_named() {
    let long_rope = json!({"type": "longrope", "short_factor": [1], "long_factor": [1]});
    for (variant, changes, expected) in [
        (
            Variant::Granite4,
            json!({"layer_types": ["attention", "mamba"]}),
            "`mamba`",
        ),
        (
            Variant::Granite4,
            json!({"num_local_experts": 64}),
            "experts",
        ),
        (
            Variant::Granite3,
            json!({"logits_scaling": 0}),
            "`logits_scaling` is 0",
        ),
        (
            Variant::SmolLm3,
            json!({"no_rope_layers": [1]}),
            "1 entries for 2 layers",
        ),
        (
            Variant::Phi4Mini,
            json!({"rope_scaling": long_rope}),
            "6 short factors",
        ),
        (
            Variant::Phi3,
            json!({"partial_rotary_factor": 0.2}),
            "whole pairs",
        ),
        (
            Variant::Gemma3,
            json!({"use_bidirectional_attention": true}),
            "bidirectional",
        ),
        (
            Variant::Gemma2,
            json!({"attn_logit_softcapping": -1}),
            "attn_logit_softcapping",
        ),
        (
            Variant::Ministral,
            json!({"sliding_window": null}),
            "sets no window",
        ),
    ] {
        let refused = read("config.json", changed(variant.config_json(), changes));
        assert_fails(refused, &["config.json", expected]);
    }
}

#[test]
fn impossible_values_are_named() {
    for (changes, expected) in [
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"hidden_size": "64"}), "whole number"),
        (
            json!({"num_attention_heads": 0}),
            "`num_attention_heads` is 0",
        ),
        (
            json!({"num_hidden_layers": 1u64 << 40}),
            "`num_hidden_layers`",
        ),
        (json!({"num_key_value_heads": 3}), "cannot share 3"),
        (json!({"head_dim": 15}), "even"),
        (json!({"rms_norm_eps": 0}), "epsilon"),
        (json!({"rope_theta": -1}), "theta"),
        (
            json!({"rope_scaling": {"rope_type": "llama3"}}),
            "`factor` is missing",
        ),
    ] {
        assert_fails(config(changes), &["config.json", expected]);
    }
    assert_fails(
        params(json!({"ffn_dim_multiplier": 1e30})),
        &["MLP's width"],
    );
    assert_fails(
        read("config.json", "{\n\"dim\": 64,\n}"),
        &["JSON", "line 3"],
    );
    assert_fails(read("config.json", "{}"), &["neither"]);
    assert_fails(read("config.json", "<!DOCTYPE html>"), &["HTML page"]);
}

#[test]
fn no_value_under_any_key_causes_a_panic() {
    let values = json!([null, true, -1, 0, 1, 0.5, 1e300, u64::MAX, "", [], [[]], {}, {"a": {}}]);
    let model = tiny(Family::Llama32);
    let mut refused = 0;
    let variants = Variant::ALL.map(|it| ("config.json", it.config_json()));
    let llama = [
        ("config.json", model.config_json()),
        ("params.json", model.params_json()),
    ];
    for (name, base) in llama.into_iter().chain(variants) {
        for key in base.as_object().unwrap().keys() {
            for value in values.as_array().unwrap() {
                match read(name, changed(base.clone(), json!({key: value}))) {
                    Ok(config) => {
                        let frequencies = config.frequencies(&config.rope, 1);
                        assert!(frequencies.iter().all(|it| it.is_finite()));
                    }
                    Err(_) => refused += 1,
                }
            }
        }
    }
    assert!(refused > 200, "{refused}");
}

/// The shapes and factors are those in each model's `config.json` on the hub.
#[test]
fn metas_params_imply_the_width_and_the_rope_factor() {
    for (dim, multiplier, multiple, hidden_dim, expected) in [
        (2048, 1.5, 256, 8192, 32.0),
        (3072, 1.0, 256, 8192, 32.0),
        (4096, 1.3, 1024, 14336, 8.0),
    ] {
        let changes =
            json!({"dim": dim, "ffn_dim_multiplier": multiplier, "multiple_of": multiple});
        let config = params(changes).unwrap();
        assert_eq!(config.hidden_dim, hidden_dim);
        assert!(
            matches!(config.rope.scaling, RopeScaling::Llama3 { factor, .. } if factor == expected)
        );
    }
}

#[test]
fn configs_are_read_as_people_save_them() {
    let model = tiny(Family::Qwen3);
    for (name, json) in [
        ("config.json", model.config_json()),
        ("params.json", model.params_json()),
    ] {
        let text = format!("{json:#}\n");
        for saved in as_people_save(&text) {
            assert_eq!(read(name, saved).unwrap(), read(name, &text).unwrap());
        }
    }
}
