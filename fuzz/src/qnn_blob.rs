//! The wrappers around a context binary. The binary itself is for Qualcomm's library to read.

use std::sync::LazyLock;

use ptero_backend_qnn::{SPEC_KEY, Soc, Spec, describe};
use ptero_runtime::schema::CompileSpec;

use crate::accepted;

static SPECS: LazyLock<[CompileSpec; 1]> = LazyLock::new(|| {
    [CompileSpec {
        key: SPEC_KEY.into(),
        value: Spec::new(Soc::all()[0]).to_bytes(),
    }]
});

/// Whether the input is a blob.
pub fn run(input: &[u8]) -> bool {
    accepted(describe(input, &*SPECS))
        .inspect(|description| assert!(description.binary_bytes <= input.len() as u64))
        .is_some()
}

/// The start of a binary, in each of the four wrappers.
pub fn seeds() -> Vec<Vec<u8>> {
    let metadata = b"v2.37.0.250724175447_124859\0";
    let binary = [
        &[0, 0, 0, 2, 0, 0, 0, 3][..],
        &[0; 8],
        &(metadata.len() as u64).to_le_bytes(),
        &[0; 16],
        metadata,
    ]
    .concat();
    let behind_header = |len| {
        let size = (binary.len() as u64).to_le_bytes();
        let mut header = [&0x5678_abcd_u32.to_le_bytes()[..], &[7; 8], &size].concat();
        header.resize(len, 0);
        [header, binary.clone()].concat()
    };
    // The root's offset, a vtable with only slot 1, the table, and the vector's length.
    let flatbuffer = [12, 8 | 8 << 16, 4 << 16, 8, 4, binary.len() as u32].map(u32::to_le_bytes);
    let in_flatbuffer = [flatbuffer.concat(), binary.clone()].concat();
    vec![behind_header(20), behind_header(256), in_flatbuffer, binary]
}
