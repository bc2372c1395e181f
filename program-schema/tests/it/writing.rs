//! A file appears whole or not at all.

use std::{fs, io};

use ptero_program_schema::{
    Allocation, ExecutionPlan, Instruction, Payload, Program, ProgramBuilder, ScalarType, Storage,
    Tensor, Value,
};

use crate::sample::{WEIGHTS, sample};

#[test]
fn a_failed_write_leaves_the_earlier_file_and_nothing_else() {
    let source = tempfile::NamedTempFile::new().unwrap();
    source.as_file().set_len(100_000).unwrap();
    let (mut builder, _) = sample();
    builder.add_named_data("shrinks", Payload::from_file(&source).unwrap());
    source.as_file().set_len(10).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pte");
    fs::write(&path, "earlier").unwrap();
    let error = builder.write_to_path(&path).unwrap_err().to_string();
    assert!(error.contains(source.path().to_str().unwrap()), "{error}");
    assert_eq!(fs::read(&path).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_full_disk_and_a_missing_folder_are_named() {
    struct Full;
    impl io::Write for Full {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            Err(io::ErrorKind::StorageFull.into())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let error = sample().0.write_to(Full).unwrap_err().to_string();
    assert!(error.contains("the disk is full"), "{error}");

    let folder = tempfile::tempdir().unwrap();
    let error = sample()
        .0
        .write_to_path(folder.path().join("absent/m.pte"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("m.pte") && error.contains("create its folder"),
        "{error}"
    );
}

#[test]
fn a_program_can_be_rewritten_over_its_own_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pte");
    sample().0.write_to_path(&path).unwrap();
    let before = Program::open(&path).unwrap();
    ProgramBuilder::from_program(&before)
        .add_named_data("note", "new")
        .write_to_path(&path)
        .unwrap();
    let after = Program::open(&path).unwrap();
    assert_eq!(*after.named_data("note").unwrap(), *b"new");
    for program in [before, after] {
        assert_eq!(*program.named_data("weights").unwrap(), *WEIGHTS);
    }

    let plain = folder.path().join("plain");
    fs::write(&plain, "").unwrap();
    assert_eq!(
        path.metadata().unwrap().permissions(),
        plain.metadata().unwrap().permissions()
    );
}

#[test]
fn an_invalid_method_is_refused_before_anything_is_written() {
    fn tensor(plan: &mut ExecutionPlan, shape: &[usize], storage: Storage) {
        plan.add_value(Tensor::new(ScalarType::F32, shape, storage));
    }
    type Spoil = fn(&mut ExecutionPlan);
    let cases: [(&str, Spoil); 8] = [
        ("value 99", |plan| plan.outputs.push(99)),
        ("operator 2", |plan| {
            plan.instructions.push(Instruction::KernelCall {
                operator: 2,
                args: vec![],
            })
        }),
        ("destination 9", |plan| {
            plan.instructions.push(Instruction::JumpFalse {
                condition: 4,
                destination: 9,
            })
        }),
        ("not an integer", |plan| {
            plan.values.push(Value::IntList(vec![0]))
        }),
        ("17 dimensions", |plan| {
            tensor(plan, &[1; 17], Storage::Unplanned)
        }),
        ("too large", |plan| {
            tensor(plan, &[1 << 30, 0, 1 << 30], Storage::Unplanned)
        }),
        ("does not fit", |plan| {
            tensor(
                plan,
                &[6],
                Storage::Planned(Allocation {
                    arena: 0,
                    offset: 1,
                }),
            )
        }),
        ("its data has 18", |plan| {
            tensor(plan, &[4], Storage::Constant(plan.delegates[0].blob))
        }),
    ];
    for (expected, spoil) in cases {
        let (mut builder, mut plan) = sample();
        spoil(&mut plan);
        let mut written = Vec::new();
        let error = builder
            .add_method(plan)
            .write_to(&mut written)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("`every_kind`") && error.contains(expected),
            "{error}"
        );
        assert!(written.is_empty());
    }
}
