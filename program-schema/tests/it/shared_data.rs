//! Files that ExecuTorch wrote.

use ptero_program_schema::{Checksums, Error, Program, ProgramBuilder, Storage, Value};

use crate::bad_files::try_mutants;
use crate::required_path;

fn read(name: &str) -> Vec<u8> {
    std::fs::read(required_path("PTERO_TEST_DATA").join("pte").join(name)).unwrap()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn every_generation_of_the_story_model_is_read_and_rewritten() {
    for date in ["2025-07", "2025-12", "2026-03", "2026-07"] {
        let bytes = read(&format!("stories260k-{date}.pte"));
        let program = Program::from_bytes(&bytes).unwrap();
        assert_eq!(
            program.metadata_value("get_vocab_size"),
            Some(&Value::Int(512))
        );
        assert_eq!(program.verify_checksums(), Checksums::Absent);
        let [decode, prefill] = ["kv_forward", "prefill_forward"]
            .map(|name| &program.method(name).unwrap().delegates[0]);
        assert_eq!(
            (decode.id.as_str(), decode.blob),
            ("QnnBackend", prefill.blob)
        );
        assert!(
            program
                .data(decode.blob)
                .starts_with(&0x5678_ABCD_u32.to_le_bytes())
        );

        let copy =
            Program::from_bytes(ProgramBuilder::from_program(&program).to_vec().unwrap()).unwrap();
        assert_eq!(copy.methods(), program.methods());
        assert!(*copy.data(decode.blob) == *program.data(decode.blob));

        let cut = Program::from_bytes(&bytes[..bytes.len() - 1]);
        assert!(
            matches!(cut, Err(Error::Truncated { expected, .. }) if expected == bytes.len() as u64)
        );
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn inline_constants_are_read() {
    let program = Program::from_bytes(read("linear-inline-constants.pte")).unwrap();
    let constants: Vec<_> = (program.methods()[0]
        .values
        .iter()
        .filter_map(Value::as_tensor))
    .filter_map(|tensor| match tensor.storage {
        Storage::Constant(id) => Some(program.data(id).to_vec()),
        _ => None,
    })
    .collect();
    assert_eq!(
        constants,
        [3.0_f32, 2.0].map(|value| value.to_le_bytes().repeat(4))
    );
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn mutants_of_files_without_a_header_open_or_are_refused() {
    for name in ["add.pte", "linear-inline-constants.pte"] {
        let bytes = read(name);
        try_mutants(&bytes, 1000);
        assert!(matches!(
            Program::from_bytes(&bytes[..bytes.len() / 2]),
            Err(Error::Truncated { .. })
        ));
    }
}
