//! Telling a damaged file from a good one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use ptero_program_schema::{Checksums, Error, Program, ProgramBuilder};
use tempfile::NamedTempFile;

use crate::position_of;
use crate::sample::{BLOB, CONSTANT, WEIGHTS, sample};

#[test]
fn the_damaged_part_is_named_and_the_file_is_refused() {
    let good = sample().0.to_vec().unwrap();
    assert_eq!(
        Program::from_bytes(&good).unwrap().verify_checksums(),
        Checksums::Good
    );
    for (at, description) in [
        (
            position_of(BLOB, &good),
            "the blob of delegate 0 in method `every_kind`",
        ),
        (position_of(WEIGHTS, &good), "the named data `weights`"),
        (position_of(CONSTANT, &good), "the tensors' data"),
        (position_of(b"decode", &good), "the program's description"),
        (
            position_of(b"ptero.checksums", &good),
            "the program's description",
        ),
        (good.len() - 20, "the record of checksums"),
    ] {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        let refusal = Program::from_bytes(&bytes).unwrap_err().to_string();
        assert!(refusal.contains(description), "{refusal}");
        let program = Program::from_bytes_unverified(bytes).unwrap();
        let Checksums::Damaged(parts) = program.verify_checksums() else {
            panic!("damage to {description} went unnoticed");
        };
        let [part] = &parts[..] else {
            panic!("{parts:?}")
        };
        assert_eq!(part.description, description);
        assert!((part.offset..part.offset + part.len).contains(&(at as u64)));
    }
}

#[test]
fn a_download_that_reserved_its_space_and_stopped_is_damaged() {
    let mut bytes = sample().0.to_vec().unwrap();
    let at = position_of(BLOB, &bytes);
    bytes[at..].fill(0);
    assert!(matches!(Program::from_bytes(bytes), Err(Error::Damaged(_))));
}

/// A file of several pages, and the program in it.
fn opened() -> (NamedTempFile, Program) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, large(1)).unwrap();
    let program = Program::open(&file).unwrap();
    (file, program)
}

fn large(byte: u8) -> Vec<u8> {
    let mut builder = ProgramBuilder::new();
    builder.add_named_data("large", vec![byte; 200_000]);
    builder.to_vec().unwrap()
}

#[test]
fn another_valid_file_written_in_place_is_noticed_even_with_the_old_date() {
    let (file, program) = opened();
    let before = file.as_file().metadata().unwrap();
    // The clock of some file systems moves in steps.
    while file.as_file().metadata().unwrap().ctime_nsec() == before.ctime_nsec() {
        fs::write(&file, large(2)).unwrap();
    }
    file.as_file()
        .set_modified(before.modified().unwrap())
        .unwrap();
    assert!(matches!(program.revision(), Err(Error::Changed { .. })));
}

#[test]
fn a_file_that_shrinks_is_noticed_and_can_still_be_read() {
    let (file, program) = opened();
    let revision = program.revision().unwrap();
    file.as_file().set_len(10).unwrap();
    assert_eq!(program.named_data("large").unwrap().last(), Some(&0));
    assert!(matches!(
        program.check_unchanged(revision),
        Err(Error::Changed { .. })
    ));
    // The zeros stay in the map, whatever becomes of the file.
    fs::write(&file, large(1)).unwrap();
    assert!(matches!(program.revision(), Err(Error::Changed { .. })));
}

#[test]
fn a_file_that_is_copied_again_touched_or_renamed_over_stays_usable() {
    let (file, program) = opened();
    let revision = program.revision().unwrap();
    fs::write(&file, large(1)).unwrap();
    file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    // What was read during the copy cannot be trusted.
    assert!(program.check_unchanged(revision).is_err());

    let revision = program.revision().unwrap();
    ProgramBuilder::new().write_to_path(&file).unwrap();
    program.check_unchanged(revision).unwrap();
    assert_eq!(program.named_data("large").unwrap().last(), Some(&1));
}
