//! Embedding models and rerankers, through the whole export.

use ptero_tests::{Family, Run, Sandbox, TinyEncoder, TinyModel, Variant, edit_json};
use serde_json::{Value, json};

use crate::support::write_quick_recipe;

fn export(sandbox: &Sandbox, options: &str) -> Value {
    let arguments = format!("export m -o x.pte --json {options}");
    sandbox.ptero(&arguments).succeeds().json()
}

#[track_caller]
fn assert_above(report: &Value, key: &str, least: f64) {
    assert!(report[key].as_f64().unwrap() > least, "{key}: {report:#}");
}

fn embed(sandbox: &Sandbox, file: &str, texts: &[&str]) -> Vec<Vec<f64>> {
    let mut command = sandbox.ptero(&format!("embed {file} --json"));
    command.args(texts.iter().flat_map(|text| ["--text", text]));
    serde_json::from_value(command.succeeds().json()["embeddings"].take()).unwrap()
}

#[test]
fn an_export_needs_no_flag_and_no_neighbour_or_padding_changes_an_embedding() {
    let sandbox = Sandbox::new();
    TinyEncoder::Embedder.write(&sandbox.path("m"));
    let report = export(&sandbox, "--backend cpu");
    assert_eq!(report["recipe"], "16a8w");
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report["encoder"]["lengths"], json!([32, 96]));
    assert_above(&report, "lowest_cosine", 0.999);

    let texts = [
        "a",
        "what is in the second text?",
        "one that is too long for the shorter method",
    ];
    let together = embed(&sandbox, "x.pte", &texts);
    for (text, expected) in texts.iter().zip(together) {
        assert_eq!(embed(&sandbox, "x.pte", &[text]), [expected]);
    }
    sandbox.ptero("selftest x.pte").succeeds();
}

#[test]
fn each_option_is_honoured_refused_or_reported() {
    let sandbox = Sandbox::new();
    TinyEncoder::Reranker.write(&sandbox.path("m"));
    sandbox.write("notes.txt", "Some notes of my own.\n\n".repeat(4));
    let export = |options: &str| {
        sandbox.ptero(&format!(
            "export m --backend cpu --effort quick -o x.pte {options}"
        ))
    };
    export("--adapter m")
        .exits_with(2)
        .has_one_error(&["--adapter cannot be used"]);
    export("--context 97")
        .exits_with(2)
        .has_one_error(&["--context", "to 96"]);
    export("--context 24 --min-cosine 1")
        .exits_with(3)
        .says(&["--min-cosine 0.9"]);
    assert!(!sandbox.path("x.pte").exists());

    let outcome =
        export("--context 24 --prefill 8 --max-kl 1 --calibration notes.txt --json").succeeds();
    outcome.says(&["--prefill has no effect", "--max-kl has no effect"]);
    let report = outcome.json();
    assert_eq!(report["encoder"]["max_tokens"], 24);
    assert_above(&report["calibration"], "supplied", 0.0);
    assert!(report["encoder"]["score_difference"].as_f64().unwrap() < 0.02);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn bert_runs_on_the_emulator_for_both_generations_and_in_fp16() {
    let sandbox = Sandbox::with_sdk();
    TinyEncoder::Reranker.write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    let report = export(
        &sandbox,
        "--soc SM8650,SA8295 --recipe 16a8w.toml --emulator",
    );
    for report in report["reports"].as_array().unwrap() {
        assert_above(report, "emulator_cosine", 0.9995);
        assert_eq!(report["checked_methods"].as_object().unwrap().len(), 2);
    }
    sandbox.ptero("selftest x-SA8295.pte").succeeds();
    let report = export(&sandbox, "--soc SM8650 --recipe fp16 --context 32");
    assert_above(&report, "cosine", 0.9995);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn decoders_embed_on_the_emulator_as_on_the_twin() {
    for pooling in ["lasttoken", "mean"] {
        let sandbox = Sandbox::with_sdk();
        let folder = sandbox.path("m");
        if pooling == "mean" {
            Variant::Gemma3.write(&folder);
            let changes = json!({"use_bidirectional_attention": true});
            edit_json(&folder.join("config.json"), &changes);
        } else {
            TinyModel::new(Family::Qwen3)
                .random()
                .write_hugging_face(&folder);
        }
        TinyEncoder::write_modules(&folder, pooling, 32);
        write_quick_recipe(&sandbox, "16a8w");
        let report = export(&sandbox, "--soc SM8650 --recipe 16a8w.toml");
        assert_eq!(report["warnings"], json!([]));
        let texts = ["The first text.", "Another"];
        let [npu, twin] = ["x.pte", "x.cpu.pte"].map(|file| embed(&sandbox, file, &texts));
        for (npu, twin) in npu.iter().zip(twin) {
            let cosine: f64 = npu.iter().zip(twin).map(|(a, b)| a * b).sum();
            assert!(cosine > 0.999, "{pooling}: {cosine}");
        }
    }
}
