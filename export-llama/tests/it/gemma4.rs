//! Gemma 4: its settings, what is refused, and that no table of all layers is ever loaded.

use ptero_export_llama::FloatModel;
use ptero_export_llama::checkpoint::{ModelSource, SourceOptions};
use ptero_tests::{Gemma4, Sandbox};
use serde_json::{Value, json};

use crate::support::{offline, open};

fn resolve(config: &Value) -> Result<ModelSource, String> {
    let sandbox = Sandbox::new();
    Gemma4::default().write(&sandbox.path("m"));
    sandbox.write("m/config.json", config.to_string());
    let options: SourceOptions = offline();
    ModelSource::resolve(sandbox.path("m"), &options, &|_, _, _| {}).map_err(|it| it.to_string())
}

fn changed(changes: &Value) -> Value {
    Gemma4::default().with(changes).config
}

#[test]
fn what_gemma4_cannot_be_is_refused_by_name() {
    let experts = json!({"enable_moe_block": true, "num_experts": 128});
    for (changes, words) in [
        (experts, "mixtures of experts (`enable_moe_block`)"),
        (
            json!({"use_bidirectional_attention": "all"}),
            "bidirectional attention",
        ),
        (json!({"num_kv_shared_layers": 3}), "no cache to read"),
        (json!({"num_kv_shared_layers": 9}), "no cache to read"),
        (json!({"vocab_size_per_layer_input": 100}), "is only 100"),
        (json!({"global_head_dim": 33}), "RoPE needs an even one"),
        (
            json!({"per_layer_config": {"7": {}}}),
            "`7`, which is no layer",
        ),
        (
            json!({"per_layer_config": {"1": {"head_dim": 64}}}),
            "different heads",
        ),
        (
            json!({"per_layer_config": {"1": {"skip": ["mlp"]}}}),
            "`skip` for a single layer",
        ),
    ] {
        let error = resolve(&changed(&changes)).unwrap_err();
        assert!(error.contains(words), "{changes}: {error}");
    }
    // With the switch off, the number of experts means nothing.
    resolve(&changed(&json!({"num_experts": 128}))).unwrap();
}

#[test]
fn the_note_names_the_encoders_that_the_model_has() {
    let both = "the image and audio encoders are left out";
    for (vision, audio, note) in [
        (json!({}), json!({}), Some(both)),
        (
            json!({}),
            Value::Null,
            Some("the image encoder is left out"),
        ),
        (
            Value::Null,
            json!({}),
            Some("the audio encoder is left out"),
        ),
        (Value::Null, Value::Null, None),
    ] {
        let config = json!({
            "model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"],
            "text_config": changed(&json!({"architectures": null})),
            "vision_config": vision, "audio_config": audio,
        });
        let source = resolve(&config).unwrap();
        let notes = source.notes();
        let found = notes.iter().find(|it| it.contains("left out"));
        assert_eq!(found.and_then(|it| it.split(':').next()), note);
    }
}

#[test]
fn each_layer_has_a_table_of_its_own_and_the_float_model_reads_only_rows() {
    let sandbox = Sandbox::new();
    let model = Gemma4::default();
    model.write(&sandbox.path("m"));
    let float = FloatModel::new(&open(&sandbox.path("m")).unwrap());
    let graph = float.graph().unwrap();
    let all = &model.weights()["model.embed_tokens_per_layer.weight"];
    for layer in 0..4 {
        let table = graph.find(&format!("layers.{layer}.per_layer.embedding.table"));
        let table = graph[table.unwrap()].constant().unwrap();
        let rows = all.values.chunks(all.shape[1]);
        let expected = Vec::from_iter(rows.flat_map(|row| &row[32 * layer..][..32]).copied());
        assert_eq!(table.load_real().unwrap(), expected);
    }

    // Whoever loaded a whole table would meet this value.
    let mut weights = model.weights();
    let tables = weights.get_mut("model.embed_tokens_per_layer.weight");
    tables.unwrap().values[9 * all.shape[1]] = f32::NAN;
    let path = sandbox.path("m/model.safetensors");
    ptero_tests::write_safetensors(&path, &weights, ptero_tests::Dtype::F32);
    let float = FloatModel::new(&open(&sandbox.path("m")).unwrap());
    float.logits(&[8, 10], 0).unwrap();
    let error = float.logits(&[9], 0).unwrap_err().to_string();
    assert!(error.contains("embed_tokens_per_layer"), "{error}");
}
