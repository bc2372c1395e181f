//! A calibration file, as JSON and as a table.

use ptero_datasets::read_samples;

use crate::accepted;

/// Whether the input holds samples as JSON or as CSV.
pub fn run(input: &[u8]) -> bool {
    // The `parquet` crate's panics are caught, but libFuzzer would stop at the first.
    if input.starts_with(b"PAR1") {
        return false;
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let outcomes = ["a.json", "a.csv"].map(|name| {
        let path = folder.path().join(name);
        std::fs::write(&path, input).expect("a temporary file");
        accepted(read_samples(&path)).is_some()
    });
    outcomes.contains(&true)
}

/// Each shape of a sample.
pub fn seeds() -> Vec<Vec<u8>> {
    [
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "é"}]}], "tools": "[{}]"}"#,
        "[{\"instruction\": \"a\", \"input\": \"b\", \"output\": 1},\n\"c\"]\n{\"text\": \"d\"}",
        r#"[{"from": "gpt", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": {"a": 1}}]"#,
        "A title\r\nid;Question;answer\r\n1;\"a; \"\"b\"\"\";c\r\n",
    ]
    .map(Vec::from)
    .into()
}
