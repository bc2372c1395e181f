//! The CPU backend's blob: checking its graph, planning it, and running its SIMD kernels.
//!
//! An input is a whole program, whose blob gets a correct checksum before it is loaded.

use std::sync::LazyLock;

use ptero_backend_cpu::{CpuBackend, CpuTarget, Isa, Options};
use ptero_exir::lower;
use ptero_runtime::{OwnedTensor, Program};
use xxhash_rust::xxh3::xxh3_64;

use crate::program::run_method;
use crate::{accepted, ir_text};

static BACKENDS: LazyLock<Vec<CpuBackend>> = LazyLock::new(|| {
    let backend = |isa| CpuBackend::new(Options::default().with_threads(1).with_isa(isa)).unwrap();
    Isa::available().map(backend).collect()
});

/// Whether the input's method runs.
pub fn run(input: &[u8]) -> bool {
    let mut input = input.to_vec();
    reseal(&mut input);
    let Some(program) = accepted(Program::from_bytes_unverified(input)) else {
        return false;
    };
    let outputs = |backend: &CpuBackend| run_method(&program, "forward", backend);
    let all: Vec<Vec<OwnedTensor>> = BACKENDS.iter().filter_map(outputs).collect();
    all.iter().any(|outputs| !outputs.is_empty())
}

/// The blob's header is its magic, a version, the length of its graphs and their hash.
fn reseal(program: &mut [u8]) -> Option<()> {
    let start = program.windows(8).position(|it| it == b"PTEROCPU")?;
    let (header, rest) = program[start..].split_first_chunk_mut::<24>()?;
    let len = u32::from_le_bytes(*header[12..].first_chunk()?);
    header[16..].copy_from_slice(&xxh3_64(rest.get(..len as usize)?).to_le_bytes());
    Some(())
}

/// The sample graphs, lowered.
pub fn seeds() -> Vec<Vec<u8>> {
    let lowered = |text| {
        let (graphs, folder) = (ir_text::parse(text).unwrap(), tempfile::tempdir().unwrap());
        let program = lower(&graphs, &[&CpuTarget::new()], folder.path()).unwrap();
        program.to_vec().unwrap()
    };
    ir_text::GRAPHS.map(lowered).into()
}
