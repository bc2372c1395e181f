//! Telling a damaged file from a good one.

use ptero_program_schema::{Checksums, Program};

use crate::position_of;
use crate::sample::{BLOB, CONSTANT, WEIGHTS, sample};

#[test]
fn the_damaged_part_is_named_although_the_file_opens() {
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
        (good.len() - 20, "the record of checksums"),
    ] {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        let Checksums::Damaged(parts) = Program::from_bytes(bytes).unwrap().verify_checksums()
        else {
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
    assert!(matches!(
        Program::from_bytes(bytes).unwrap().verify_checksums(),
        Checksums::Damaged(_)
    ));
}
