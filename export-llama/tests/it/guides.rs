//! The example of `docs/contributing/model.md`.

use ptero_export_llama::Checkpoint;
use ptero_export_llama::checkpoint::ModelSource;
use ptero_tests::{Family, Sandbox, TinyModel};
use serde_json::{Value, json};

use crate::support::{assert_fails, edit, offline, quiet, resolve, try_values, values};

/// For a family that differs from Llama only in its name.
pub fn as_llama(mut config: Value) -> Value {
    config["model_type"] = "llama".into();
    config["architectures"] = json!(["LlamaForCausalLM"]);
    config
}

#[test]
fn a_refused_family_is_read_through_a_translated_config() {
    let (sandbox, mut options) = (Sandbox::new(), offline());
    let folder = sandbox.path("model");
    TinyModel::new(Family::Llama2).write_hugging_face(&folder);
    let expected = values(&folder);
    let changes = json!({"model_type": "mine", "architectures": ["MineForCausalLM"]});
    edit(&folder.join("config.json"), &changes);
    assert_fails(resolve(&folder), &["MineForCausalLM"]);

    let translated = as_llama(sandbox.read_json("model/config.json"));
    sandbox.write("as_llama.json", translated.to_string());
    options.config = Some(sandbox.path("as_llama.json"));
    let source = ModelSource::resolve(&folder, &options, &quiet).unwrap();
    assert!(try_values(&Checkpoint::open(&source, &quiet).unwrap()).unwrap() == expected);
}

#[test]
fn the_guide_shows_the_code_that_is_tested() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/contributing/model.md");
    let guide = std::fs::read_to_string(path).unwrap();
    let (_, rest) = guide.split_once("```rust\n").unwrap();
    let (code, _) = rest.split_once("```").unwrap();
    assert!(include_str!("guides.rs").contains(code));
}
