//! Where adapters are found, and which are refused. The exporter's tests check their maths.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_checkpoint::ModelSource;
use ptero_tests::{
    Dtype, Family, Run, Sandbox, Weight, Weights, assert_fails, edit_json, inputs,
    write_safetensors,
};
use serde_json::json;

use super::tiny;
use crate::support::{load, offline, open, quiet, resolve, try_values, values};

const OUTPUT: &str = "model.layers.0.self_attn.o_proj";
const MODULE: &str = "base_model.model.model.layers.0.self_attn.o_proj";

/// Adds 2 · 0.5 · 0.25 to each weight of the attention's output projection.
fn factors() -> Weights {
    let filled = |shape: [usize; 2], value| Weight {
        shape: shape.into(),
        values: vec![value; 64],
    };
    let a = (format!("{MODULE}.lora_A.weight"), filled([1, 64], 0.5));
    [
        a,
        (format!("{MODULE}.lora_B.weight"), filled([64, 1], 0.25)),
    ]
    .into()
}

pub fn write_adapter(folder: &Path, base: &str) {
    fs::create_dir_all(folder).unwrap();
    let config = json!({
        "peft_type": "LORA", "r": 1, "lora_alpha": 2, "base_model_name_or_path": base,
        "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": false, "revision": null,
    });
    fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
    write_safetensors(
        &folder.join("adapter_model.safetensors"),
        &factors(),
        Dtype::F32,
    );
}

/// The folders of a base model and of its adapter.
fn pair(sandbox: &Sandbox) -> (PathBuf, PathBuf) {
    tiny(Family::Llama32).write_hugging_face(&sandbox.path("base"));
    write_adapter(&sandbox.path("tuned"), "../base");
    (sandbox.path("base"), sandbox.path("tuned"))
}

#[test]
fn an_adapter_is_merged_however_it_is_given() {
    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let (plain, merged) = (open(&base).unwrap(), open(&adapter).unwrap());
    let output = [&plain, &merged].map(|it| it.weights[OUTPUT].load_real().unwrap());
    assert!(
        output[0]
            .iter()
            .map(|it| it + 0.25)
            .eq(output[1].iter().copied())
    );
    assert_ne!(plain.fingerprint, merged.fingerprint);
    let expected = try_values(&merged).unwrap();
    assert!(values(&adapter.join("adapter_model.safetensors")) == expected);

    // Meta's layout orders some rows otherwise, and the adapter does not know.
    tiny(Family::Llama32).write_meta(&sandbox.path("meta"));
    let mut options = offline();
    options.adapter = Some(adapter.clone());
    for name in ["base", "meta"] {
        let source = ModelSource::resolve(sandbox.path(name), &options, &quiet).unwrap();
        assert_eq!(source.name(), format!("{name}-tuned"));
        assert!(try_values(&load(&source).unwrap()).unwrap() == expected);
    }

    fs::copy(base.join("config.json"), adapter.join("config.json")).unwrap();
    assert!(values(&adapter) == expected);
    write_adapter(&base, "/gone");
    assert!(values(&base) == expected);
    assert!(resolve(&base).unwrap().notes()[0].contains("is merged"));

    edit_json(
        &adapter.join("adapter_config.json"),
        &json!({"lora_alpha": 3}),
    );
    edit_json(
        &adapter.join("adapter_config.json"),
        &json!({"use_rslora": true}),
    );
    assert_ne!(open(&adapter).unwrap().fingerprint, merged.fingerprint);
}

#[test]
fn an_adapter_beside_weights_that_include_it_is_not_merged_twice() {
    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let tensor = |(module, weight): (&String, &ptero_exir::Constant)| {
        let shape = weight.ty().shape.to_vec();
        let values = weight.load_real().unwrap();
        (format!("{module}.weight"), Weight { shape, values })
    };
    let merged = open(&adapter).unwrap().weights.iter().map(tensor).collect();
    write_safetensors(&base.join("model.safetensors"), &merged, Dtype::F32);
    write_adapter(&base, "maker/base");
    assert_fails(open(&base), &["merged twice", "option `adapter`"]);
    let mut options = offline();
    options.adapter = Some(base.clone());
    load(&ModelSource::resolve(&base, &options, &quiet).unwrap()).unwrap();
}

#[test]
fn a_fine_tunes_own_tokenizer_and_stop_ids_come_first() {
    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let source = resolve(&adapter).unwrap();
    assert!(source.tokenizer().unwrap().ends_with("base/tokenizer.json"));
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(base.join(name), adapter.join(name)).unwrap();
    }
    sandbox.write("tuned/generation_config.json", r#"{"eos_token_id": 7}"#);
    let source = resolve(&adapter).unwrap();
    assert!(
        source
            .tokenizer()
            .unwrap()
            .ends_with("tuned/tokenizer.json")
    );
    assert_eq!((source.name(), source.stop_ids()[0]), ("tuned", 7));
}

#[test]
fn an_adapters_folder_adds_to_its_bases_tokenizer_settings() {
    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let chat = |model: &Path| {
        resolve(model)
            .unwrap()
            .load_tokenizer()
            .unwrap()
            .chat
            .unwrap()
    };
    let template = json!({"chat_template": "the base's"});
    edit_json(&base.join("tokenizer_config.json"), &template);
    let mut expected = chat(&base);
    assert!(expected.bos_token.is_some() && expected.eos_token.is_some());

    sandbox.write("tuned/chat_template.jinja", "its own");
    let mut own = expected.clone();
    own.template = "its own".into();
    assert_eq!(chat(&adapter), own);

    fs::remove_file(adapter.join("chat_template.jinja")).unwrap();
    sandbox.write(
        "tuned/tokenizer_config.json",
        r#"{"eos_token": "<|eom_id|>"}"#,
    );
    expected.eos_token = Some("<|eom_id|>".into());
    assert_eq!(chat(&adapter), expected);

    // The tokens that the base's config adds belong to the base's tokenizer file.
    let added = json!({"additional_special_tokens": ["th"]});
    edit_json(&base.join("tokenizer_config.json"), &added);
    let is_added = || {
        let tokenizer = resolve(&adapter)
            .unwrap()
            .load_tokenizer()
            .unwrap()
            .tokenizer;
        tokenizer.is_special(tokenizer.token_to_id("th").unwrap())
    };
    assert!(is_added());
    fs::copy(base.join("tokenizer.json"), adapter.join("tokenizer.json")).unwrap();
    assert!(!is_added());
    assert_eq!(chat(&adapter), expected);
}

#[test]
fn an_adapter_of_mlx_is_merged_like_that_of_peft() {
    let sandbox = Sandbox::new();
    let (_, peft) = pair(&sandbox);
    let counting = |shape: [usize; 2], step: f32| Weight {
        shape: shape.into(),
        values: (0..64).map(|it| it as f32 * step).collect(),
    };
    let factors = [
        (format!("{MODULE}.lora_A.weight"), counting([1, 64], 0.5)),
        (format!("{MODULE}.lora_B.weight"), counting([64, 1], -1.0)),
    ];
    write_safetensors(
        &peft.join("adapter_model.safetensors"),
        &factors.into(),
        Dtype::F32,
    );

    fs::create_dir(sandbox.path("mlx")).unwrap();
    let config = json!({"model": "../base", "lora_parameters": {"rank": 1, "scale": 2.0}});
    sandbox.write("mlx/adapter_config.json", config.to_string());
    for (name, step) in [("adapters", 0.5), ("0000100_adapters", 0.25)] {
        let factors = [
            (format!("{OUTPUT}.lora_a"), counting([64, 1], step)),
            (format!("{OUTPUT}.lora_b"), counting([1, 64], -1.0)),
        ];
        let path = sandbox.path(format!("mlx/{name}.safetensors"));
        write_safetensors(&path, &factors.into(), Dtype::F32);
    }
    assert!(values(&sandbox.path("mlx")) == values(&peft));
    assert!(values(&sandbox.path("mlx/0000100_adapters.safetensors")) != values(&peft));
    edit_json(
        &sandbox.path("mlx/adapter_config.json"),
        &json!({"fine_tune_type": "dora"}),
    );
    assert_fails(open(&sandbox.path("mlx")), &["MLX", "mlx_lm.fuse"]);
}

#[test]
fn a_quantized_base_is_answered_with_the_command_that_works() {
    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let quantized = sandbox.path("base-bnb-4bit");
    tiny(Family::Llama32).write_hugging_face(&quantized);
    let method = json!({"quantization_config": {"quant_method": "bitsandbytes"}});
    edit_json(&quantized.join("config.json"), &method);
    write_adapter(&adapter, "../base-bnb-4bit");
    let [base, adapter] = [base, adapter].map(|it| it.canonicalize().unwrap());
    let command = format!(
        "`ptero export {} --adapter {}`",
        base.display(),
        adapter.display()
    );
    assert_fails(resolve(&adapter), &["is quantized", &command]);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn trainable_tokens_give_the_table_and_the_head_of_peft() {
    let sandbox = Sandbox::new();
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/trainable_tokens.py"
    );
    let mut python = sandbox.command(inputs::python());
    let lines = python.arg(script).arg(sandbox.path("")).succeeds().stdout;
    assert_eq!(lines.lines().count(), 15);
    for line in lines.lines() {
        let expected: serde_json::Value = serde_json::from_str(line).unwrap();
        let folder = expected["folder"].as_str().unwrap();
        let model = open(folder.as_ref()).unwrap();
        for (module, key) in [("model.embed_tokens", "table"), ("lm_head", "head")] {
            let theirs: Vec<f32> = serde_json::from_value(expected[key].clone()).unwrap();
            assert!(
                model.weights[module].load_real().unwrap() == theirs,
                "{folder}: {key}"
            );
        }
    }
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    for (changes, expected) in [
        (
            json!({"peft_type": "IA3", "feedforward_modules": ["a"]}),
            "IA3",
        ),
        (json!({"task_type": "SEQ_CLS"}), "task_type"),
        (json!({"lora_bias": true}), "lora_bias"),
        (json!({"fan_in_fan_out": true}), "fan_in_fan_out"),
        (json!({"layer_replication": [[0, 1]]}), "layer_replication"),
        (
            json!({"trainable_token_indices": [3]}),
            "trainable_token_indices",
        ),
        (
            json!({"alora_invocation_tokens": [3]}),
            "alora_invocation_tokens",
        ),
        (json!({"use_qalora": true}), "use_qalora"),
        (json!({"init_lora_weights": "pissa"}), "pissa"),
        (json!({"of_a_later_release": 1}), "of_a_later_release"),
        (json!({"rank_pattern": {"(": 1}}), "rank_pattern"),
        (json!({"r": 2}), "calls for [2, 64]"),
        (json!({"use_dora": true}), "lora_magnitude_vector"),
        (json!({"base_model_name_or_path": null}), "option `adapter`"),
        (json!({"base_model_name_or_path": "/gone"}), "`/gone`"),
    ] {
        let sandbox = Sandbox::new();
        let (_, adapter) = pair(&sandbox);
        edit_json(&adapter.join("adapter_config.json"), &changes);
        assert_fails(open(&adapter), &["adapter_config.json", expected]);
    }

    let sandbox = Sandbox::new();
    let (base, adapter) = pair(&sandbox);
    let path = adapter.join("adapter_model.safetensors");
    let deeper = factors()
        .into_iter()
        .map(|(name, it)| (name.replace(".0.", ".5."), it));
    write_safetensors(&path, &deeper.collect(), Dtype::F32);
    assert_fails(open(&adapter), &["layers.5", "no place"]);
    write_safetensors(&path, &Weights::new(), Dtype::F32);
    assert_fails(open(&adapter), &["no tensors"]);
    fs::remove_file(path).unwrap();
    assert_fails(open(&adapter), &["has no adapter_model.safetensors"]);
    let mut options = offline();
    options.adapter = Some(base.clone());
    assert_fails(
        ModelSource::resolve(&base, &options, &quiet),
        &["no adapter"],
    );
}

#[test]
fn no_value_under_any_key_causes_a_panic() {
    let values = json!([null, true, -1, 0, 0.5, 1e300, u64::MAX, "", [[]], {"a": {}}, {".*": 0}]);
    let sandbox = Sandbox::new();
    let (_, adapter) = pair(&sandbox);
    let mut refused = 0;
    for key in sandbox
        .read_json("tuned/adapter_config.json")
        .as_object()
        .unwrap()
        .keys()
    {
        for value in values.as_array().unwrap() {
            write_adapter(&adapter, "../base");
            edit_json(&adapter.join("adapter_config.json"), &json!({key: value}));
            match open(&adapter).map(|it| it.weights[OUTPUT].load_real().unwrap()) {
                Ok(weights) => assert!(weights.iter().all(|it| it.is_finite())),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 60, "{refused}");
}
