use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;

use ptero_export_llama::checkpoint::{Checkpoint, Error, ModelSource, SourceOptions};
use ptero_export_llama::hub::Hub;
use serde_json::Value;

pub fn quiet(_: &str, _: u64, _: u64) {}

/// Options that reach no hub.
pub fn offline() -> SourceOptions {
    let mut options = SourceOptions::default();
    options.hub = Hub::from_variables(|name| match name {
        "HF_HUB_OFFLINE" => Some("1".into()),
        "HOME" => Some(env!("CARGO_TARGET_TMPDIR").into()),
        _ => None,
    });
    options
}

pub fn resolve(model: &Path) -> Result<ModelSource, Error> {
    ModelSource::resolve(model, &offline(), &quiet)
}

pub fn open(model: &Path) -> Result<Checkpoint, Error> {
    resolve(model)?.open(&quiet)
}

/// Every weight, in an order that is the same for all layouts.
pub fn try_values(model: &Checkpoint) -> Result<Vec<Vec<f32>>, ptero_exir::Error> {
    let mut constants = vec![&model.embedding, &model.final_norm, &model.head];
    for it in &model.layers {
        constants.extend([&it.attention_norm, &it.mlp_norm]);
        constants.extend(it.query_norm.iter().chain(&it.key_norm));
        for linear in [
            &it.query, &it.key, &it.value, &it.output, &it.gate, &it.up, &it.down,
        ] {
            constants.extend([&linear.weight].into_iter().chain(&linear.bias));
        }
    }
    constants.iter().map(|it| it.load_real()).collect()
}

pub fn values(model: &Path) -> Vec<Vec<f32>> {
    try_values(&open(model).unwrap()).unwrap()
}

/// Sets the keys of `changes` in a JSON file.
pub fn edit(path: &Path, changes: &Value) {
    let mut json: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let changes = changes.as_object().unwrap().clone();
    json.as_object_mut().unwrap().extend(changes);
    fs::write(path, json.to_string()).unwrap();
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, impl Display>, parts: &[&str]) {
    let message = match result {
        Ok(value) => panic!("expected an error with {parts:?}, and got {value:.300?}"),
        Err(error) => error.to_string(),
    };
    for part in parts {
        assert!(message.contains(part), "no {part:?} in {message:?}");
    }
}

/// The text as editors save it: with either line end, in UTF-8, and with a byte order mark.
pub fn as_people_save(text: &str) -> Vec<Vec<u8>> {
    let mut files = Vec::new();
    for text in [text.to_owned(), text.replace('\n', "\r\n")] {
        let marked = format!("\u{FEFF}{text}");
        files.push(marked.encode_utf16().flat_map(u16::to_le_bytes).collect());
        files.push(marked.encode_utf16().flat_map(u16::to_be_bytes).collect());
        files.extend([marked.into(), text.into()]);
    }
    files
}
