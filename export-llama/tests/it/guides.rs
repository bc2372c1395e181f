//! The example of `docs/contributing/model.md`. The module `transformers` checks its logits.

use std::path::Path;

use ptero_export_llama::checkpoint::ModelSource;
use ptero_tests::{Family, Sandbox, TinyModel};
use serde_json::{Value, json};

use crate::support::{assert_fails, edit, offline, quiet, resolve};

/// Up to the width of its window, Mistral computes what Llama does.
pub fn mistral_as_llama(mut config: Value) -> Value {
    config["model_type"] = "llama".into();
    config["architectures"] = json!(["LlamaForCausalLM"]);
    if let Some(window) = config["sliding_window"].as_u64() {
        config["max_position_embeddings"] = window.into();
    }
    config
}

pub fn make_mistral(folder: &Path) {
    let changes = json!({
        "model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 2048,
    });
    edit(&folder.join("config.json"), &changes);
}

#[test]
fn a_refused_family_is_read_through_a_translated_config() {
    let (sandbox, mut options) = (Sandbox::new(), offline());
    let folder = sandbox.path("model");
    TinyModel::new(Family::Llama2).write_hugging_face(&folder);
    make_mistral(&folder);
    assert_fails(resolve(&folder), &["MistralForCausalLM"]);

    let translated = mistral_as_llama(sandbox.read_json("model/config.json"));
    sandbox.write("as_llama.json", translated.to_string());
    options.config = Some(sandbox.path("as_llama.json"));
    let source = ModelSource::resolve(&folder, &options, &quiet).unwrap();
    assert_eq!(
        source.open(&quiet).unwrap().config.max_positions,
        Some(2048)
    );
}

#[test]
fn the_guide_shows_the_code_that_is_tested() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/contributing/model.md");
    let guide = std::fs::read_to_string(path).unwrap();
    let (_, rest) = guide.split_once("```rust\n").unwrap();
    let (code, _) = rest.split_once("```").unwrap();
    assert!(include_str!("guides.rs").contains(code));
}
