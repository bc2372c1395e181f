//! Models on the hub. The crate `ptero-hub` tests the downloads themselves.

use ptero_checkpoint::{Error, ModelSource, SourceOptions};
use ptero_hub::Hub;
use ptero_tests::{Family, Fault, LocalHub, Sandbox, assert_fails, edit_json};
use serde_json::json;

use super::adapters::write_adapter;
use super::tiny;
use crate::support::{load, quiet, try_values, values};

const ID: &str = "maker/base";

struct Setup {
    server: LocalHub,
    sandbox: Sandbox,
}

impl Setup {
    fn new() -> Self {
        let setup = Self {
            server: LocalHub::start(),
            sandbox: Sandbox::new(),
        };
        setup.publish(0);
        setup
    }

    fn publish(&self, seed: u64) {
        let folder = self.sandbox.path("base");
        tiny(Family::Llama32).seed(seed).write_hugging_face(&folder);
        self.server.publish(ID, &folder);
    }

    fn options(&self) -> SourceOptions {
        let mut options = SourceOptions::default();
        options.hub = Hub::from_variables(|name| match name {
            "HF_ENDPOINT" => Some(self.server.endpoint().into()),
            "HOME" => Some(self.sandbox.home().into()),
            _ => None,
        });
        options
    }

    fn fetch(&self, id: &str, offline: bool) -> Result<Vec<Vec<f32>>, Error> {
        let mut options = self.options();
        options.hub.offline = offline;
        let source = ModelSource::resolve(id, &options, &quiet)?;
        Ok(try_values(&load(&source)?).unwrap())
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_works_offline() {
    let setup = Setup::new();
    let expected = values(&setup.sandbox.path("base"));
    assert!(setup.fetch(ID, false).unwrap() == expected);
    setup.server.take_requests();
    assert!(setup.fetch(ID, false).unwrap() == expected);
    assert!(setup.fetch(ID, true).unwrap() == expected);
    let requests = setup.server.take_requests();
    assert_eq!(requests.len(), 1, "only the commit is asked for");
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new();
    let folder = setup.sandbox.path("base");
    edit_json(&folder.join("config.json"), &json!({"hidden_act": "relu2"}));
    setup.server.publish(ID, &folder);
    assert_fails(setup.fetch(ID, false), &["relu2"]);
    let requests = setup.server.take_requests();
    assert!(!requests.iter().any(|it| it.path.starts_with("/storage/")));
}

#[test]
fn a_failed_update_leaves_the_earlier_commit_for_offline_use() {
    let setup = Setup::new();
    let old = setup.fetch(ID, false).unwrap();
    setup.publish(1);
    setup.server.inject([Fault::Corrupt]);
    assert_fails(setup.fetch(ID, false), &["damaged"]);
    assert!(setup.fetch(ID, true).unwrap() == old);
}

#[test]
fn a_path_is_not_taken_for_an_id() {
    let setup = Setup::new();
    for path in [
        "tiny",
        "a/b/c",
        "../tiny",
        "./tiny",
        "folder/consolidated.00.pth",
    ] {
        assert_fails(setup.fetch(path, false), &[path, "no file or folder"]);
    }
    assert!(setup.server.take_requests().is_empty());
    assert!(!setup.sandbox.home().join(".cache").exists());
}

#[test]
fn an_adapter_brings_its_base_and_a_note_says_so() {
    let setup = Setup::new();
    let adapter = setup.sandbox.path("tuned");
    write_adapter(&adapter, "../base");
    let expected = values(&adapter);
    write_adapter(&adapter, ID);
    setup.server.publish("user/tuned", &adapter);
    for (model, adapter, name) in [
        ("user/tuned", None, "tuned"),
        (ID, Some("user/tuned"), "base-tuned"),
    ] {
        let mut options = setup.options();
        options.adapter = adapter.map(Into::into);
        let source = ModelSource::resolve(model, &options, &quiet).unwrap();
        let note = "the adapter in user/tuned is merged into the model in maker/base";
        assert_eq!(source.notes(), [note.into()]);
        assert_eq!(source.name(), name);
        assert!(try_values(&load(&source).unwrap()).unwrap() == expected);
    }
}

#[test]
fn damaged_weights_in_the_cache_are_refused_by_id_and_by_path() {
    let setup = Setup::new();
    setup.fetch(ID, false).unwrap();
    let model = setup.options().hub.cache.join("models--maker--base");
    let commit = std::fs::read_to_string(model.join("refs/main")).unwrap();
    let snapshot = model.join("snapshots").join(commit);
    let weights = snapshot.join("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    let at = bytes.len() - 4;
    bytes[at] ^= 1;
    std::fs::write(&weights, bytes).unwrap();
    for name in [ID, snapshot.to_str().unwrap()] {
        assert_fails(setup.fetch(name, true), &["model.safetensors", "SHA-256"]);
    }
    assert!(setup.fetch(ID, false).unwrap() == values(&setup.sandbox.path("base")));
}
