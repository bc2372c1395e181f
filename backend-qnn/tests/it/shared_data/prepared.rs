//! Graphs that are prepared on the device, and containers for several chips.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ptero_backend_qnn::QnnBackend;
use ptero_runtime::{Method, OwnedTensor, Program};

use crate::{emulator, required};

fn sample(name: &str) -> PathBuf {
    required("PTERO_TEST_DATA")
        .join("pte/prepared-on-device")
        .join(name)
}

/// The 256 floats that end a `.npy` file.
fn floats(name: &str) -> Vec<f32> {
    let bytes = std::fs::read(sample(name)).unwrap();
    let words = bytes[bytes.len() - 1024..].as_chunks().0;
    words.iter().copied().map(f32::from_le_bytes).collect()
}

fn assert_gives_upstreams_output(backend: &QnnBackend) {
    let program = Program::open(sample("mlp_online.pte")).unwrap();
    let mut method = Method::load(&program, "forward", &[backend]).unwrap();
    let input = OwnedTensor::new([1, 64, 1, 4], &floats("mlp.input.npy")).unwrap();
    let outputs = method.run(&[input]).unwrap();
    assert_eq!(
        outputs[0].as_slice::<f32>().unwrap(),
        floats("mlp.output.npy")
    );
}

fn only_entry(folder: &Path) -> PathBuf {
    let entries: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    let [entry] = entries.try_into().unwrap();
    entry
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn a_dlc_is_prepared_once_and_again_if_its_binary_is_damaged() {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let load = || assert_gives_upstreams_output(&emulator().with_cache(folder.path()));
    load();
    let entry = only_entry(folder.path());
    let first = entry.metadata().unwrap().ino();
    load();
    assert_eq!(entry.metadata().unwrap().ino(), first);

    let mut bytes = std::fs::read(&entry).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(&entry, bytes).unwrap();
    load();
    Program::open(only_entry(folder.path())).unwrap();
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn a_cache_that_cannot_be_written_costs_one_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let log = warnings.clone();
    let backend = (emulator().with_cache(file.path()))
        .with_one_context_at_a_time(true)
        .with_warnings(move |warning| log.lock().unwrap().push(warning.to_owned()));
    assert_gives_upstreams_output(&backend);
    let warnings = warnings.lock().unwrap();
    assert!(
        matches!(&warnings[..], [only] if only.contains("PTERO_CACHE")),
        "{warnings:?}"
    );
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_container_for_several_chips_is_explained() {
    for (name, chips) in [
        ("mlp_multi_soc.pte", "SM8550, SM8650, SM8750, SM8850"),
        ("mlp_multi_soc_unshared.pte", "SM8550, SM8650"),
    ] {
        let program = Program::open(sample(name)).unwrap();
        let error = Method::load(&program, "forward", &[&QnnBackend::new()]).unwrap_err();
        let message = error.to_string();
        assert!(
            message.contains(&format!("several chips ({chips})")),
            "{message}"
        );
    }
}
