//! A `.ptd` file.

use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;

use crate::accepted;

#[allow(warnings, clippy::all)]
mod wire {
    include!("../../program-schema/src/data_file_generated.rs");
}

/// Whether the input has the weights `w`.
pub fn run(input: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, input).expect("a temporary file");
    let empty = ProgramBuilder::new().to_vec().and_then(Program::from_bytes);
    let program = empty.expect("an empty program").with_data_file(&file);
    accepted(program.and_then(|it| it.required_data("w"))).is_some()
}

/// A file with one entry of four bytes.
pub fn seeds() -> Vec<Vec<u8>> {
    const HEADER: usize = 40;
    let flat = &mut flatbuffers::FlatBufferBuilder::new();
    let key = Some(flat.create_string("w"));
    let entry = wire::Entry::create(flat, &wire::EntryArgs { key, segment: 0 });
    let segment = wire::Segment::create(flat, &wire::SegmentArgs { offset: 0, size: 4 });
    let args = wire::DataFileArgs {
        version: 0,
        segments: Some(flat.create_vector(&[segment])),
        entries: Some(flat.create_vector(&[entry])),
    };
    let root = wire::DataFile::create(flat, &args);
    wire::finish_data_file_buffer(flat, root);
    // The header goes between the identifier and the tables, which only the root's offset spans.
    let (start, tables) = flat.finished_data().split_at(8);
    let root = u32::from_le_bytes(start.as_chunks().0[0]) + HEADER as u32;
    let words = [8 + HEADER, tables.len(), 8 + HEADER + tables.len(), 4];
    let words = words.map(|word| (word as u64).to_le_bytes());
    let length = (HEADER as u32).to_le_bytes();
    vec![
        [
            &root.to_le_bytes()[..],
            b"FT01FH01",
            &length,
            words.as_flattened(),
            tables,
            b"data",
        ]
        .concat(),
    ]
}
