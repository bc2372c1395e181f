//! Programs that PyTorch exports here, against what it computes for them.

mod damage;
mod export;
mod import;

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use ptero_runner_llama::{OwnedTensor, npy};
use ptero_tests::inputs;

const PROGRAMS: [&str; 7] = [
    "activations",
    "arithmetic",
    "movement",
    "images",
    "text",
    "sequences",
    "classifier",
];

/// A file that `exported_programs.py` wrote. The first test to ask runs it, for all of them.
fn exported(name: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/exported_programs.py");
    let mut hasher = DefaultHasher::new();
    (fs::read(script).unwrap(), inputs::python()).hash(&mut hasher);
    let root = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let folder = root.join(format!("pt2-{:x}", hasher.finish()));
    let lock = File::create(root.join("pt2.lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("done").exists() {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        let mut python = Command::new(inputs::python());
        let output = python.arg(script).current_dir(&folder).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        fs::write(folder.join("done"), "").unwrap();
    }
    folder.join(name)
}

/// The first sample of `program`, if `side` is `input`, or PyTorch's results for it.
fn arrays(program: &str, side: &str) -> Vec<OwnedTensor> {
    let folder = exported(program);
    let files = (0..).map_while(|index| fs::read(folder.join(format!("{side}{index}.npy"))).ok());
    files.map(|bytes| npy::parse(&bytes).unwrap()).collect()
}

/// A line for each case of `program` whose result is more than `limit` from PyTorch's.
fn failures(
    program: &str,
    results: &[Vec<f32>],
    limit: f64,
    distance: fn(&[f32], &[f32]) -> f64,
) -> Vec<String> {
    let names = fs::read_to_string(exported(program).join("cases.txt")).unwrap();
    let expected = arrays(program, "output");
    assert_eq!(results.len(), expected.len());
    let mut failures = Vec::new();
    for ((name, expected), result) in names.lines().zip(expected).zip(results) {
        let expected = npy::reals(&expected);
        assert_eq!(result.len(), expected.len(), "{name}");
        let found = distance(&expected, result);
        if found > limit || found.is_nan() {
            failures.push(format!("{program}, {name}: {found}"));
        }
    }
    failures
}
