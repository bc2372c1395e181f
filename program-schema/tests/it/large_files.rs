//! Sizes and offsets past 31 and 32 bits, in sparse files.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use ptero_program_schema::{Checksums, Payload, Program, ProgramBuilder};
use tempfile::NamedTempFile;

use crate::sample::delegating;

/// A program with a blob of `len` bytes, all zeros but the last three, and named data after it.
fn with_blob_of(len: u64) -> ProgramBuilder {
    let zeros = NamedTempFile::new().unwrap();
    zeros.as_file().set_len(len - 3).unwrap();
    let mut builder = ProgramBuilder::new();
    let blob = builder.add_data(Payload::from_file(&zeros).unwrap().chain("end"));
    builder
        .add_method(delegating("forward", blob))
        .add_named_data("after", "the blob");
    builder
}

#[test]
fn blobs_over_2_and_4_gib_report_their_true_sizes() {
    for len in [2_453_370_424, (4 << 30) + 12_345] {
        // Only the start is written, and the rest of the file is a hole.
        let (builder, mut start) = (with_blob_of(len), [0; 4096]);
        builder.write_to(&mut start[..]).unwrap_err();
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(&start).unwrap();
        file.as_file().set_len(builder.file_len().unwrap()).unwrap();

        let used = allocation_counter::measure(|| {
            let program = Program::open_unverified(&file).unwrap();
            let blob = program.data(program.methods()[0].delegates[0].blob);
            let after = program.named_data("after").unwrap();
            assert_eq!(blob.len() as u64, len);
            assert_eq!(
                (after.as_ptr().addr() - blob.as_ptr().addr()) as u64,
                len.next_multiple_of(128)
            );
        });
        assert!(
            used.bytes_max < 10_000,
            "{} bytes were allocated",
            used.bytes_max
        );
    }
}

/// Leaves a hole in place of each large run of zeros.
struct Sparse<'a>(&'a File);

impl Write for Sparse<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        static ZEROS: [u8; 1 << 20] = [0; 1 << 20];
        if bytes == ZEROS {
            self.0
                .seek(SeekFrom::Current(bytes.len() as i64))
                .map(|_| bytes.len())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn stream_and_verify(len: u64) {
    let (builder, file) = (with_blob_of(len), NamedTempFile::new().unwrap());
    let used = allocation_counter::measure(|| {
        let written = builder.write_to(Sparse(file.as_file())).unwrap();
        let program = Program::open(&file).unwrap();
        assert_eq!(program.file_len(), written);
        assert!(
            program
                .data(program.methods()[0].delegates[0].blob)
                .ends_with(b"\0end")
        );
        assert_eq!(*program.named_data("after").unwrap(), *b"the blob");
        assert_eq!(program.verify_checksums(), Checksums::Good);
    });
    assert!(
        used.bytes_max < 2 << 20,
        "{} bytes were allocated",
        used.bytes_max
    );
}

#[test]
fn a_file_is_streamed_with_little_memory() {
    stream_and_verify(20 << 20);
}

#[test]
#[cfg(not(debug_assertions))] // Hashing 8 GiB takes minutes without optimization.
fn a_file_over_4_gib_is_streamed_with_little_memory() {
    stream_and_verify((4 << 30) + 12_345);
}
