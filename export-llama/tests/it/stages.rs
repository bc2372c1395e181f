//! The exporter's modules import only what comes before them, and the crate stays small.

use std::fs;
use std::path::{Path, PathBuf};

const EXPORT_LLAMA: [&str; 16] = [
    "error",
    "events",
    "options",
    "text",
    "sampling",
    "language",
    "decoder",
    "lengths",
    "model",
    "float",
    "pictures",
    "calibration",
    "check",
    "eval",
    "kind",
    "export",
];
const PIPELINE: &[&str] = &[
    "event",
    "choices",
    "measure",
    "report",
    "error",
    "npy",
    "machine",
    "scratch",
    "network",
    "mask",
    "recipe",
    "options",
    "log",
    "outputs",
    "shards",
    "size",
    "calls",
    "twin",
    "worker",
    "plan",
    "kind",
    "cache",
    "quantize",
    "probe",
    "quality",
    "npu",
    "needs",
    "figures",
    "whole_caches",
    "write",
    "round_once",
    "feedforward",
    "pipeline",
];

fn source_of(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(package)
        .join("src")
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries
            .flat_map(|it| rust_files(&it.unwrap().path()))
            .collect(),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The first name after each `crate::` outside comments, and each name of a list there.
fn imports(code: &str) -> Vec<String> {
    let lines = code.lines().filter(|line| !line.trim().starts_with("//"));
    let code = Vec::from_iter(lines).join(" ");
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split('}').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        for path in paths {
            let mut words = path
                .trim()
                .split(|it: char| !it.is_alphanumeric() && it != '_');
            names.extend(words.next().filter(|it| !it.is_empty()).map(String::from));
        }
    }
    names
}

fn assert_ordered(package: &str, order: &[&str]) {
    let source = source_of(package);
    for file in rust_files(&source) {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        if ["lib", "bin"].contains(&module) {
            continue;
        }
        let place = order.iter().position(|it| *it == module);
        let place = place.unwrap_or_else(|| panic!("give `{module}` its place in the order"));
        for name in imports(&fs::read_to_string(&file).unwrap()) {
            // A name that the crate's root passes on is refused too, as it hides its module.
            let is_earlier = order[..=place].contains(&name.as_str());
            assert!(is_earlier, "{} imports `crate::{name}`", file.display());
        }
    }
}

#[test]
fn no_import_runs_against_the_order_of_the_stages() {
    let code = "// crate::a\nuse crate::{b, c::D};\nfn e() { crate::f::g() }";
    assert_eq!(imports(code), ["b", "c", "f"]);
    assert_ordered("export-llama", &EXPORT_LLAMA);
    assert_ordered("pipeline", PIPELINE);
}

#[test]
fn the_crate_has_at_most_13000_lines() {
    let files = rust_files(&source_of("export-llama"));
    let count = |file| fs::read_to_string(file).unwrap().lines().count();
    let lines: usize = files.iter().map(count).sum();
    assert!(lines <= 13_000, "{lines}");
}
