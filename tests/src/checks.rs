//! Small helpers for the tests of readers.

use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;

use serde_json::Value;

/// Sets the keys of `changes` in a JSON file.
pub fn edit_json(path: &Path, changes: &Value) {
    let mut json: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let changes = changes.as_object().unwrap().clone();
    json.as_object_mut().unwrap().extend(changes);
    fs::write(path, json.to_string()).unwrap();
}

/// Asserts that `result` is an error whose message has all of `parts`.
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
