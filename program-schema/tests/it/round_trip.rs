//! What is written is what is read.

use ptero_program_schema::{Bytes, Payload, Program, ProgramBuilder, Storage, Value};

use crate::sample::{BLOB, CONSTANT, WEIGHTS, sample};

#[test]
fn every_kind_of_value_and_instruction_survives() {
    let (builder, plan) = sample();
    let program = Program::from_bytes(builder.to_vec().unwrap()).unwrap();
    // The sample adds its data in the order that the reader meets it, so the ids agree too.
    assert_eq!(program.method("every_kind"), Some(&plan));
    let Storage::Constant(constant) = plan.tensor(13).unwrap().storage else {
        panic!()
    };
    let Storage::Mutable { initial, .. } = plan.tensor(14).unwrap().storage else {
        panic!()
    };
    assert_eq!(*program.data(constant), *CONSTANT);
    assert_eq!(*program.data(initial), [7; 8]);
    assert_eq!(*program.data(plan.delegates[0].blob), *BLOB);
    assert_eq!(
        program.named_data_keys().collect::<Vec<_>>(),
        ["empty", "weights"]
    );
    assert_eq!(program.named_data("empty").unwrap().len(), 0);
    assert!(program.named_data("absent").is_none());
}

#[test]
fn a_shared_blob_is_written_once_and_unused_data_not_at_all() {
    let (mut builder, _) = sample();
    builder.add_data("never used");
    let bytes = builder.to_vec().unwrap();
    let count = |needle: &[u8]| bytes.windows(needle.len()).filter(|w| *w == needle).count();
    assert_eq!((count(BLOB), count(b"never used")), (1, 0));
    let program = Program::from_bytes(&bytes).unwrap();
    let blob = |name| program.method(name).unwrap().delegates[0].blob;
    assert_eq!(blob("decode"), blob("every_kind"));
}

#[test]
fn metadata_is_found_by_name_and_replaced_by_name() {
    let (mut builder, _) = sample();
    builder
        .add_metadata("scale", [1.0])
        .add_metadata("scale", [-0.0]);
    builder.add_metadata("mixed", [Value::from(true), "text".into()]);
    let program = Program::from_bytes(builder.to_vec().unwrap()).unwrap();
    assert_eq!(
        program.metadata("get_eos_ids").unwrap(),
        [&Value::Int(2), &Value::Int(7)]
    );
    assert_eq!(
        program.metadata("mixed").unwrap(),
        [&Value::Bool(true), &"text".into()]
    );
    let scale = program
        .metadata_value("scale")
        .and_then(Value::as_double)
        .unwrap();
    assert_eq!(scale.to_bits(), (-0.0_f64).to_bits());
    assert_eq!(program.metadata("decode"), None);
    assert_eq!(program.metadata("absent"), None);
}

#[test]
fn rewriting_a_program_gives_the_same_bytes() {
    for builder in [sample().0, ProgramBuilder::new()] {
        let bytes = builder.to_vec().unwrap();
        assert_eq!(builder.file_len().unwrap(), bytes.len() as u64);
        let program = Program::from_bytes(&bytes).unwrap();
        assert_eq!(
            ProgramBuilder::from_program(&program).to_vec().unwrap(),
            bytes
        );
    }
}

#[test]
fn data_is_aligned_and_outlives_the_program_and_its_pages() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("模型.pte");
    let (builder, plan) = sample();
    builder.write_to_path(&path).unwrap();
    for program in [
        Program::open(&path),
        Program::from_bytes(builder.to_vec().unwrap()),
    ] {
        let program = program.unwrap();
        let (weights, blob) = (
            program.named_data("weights").unwrap(),
            program.data(plan.delegates[0].blob),
        );
        drop(program);
        for (bytes, expected) in [(weights, WEIGHTS), (blob, BLOB)] {
            assert_eq!(bytes.as_ptr().addr() % 128, 0);
            bytes.release_pages();
            assert_eq!(*bytes, *expected);
        }
    }
}

#[test]
fn slices_stay_within_their_bytes() {
    let middle = Bytes::from(b"abcdef".to_vec()).slice(1..5).unwrap();
    assert_eq!(*middle.slice(1..3).unwrap(), *b"cd");
    assert!(middle.slice(2..5).is_none());
}

#[test]
fn a_payload_chains_memory_and_ranges_of_files() {
    let contents: Vec<u8> = (0..2_500_000_u32).map(|i| (i % 251) as u8).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &contents).unwrap();
    let payload =
        Payload::from("head").chain(Payload::from_file_range(&file, 5..2_400_000).unwrap());
    let program = ProgramBuilder::new()
        .add_named_data("chain", payload.chain("tail"))
        .to_vec();
    let written = Program::from_bytes(program.unwrap())
        .unwrap()
        .named_data("chain")
        .unwrap();
    assert!(*written == *[b"head", &contents[5..2_400_000], b"tail"].concat());

    let error = Payload::from_file_range(&file, 0..2_500_001)
        .unwrap_err()
        .to_string();
    assert!(error.contains("but it has 2500000"), "{error}");
}
