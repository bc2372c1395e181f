//! Files of weights that are not what they should be.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ptero_tests::{Dtype, Family, write_safetensors};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use zip::write::SimpleFileOptions;

use super::{hugging_face, meta, tiny};
use crate::support::{assert_fails, open, quiet, resolve, try_values, values};

const PTH: &str = "consolidated.00.pth";
const SAFETENSORS: &str = "model.safetensors";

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
    for (folder, name) in [
        (meta(Family::Qwen3), PTH),
        (hugging_face(Family::Qwen3), SAFETENSORS),
    ] {
        let path = folder.path().join(name);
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
            assert_fails(open(folder.path()), &[name, expected]);
        }
        write_zip(&path, "model/config.json", b"{}");
        assert_fails(open(folder.path()), &[name, "unpack"]);
    }
}

#[test]
fn a_call_in_a_pickle_is_named_and_not_made() {
    let folder = meta(Family::Qwen3);
    let call = b"cbuiltins\nprint\nX\x02\0\0\0hi\x85R";
    let alone = [&b"\x80\x02"[..], call, b"."].concat();
    let as_entry = [&b"\x80\x02}X\x01\0\0\0w"[..], call, b"s."].concat();
    for pickle in [alone, as_entry] {
        write_zip(&folder.path().join(PTH), "a/data.pkl", &pickle);
        assert_fails(open(folder.path()), &["builtins.print", "never run"]);
    }
}

#[test]
fn a_pickle_cannot_claim_memory_or_stack() {
    let folder = meta(Family::Qwen3);
    let deep = [&b"\x80\x02)"[..], &[0x85; 200_000], b"."].concat();
    for (pickle, expected) in [
        (&b"\x80\x02X\xff\xff\xff\xffa"[..], "an early end"),
        (b"\x80\x02j\xff\xff\xff\x7f.", "a reference to nothing"),
        (b"\x80\x02]q\0h\0a.", "other than a dictionary"),
        (&deep, "other than a dictionary"),
    ] {
        write_zip(&folder.path().join(PTH), "a/data.pkl", pickle);
        assert_fails(open(folder.path()), &[expected]);
    }
}

#[test]
fn a_weight_that_is_not_finite_is_named_when_it_is_read() {
    let folder = hugging_face(Family::Llama2);
    let mut weights = tiny(Family::Llama2).weights();
    weights.get_mut("model.norm.weight").unwrap().values[3] = 1e6;
    write_safetensors(&folder.path().join(SAFETENSORS), &weights, Dtype::F16);
    assert_fails(
        try_values(&open(folder.path()).unwrap()),
        &["model.norm.weight", "inf"],
    );
}

#[test]
fn a_file_that_shrinks_in_use_gives_an_error() {
    let folder = meta(Family::Qwen3);
    let checkpoint = open(folder.path()).unwrap();
    File::create(folder.path().join(PTH)).unwrap();
    assert_fails(try_values(&checkpoint), &["shrank"]);
}

/// The archive starts after a hole of 5 GiB, which takes no room on the disk.
#[test]
fn tensors_beyond_4_gib_are_read() {
    use std::io::{Seek, SeekFrom};
    let folder = meta(Family::Llama32);
    let (path, expected) = (folder.path().join(PTH), values(folder.path()));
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
    assert!(values(folder.path()) == expected);
}

#[test]
fn mutated_headers_give_an_error_or_weights_of_the_right_shape() {
    let mut rng = ChaCha8Rng::seed_from_u64(4);
    for (folder, name) in [
        (meta(Family::Qwen3), PTH),
        (hugging_face(Family::Qwen3), SAFETENSORS),
    ] {
        let path = folder.path().join(name);
        let (original, source) = (fs::read(&path).unwrap(), resolve(folder.path()).unwrap());
        let lengths = |values: Vec<Vec<f32>>| values.iter().map(Vec::len).collect::<Vec<_>>();
        let expected = lengths(values(folder.path()));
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
            match source
                .open(&quiet)
                .map(|it| (round % 8 < 2).then(|| try_values(&it)))
            {
                Ok(Some(Ok(values))) => assert_eq!(lengths(values), expected),
                Ok(None) => {}
                _ => refused += 1,
            }
            file.write_all_at(&original[at..at + 8], at as u64).unwrap();
        }
        assert!(
            refused > 400,
            "only {refused} mutants of {name} were refused"
        );
    }
}
