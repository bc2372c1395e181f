//! No input causes a panic or an allocation out of proportion.

use flatbuffers::FlatBufferBuilder;
use ptero_program_schema::{Error, Program, ProgramBuilder};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::sample::sample;

#[test]
fn other_kinds_of_file_are_named() {
    let cases: [(&[u8], &str); 10] = [
        (b"", "empty"),
        (b"abc", "only a few bytes"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
            "git lfs pull",
        ),
        (b"\xEF\xBB\xBF\r\n<!DOCTYPE html><html>", "an HTML page"),
        (b"{\"error\": \"not found\"}", "JSON"),
        (b"GGUF\x03\0\0\0\0\0", "GGUF"),
        (b"PK\x03\x04\0\0\0\0\0", "PyTorch checkpoint"),
        (b"\x40\0\0\0\0\0\0\0{\"a\":{}}", "safetensors"),
        (&[0; 600], "did not finish"),
        (b"\x10\0\0\0ET13\0\0\0\0", "the format ET13"),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, expected) in cases {
        std::fs::write(&file, bytes).unwrap();
        for error in [
            Program::from_bytes(bytes).unwrap_err(),
            Program::open(&file).unwrap_err(),
        ] {
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}

#[test]
fn a_folder_and_a_missing_file_are_named() {
    let folder = tempfile::tempdir().unwrap();
    assert!(
        Program::open(&folder)
            .unwrap_err()
            .to_string()
            .contains("it is a folder")
    );
    let error = Program::open(folder.path().join("absent.pte")).unwrap_err();
    assert!(error.to_string().contains("absent.pte"), "{error}");
}

#[test]
fn every_truncation_is_reported_as_one() {
    let bytes = sample().0.to_vec().unwrap();
    for len in 8..bytes.len() {
        match Program::from_bytes(&bytes[..len]) {
            Err(Error::Truncated { expected, actual }) => {
                assert_eq!(actual, len as u64);
                assert!(len < 40 || expected == bytes.len() as u64);
            }
            other => panic!("{len} bytes gave {other:?}"),
        }
    }
}

/// Opens seeded mutants, and uses everything in those that open.
pub fn try_mutants(original: &[u8], count: usize) {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut opened = 0;
    for _ in 0..count {
        let mut bytes = original.to_vec();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..bytes.len() - 4);
            let word: u32 = [0, 1, 0x7FFF_FFFF, 0x8000_0000, u32::MAX][random.random_range(0..5)];
            match random.random_range(0..3) {
                0 => bytes[at] ^= 1 << random.random_range(0..8),
                1 => bytes[at] = random.random(),
                _ => bytes[at & !3..][..4].copy_from_slice(&word.to_le_bytes()),
            }
        }
        let used = allocation_counter::measure(|| {
            let Ok(program) = Program::from_bytes_unverified(&bytes) else {
                return;
            };
            opened += 1;
            program.verify_checksums();
            program
                .methods()
                .iter()
                .for_each(|method| drop(program.metadata(&method.name)));
            ProgramBuilder::from_program(&program)
                .file_len()
                .expect("what opens can be written");
        });
        assert!(
            used.bytes_max < 64 * bytes.len() as u64,
            "{} bytes were allocated",
            used.bytes_max
        );
    }
    assert!(
        0 < opened && opened < count,
        "{opened} of {count} mutants opened"
    );
}

#[test]
fn mutants_open_or_are_refused() {
    let bytes = sample().0.to_vec().unwrap();
    try_mutants(&bytes, 3000);
}

#[test]
fn tables_that_share_one_large_vector_are_refused_before_they_are_decoded() {
    const PLAN_INPUTS: u16 = 10;
    const PROGRAM_PLANS: u16 = 6;
    let mut builder = FlatBufferBuilder::new();
    let inputs = builder.create_vector(&[0_i32; 20_000]);
    let plan = builder.start_table();
    builder.push_slot_always(PLAN_INPUTS, inputs);
    let plan = builder.end_table(plan);
    let plans = builder.create_vector(&[plan; 20_000]);
    let root = builder.start_table();
    builder.push_slot_always(PROGRAM_PLANS, plans);
    let root = builder.end_table(root);
    builder.finish(root, Some("ET12"));

    let used = allocation_counter::measure(|| {
        assert!(matches!(
            Program::from_bytes(builder.finished_data()),
            Err(Error::Limit(_))
        ));
    });
    assert!(
        used.bytes_max < 10_000,
        "{} bytes were allocated",
        used.bytes_max
    );
}
