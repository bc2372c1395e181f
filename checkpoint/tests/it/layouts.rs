//! The ways in which one model can lie on a disk.

use std::fs;

use ptero_checkpoint::ModelSource;
use ptero_tests::{
    Dtype, Family, Weights, assert_fails, edit_json, write_safetensors, write_torch,
};
use serde_json::{Map, json};

use super::{hugging_face, meta, tiny};
use crate::support::{load, offline, open, quiet, resolve, values};

#[test]
fn both_layouts_give_the_same_model() {
    for family in Family::ALL {
        let (first, second) = (hugging_face(family), meta(family));
        let mut config = open(first.path()).unwrap().config;
        config.max_positions = None;
        assert_eq!(config, open(second.path()).unwrap().config);
        assert_eq!(config.tied_embeddings, family != Family::Llama2);

        let read = values(first.path());
        assert!(read == values(second.path()), "{family:?}");
        for (name, weight) in tiny(family).weights() {
            assert!(read.contains(&weight.values), "{family:?} lost {name}");
        }
    }
}

#[test]
fn whatever_wrapped_the_model_is_stripped_from_its_names() {
    let folder = hugging_face(Family::Llama2);
    let (path, expected) = (
        folder.path().join("model.safetensors"),
        values(folder.path()),
    );
    let renamed = |rename: &dyn Fn(&str) -> String| -> Weights {
        let weights = tiny(Family::Llama2).weights().into_iter();
        weights.map(|(name, it)| (rename(&name), it)).collect()
    };
    let prefixes = [
        "_orig_mod.",
        "module._orig_mod.",
        "base_model.model.",
        "student.",
    ];
    let mut forms = prefixes
        .map(|prefix| renamed(&|name| format!("{prefix}{name}")))
        .to_vec();
    forms.push(renamed(&|name| name.replace("model.", "")));
    forms.push(renamed(&|name| {
        name.replace(".0.", ".0._checkpoint_wrapped_module.")
    }));
    for weights in &forms {
        write_safetensors(&path, weights, Dtype::F32);
        assert!(values(folder.path()) == expected, "{:?}", weights.keys());
    }
    let two = forms[2..4]
        .iter()
        .flatten()
        .map(|(name, it)| (name.clone(), it.clone()));
    write_safetensors(&path, &two.collect(), Dtype::F32);
    assert_fails(open(folder.path()), &["two models", "student."]);
}

#[test]
fn torchtunes_names_are_read_with_either_config() {
    for family in [Family::Llama32, Family::Qwen3, Family::Qwen25] {
        let rename = |name: String| {
            let pairs = "attention_norm sa_norm ffn_norm mlp_norm attention attn feed_forward mlp \
                         wq q_proj wk k_proj wv v_proj wo output_proj _fn. . norm.weight norm.scale";
            let pairs: Vec<_> = pairs.split(' ').collect();
            pairs
                .chunks(2)
                .fold(name, |name, it| name.replace(it[0], it[1]))
        };
        let weights = tiny(family).meta_weights().into_iter();
        let weights = weights.map(|(name, it)| (rename(name), it)).collect();
        for (folder, name) in [
            (meta(family), "consolidated.00.pth"),
            (hugging_face(family), "model.safetensors"),
        ] {
            let expected = values(folder.path());
            write_torch(&folder.path().join(name), &weights, Dtype::F32);
            assert!(values(folder.path()) == expected, "{family:?} {name}");
        }
    }
}

#[test]
fn a_file_of_weights_stands_for_its_folder() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("модель 模型");
    tiny(Family::Llama32).write_hugging_face(&folder);
    tiny(Family::Llama32).write_meta(&folder);
    for name in ["", "model.safetensors", "consolidated.00.pth"] {
        assert_eq!(resolve(&folder.join(name)).unwrap().name(), "модель 模型");
        assert!(values(&folder.join(name)) == values(&folder), "{name}");
    }
}

#[test]
fn shards_are_joined_and_a_lost_one_is_named() {
    let folder = hugging_face(Family::Qwen25);
    let path = |name: &str| folder.path().join(name);
    let whole = values(folder.path());
    fs::remove_file(path("model.safetensors")).unwrap();

    let names = [1, 2].map(|it| format!("model-0000{it}-of-00002.safetensors"));
    let (mut shards, mut map) = ([Weights::new(), Weights::new()], Map::new());
    for (index, (name, weight)) in tiny(Family::Qwen25).weights().into_iter().enumerate() {
        map.insert(name.clone(), names[index % 2].clone().into());
        shards[index % 2].insert(name, weight);
    }
    write_safetensors(&path(&names[0]), &shards[0], Dtype::Bf16);
    write_safetensors(&path(&names[1]), &shards[1], Dtype::F32);
    let index = path("model.safetensors.index.json");
    fs::write(&index, json!({"weight_map": map}).to_string()).unwrap();
    assert!(values(folder.path()) == whole);
    assert!(values(&path(&names[1])) == whole);

    fs::remove_file(path(&names[1])).unwrap();
    assert_fails(open(folder.path()), &[&names[1], "download"]);
    edit_json(
        &index,
        &json!({"weight_map": {"a": "../model.safetensors"}}),
    );
    assert_fails(open(folder.path()), &["not a file beside this index"]);
}

#[test]
fn params_and_tokenizer_may_lie_elsewhere() {
    let (weights, others) = (hugging_face(Family::Qwen3), meta(Family::Qwen3));
    let expected = values(weights.path());
    for name in ["config.json", "tokenizer.json"] {
        fs::remove_file(weights.path().join(name)).unwrap();
    }
    assert_fails(
        resolve(weights.path()),
        &["config.json or params.json", "the option `config`"],
    );

    let mut options = offline();
    options.config = Some(others.path().join("params.json"));
    let source = ModelSource::resolve(weights.path(), &options, &quiet).unwrap();
    assert_fails(
        source.tokenizer(),
        &[
            "tokenizer.json or tokenizer.model",
            "the option `tokenizer`",
        ],
    );
    assert!(crate::support::try_values(&load(&source).unwrap()).unwrap() == expected);

    options.tokenizer = Some(others.path().into());
    let source = ModelSource::resolve(weights.path(), &options, &quiet).unwrap();
    assert_eq!(
        source.tokenizer().unwrap(),
        others.path().join("tokenizer.json")
    );
    assert!(source.load_tokenizer().unwrap().chat.is_some());
}

#[test]
fn stop_ids_come_from_both_configs_and_lie_in_the_vocabulary() {
    let folder = hugging_face(Family::Qwen3);
    let changes = json!({"bos_token_id": 151_643, "eos_token_id": [9, 7, -1]});
    edit_json(&folder.path().join("generation_config.json"), &changes);
    edit_json(
        &folder.path().join("config.json"),
        &json!({"bos_token_id": 5, "eos_token_id": 8}),
    );
    let source = resolve(folder.path()).unwrap();
    assert_eq!(
        (source.bos_id(), source.stop_ids()),
        (Some(5), &[9, 7, 8][..])
    );
}

#[test]
fn weights_that_do_not_fit_the_config_are_named() {
    for (changes, expected) in [
        (
            json!({"num_hidden_layers": 2}),
            "has no tensor `model.layers.1.",
        ),
        (
            json!({"intermediate_size": 64}),
            "[128, 64], where the configuration calls for [64, 64]",
        ),
        (
            json!({"tie_word_embeddings": false}),
            "has no tensor `lm_head.weight`",
        ),
        (
            json!({"model_type": "llama", "architectures": null}),
            "k_proj.bias` and 2 more",
        ),
    ] {
        let folder = hugging_face(Family::Qwen25);
        edit_json(&folder.path().join("config.json"), &changes);
        assert_fails(open(folder.path()), &[expected, "config.json"]);
    }
}

#[test]
fn metas_weights_need_metas_params_and_one_part() {
    let (folder, other) = (meta(Family::Llama32), hugging_face(Family::Llama32));
    let mut options = offline();
    options.config = Some(other.path().join("config.json"));
    let source = ModelSource::resolve(folder.path(), &options, &quiet).unwrap();
    assert_fails(load(&source), &["Meta's tensor names", "params.json"]);

    fs::write(folder.path().join("consolidated.01.pth"), "").unwrap();
    assert_fails(open(folder.path()), &["split for several GPUs"]);
}

#[test]
fn the_fingerprint_follows_the_weights_and_the_config() {
    let folder = meta(Family::Llama32);
    let fingerprint = || open(folder.path()).unwrap().fingerprint;
    let first = fingerprint();
    assert_eq!(first, fingerprint());
    edit_json(
        &folder.path().join("params.json"),
        &json!({"rope_theta": 1e4}),
    );
    let second = fingerprint();
    let weights = tiny(Family::Llama32).seed(1).meta_weights();
    write_torch(
        &folder.path().join("consolidated.00.pth"),
        &weights,
        Dtype::Bf16,
    );
    assert!(first != second && second != fingerprint());
}

#[test]
fn a_fault_in_the_weights_is_named_when_they_are_read() {
    let folder = meta(Family::Qwen3);
    let model = open(folder.path()).unwrap();
    fs::write(folder.path().join("consolidated.00.pth"), "").unwrap();
    assert_fails(
        crate::support::try_values(&model),
        &["consolidated.00.pth", "shrank"],
    );
    assert_fails(open(folder.path()), &["consolidated.00.pth", "empty"]);
}
