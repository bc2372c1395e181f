//! The list of a model's files, which an app downloads.

use std::path::Path;

use ptero_runner_llama::{Catalog, Soc};
use serde_json::json;

use crate::accepted;

/// Whether the input is a catalog.
pub fn run(input: &[u8]) -> bool {
    let Some(catalog) = accepted(Catalog::from_bytes(input)) else {
        return false;
    };
    for file in &catalog.files {
        let path = Path::new("folder").join(&file.name);
        assert_eq!(path.parent(), Some("folder".as_ref()));
        assert_eq!(path.file_name(), Some(file.name.as_ref()));
    }
    for chip in Soc::all().iter().copied().map(Some).chain([None]) {
        let picked = accepted(catalog.pick(chip));
        assert!(picked.is_some() || catalog.twin().is_none());
    }
    true
}

/// A catalog with every key, and one with the fewest.
pub fn seeds() -> Vec<Vec<u8>> {
    let hash = "0123456789abcdef".repeat(4);
    let twin = json!({"name": "m.cpu.pte", "bytes": 1, "sha256": hash, "chips": []});
    let for_npu = json!({
        "name": "m-SM7550.pte", "bytes": 140_000_000, "sha256": hash, "chips": ["SM7550", "SM8650"],
        "soc": "SM7550", "sdk_version": "2.51.0", "fp16": true,
    });
    let full = json!({"format_version": 1, "model": "m", "files": [for_npu, twin]});
    let seeds = [full, json!({"files": [twin]})];
    seeds.map(|it| it.to_string().into_bytes()).into()
}
