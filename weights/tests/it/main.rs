//! Files of weights, and files that are not what they should be.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ptero_tests::{Dtype, Family, TinyModel, assert_fails, write_safetensors, write_torch};
use ptero_weights::{Error, StoredTensor, Tensors, open};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;
use zip::write::SimpleFileOptions;

const PTH: &str = "consolidated.00.pth";
const SAFETENSORS: &str = "model.safetensors";

fn tiny() -> TinyModel {
    TinyModel::new(Family::Qwen3).layers(1).random()
}

/// A folder, and the file `name` in it, which holds a tiny model in the format of its name.
fn saved(name: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    match name {
        PTH => write_torch(&path, &tiny().meta_weights(), Dtype::Bf16),
        _ => write_safetensors(&path, &tiny().weights(), Dtype::Bf16),
    }
    (folder, path)
}

fn try_values(tensors: &Tensors) -> Result<Vec<Vec<f32>>, Error> {
    tensors.values().map(StoredTensor::read).collect()
}

fn values(path: &Path) -> Vec<Vec<f32>> {
    try_values(&open(path).unwrap()).unwrap()
}

#[test]
fn both_formats_give_the_values_that_were_written() {
    for (name, weights) in [
        (PTH, tiny().meta_weights()),
        (SAFETENSORS, tiny().weights()),
    ] {
        let (_folder, path) = saved(name);
        let tensors = open(&path).unwrap();
        assert_eq!(tensors.len(), weights.len());
        for (name, weight) in weights {
            assert_eq!(tensors[&name].shape(), weight.shape);
            assert!(tensors[&name].read().unwrap() == weight.values, "{name}");
        }
    }
}

#[test]
fn an_index_or_any_shard_gives_all_shards() {
    let (folder, whole) = saved(SAFETENSORS);
    let index = folder.path().join("model.safetensors.index.json");
    let names = [1, 2].map(|it| format!("model-0000{it}-of-00002.safetensors"));
    let mut first = tiny().weights();
    let second = first.split_off("model.layers.0.mlp");
    let paths = names.clone().map(|name| folder.path().join(name));
    write_safetensors(&paths[0], &first, Dtype::F32);
    write_safetensors(&paths[1], &second, Dtype::Bf16);
    let map = serde_json::json!({"weight_map": {"a": names[0], "b": names[1]}});
    fs::write(&index, map.to_string()).unwrap();
    assert!(values(&index) == values(&whole) && values(&paths[1]) == values(&whole));

    write_safetensors(&paths[1], &first, Dtype::F32);
    assert_fails(open(&index), &["another shard has the tensor"]);
    fs::remove_file(&paths[1]).unwrap();
    assert_fails(open(&index), &[&names[1], "download"]);
}

fn write_zip(path: &Path, name: &str, content: &[u8]) {
    let mut zip = zip::ZipWriter::new(File::create(path).unwrap());
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    zip.start_file(name, stored).unwrap();
    zip.write_all(content).unwrap();
    zip.finish().unwrap();
}

#[test]
fn what_a_failed_download_leaves_is_named() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n";
    for name in [PTH, SAFETENSORS] {
        let (_folder, path) = saved(name);
        let whole = fs::read(&path).unwrap();
        for (content, expected) in [
            (&pointer[..], "git lfs pull"),
            (b"\n<!DOCTYPE html><title>401</title>", "HTML page"),
            (b"<?xml version=\"1.0\"?><Error/>", "XML error page"),
            (b"GGUF\x03\0\0\0", "GGUF"),
            (b"\x20\0\0\0ET12", ".pte program"),
            (b"\x80\x02\x8a\x0a", "before 1.6"),
            (b"Access denied", "neither"),
            (b"", "empty"),
            (&whole[..whole.len() / 2], "cut short"),
            (&whole[..40], "cut short"),
        ] {
            fs::write(&path, content).unwrap();
            assert_fails(open(&path), &[name, expected]);
        }
        write_zip(&path, "model/config.json", b"{}");
        assert_fails(open(&path), &[name, "unpack"]);
    }
}

#[test]
fn a_call_in_a_pickle_is_named_and_not_made() {
    let (_folder, path) = saved(PTH);
    let call = b"cbuiltins\nprint\nX\x02\0\0\0hi\x85R";
    let alone = [&b"\x80\x02"[..], call, b"."].concat();
    let as_entry = [&b"\x80\x02}X\x01\0\0\0w"[..], call, b"s."].concat();
    for pickle in [alone, as_entry] {
        write_zip(&path, "a/data.pkl", &pickle);
        assert_fails(open(&path), &["builtins.print", "never run"]);
    }
}

#[test]
fn a_pickle_cannot_claim_memory_or_stack() {
    let (_folder, path) = saved(PTH);
    let deep = [&b"\x80\x02)"[..], &[0x85; 200_000], b"."].concat();
    for (pickle, expected) in [
        (&b"\x80\x02X\xff\xff\xff\xffa"[..], "an early end"),
        (b"\x80\x02j\xff\xff\xff\x7f.", "a reference to nothing"),
        (b"\x80\x02]q\0h\0a.", "other than a dictionary"),
        (&deep, "other than a dictionary"),
    ] {
        write_zip(&path, "a/data.pkl", pickle);
        assert_fails(open(&path), &[expected]);
    }
}

#[test]
fn a_weight_that_is_not_finite_is_named_when_it_is_read() {
    let (_folder, path) = saved(SAFETENSORS);
    let mut weights = tiny().weights();
    weights.get_mut("model.norm.weight").unwrap().values[3] = 1e6;
    write_safetensors(&path, &weights, Dtype::F16);
    assert_fails(
        try_values(&open(&path).unwrap()),
        &["model.norm.weight", "inf"],
    );
}

#[test]
fn a_file_that_shrinks_in_use_gives_an_error() {
    let (_folder, path) = saved(PTH);
    let checkpoint = open(&path).unwrap();
    File::create(&path).unwrap();
    assert_fails(try_values(&checkpoint), &["shrank"]);
}

/// The archive starts after a hole of 5 GiB, which takes no room on the disk.
#[test]
fn tensors_beyond_4_gib_are_read() {
    use std::io::{Seek, SeekFrom};
    let (_folder, path) = saved(PTH);
    let expected = values(&path);
    let small = std::io::Cursor::new(fs::read(&path).unwrap());
    let mut small = zip::ZipArchive::new(small).unwrap();
    let mut file = File::create(&path).unwrap();
    file.write_all(b"PK\x03\x04").unwrap();
    file.seek(SeekFrom::Start(5 << 30)).unwrap();
    let mut large = zip::ZipWriter::new(file);
    for index in 0..small.len() {
        large
            .raw_copy_file(small.by_index_raw(index).unwrap())
            .unwrap();
    }
    large.finish().unwrap();
    assert!(values(&path) == expected);
}

#[test]
fn mutated_headers_give_an_error_or_weights_of_the_right_shape() {
    let mut rng = ChaCha8Rng::seed_from_u64(4);
    for name in [PTH, SAFETENSORS] {
        let (_folder, path) = saved(name);
        let original = fs::read(&path).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        let mut refused = 0;
        for round in 0..1000 {
            // The pickle or the JSON comes first, and a zip's directory last.
            let at = match (name, round % 2) {
                (PTH, 0) => original.len() - 8 - rng.random_range(0..1400),
                (PTH, _) => rng.random_range(0..2800),
                _ => rng.random_range(0..1400),
            };
            let bytes = match round % 3 {
                0 => vec![original[at] ^ 1 << rng.random_range(0..8)],
                1 => vec![rng.random()],
                _ => vec![0xFF; rng.random_range(1..=8)],
            };
            file.write_all_at(&bytes, at as u64).unwrap();
            match open(&path) {
                Ok(tensors) if round % 8 < 2 => {
                    for tensor in tensors.values() {
                        if let Ok(values) = tensor.read() {
                            assert_eq!(values.len(), tensor.shape().iter().product::<usize>());
                        }
                    }
                }
                Ok(_) => {}
                Err(_) => refused += 1,
            }
            file.write_all_at(&original[at..at + 8], at as u64).unwrap();
        }
        assert!(
            refused > 400,
            "only {refused} mutants of {name} were refused"
        );
    }
}
