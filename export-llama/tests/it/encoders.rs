//! Embedding models and rerankers against `sentence-transformers`, and what is refused of them.

use std::fs;
use std::path::Path;

use ptero_export_llama::{Effort, Export, ExportOptions, open_encoder};
use ptero_runner_llama::{EmbedOptions, Embedder};
use ptero_tests::{Run, Sandbox, TinyEncoder, inputs};
use serde_json::{Value, json};

use crate::support::{assert_fails, edit, offline};

const TOLERANCE: f32 = 2e-4;
/// The models that also go through an export and the runner.
const EXPORTED: [&str; 4] = ["qwen3", "gemma3", "bert-without-prompt", "rerank-new-form"];

#[derive(serde::Deserialize)]
struct Expected {
    prompt_name: Option<String>,
    text: String,
    second: Option<String>,
    result: Vec<f32>,
}

fn assert_floats_match(folder: &Path, cases: &[Expected]) {
    let model = open_encoder(folder, &offline()).unwrap();
    for case in cases {
        let prompt = case.prompt_name.as_ref();
        let prompt = prompt.map_or("", |name| &model.config().prompts[name]);
        let actual = model
            .compute(prompt, &case.text, case.second.as_deref())
            .unwrap();
        assert_eq!(actual.len(), case.result.len());
        let errors = actual.iter().zip(&case.result).map(|(a, b)| (a - b).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        let text = &case.text;
        assert!(
            worst <= TOLERANCE,
            "{} is off by {worst} for {prompt}{text}",
            folder.display()
        );
    }
}

fn assert_twin_matches(folder: &Path, cases: &[Expected]) {
    let file = folder.with_extension("pte");
    let mut options = ExportOptions::for_cpu();
    options.effort = Effort::Quick;
    options.output = Some(file.clone());
    options.cache = None;
    options.source = offline();
    Export::plan(folder, options, &|_| {})
        .unwrap()
        .run()
        .unwrap();
    let mut embedder = Embedder::open(file).unwrap();
    for case in cases {
        let mut options = EmbedOptions::default();
        options.truncate = true;
        options.prompt_name.clone_from(&case.prompt_name);
        let place = format!("{} for {}", folder.display(), case.text);
        if let Some(second) = &case.second {
            let ranking = embedder.rerank(&case.text, &[second], &options).unwrap();
            let error = (ranking.results[0].score - case.result[0]).abs();
            assert!(error < 0.03, "{place}: {error}");
        } else {
            let found = embedder.embed(&[&case.text], &options).unwrap();
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            let [a, b] = [&case.result, &found.embeddings[0]];
            let cosine = dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
            assert!(cosine > 0.995, "{place}: {cosine}");
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_body_pooling_and_form_of_the_files_matches_sentence_transformers() {
    let sandbox = Sandbox::new();
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/sentence_models.py"
    ));
    python.arg(sandbox.path("")).succeeds();

    let mut names = sandbox.names();
    names.retain(|name| sandbox.path(name).join("expected.json").exists());
    assert_eq!(names.len(), 18);
    for name in names {
        let expected = sandbox.read(&format!("{name}/expected.json"));
        let cases: Vec<Expected> = serde_json::from_slice(&expected).unwrap();
        assert_floats_match(&sandbox.path(&name), &cases);
        if EXPORTED.contains(&name.as_str()) {
            assert_twin_matches(&sandbox.path(&name), &cases);
        }
    }
}

#[track_caller]
fn assert_refused(model: TinyEncoder, file: &str, content: &Value, words: &str) {
    let sandbox = Sandbox::new();
    model.write(&sandbox.path("m"));
    let path = sandbox.path("m").join(file);
    match content.is_object() && path.exists() {
        true => edit(&path, content),
        false => fs::write(path, content.to_string()).unwrap(),
    }
    assert_fails(
        open_encoder(sandbox.path("m"), &offline()).map(drop),
        &[words],
    );
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let modules = |path: &str, class: &str| {
        json!([
            {"path": "", "type": "sentence_transformers.models.Transformer"},
            {"path": path, "type": class},
        ])
    };
    let pooling = "sentence_transformers.models.Pooling";
    let settings = "config_sentence_transformers.json";
    for (file, content, words) in [
        (
            "modules.json",
            modules("", "sentence_transformers.models.CNN"),
            "models.CNN",
        ),
        (
            "modules.json",
            modules("1_Pooling", "mine.Pooling"),
            "mine.Pooling",
        ),
        (
            "modules.json",
            modules("../1_Pooling", pooling),
            "leads out of",
        ),
        (
            "modules.json",
            modules("absent", pooling),
            "absent/config.json",
        ),
        ("modules.json", json!([]), "from 1 to"),
        ("modules.json", json!("text"), "list of objects"),
        (
            "1_Pooling/config.json",
            json!({"pooling_mode": "median"}),
            "`median`",
        ),
        (
            "sentence_bert_config.json",
            json!({"query_length": 8}),
            "query_length",
        ),
        (
            "sentence_bert_config.json",
            json!({"max_seq_length": -1}),
            "max_seq_length",
        ),
        (
            settings,
            json!({"model_type": "SparseEncoder"}),
            "SparseEncoder",
        ),
        (settings, json!({"default_prompt_name": "other"}), "`other`"),
        ("config.json", json!({"model_type": "mpnet"}), "`mpnet`"),
        (
            "config.json",
            json!({"position_embedding_type": "alibi"}),
            "`alibi`",
        ),
        (
            "config.json",
            json!({"auto_map": {"AutoModel": "own.Model"}}),
            "auto_map",
        ),
        (
            "config.json",
            json!({"num_attention_heads": 3}),
            "3 attention heads",
        ),
        (
            "config.json",
            json!({"num_hidden_layers": 1}),
            "encoder.layer.1.",
        ),
        ("adapter_config.json", json!({}), "merge_and_unload"),
    ] {
        assert_refused(TinyEncoder::Embedder, file, &content, words);
    }
    let labels = json!({"id2label": {"0": "no", "1": "yes"}});
    assert_refused(TinyEncoder::Reranker, "config.json", &labels, "2 labels");
}
