//! Lowering: from graphs to a program of delegate calls.

mod backend;
mod emit;
mod host;
mod memory;
mod packed_table;
mod partition;

use std::fs;
use std::path::Path;

pub use backend::{DelegateMethod, Partitioner, Preprocess, Preprocessed, Support, Target};
pub use emit::{emit, emit_into};
pub use host::HostGather;
pub use partition::{Partitioned, Shard, partition};
use ptero_program_schema::ProgramBuilder;

use crate::{Error, Graph};

/// Runs [`partition`], each shard's [`Preprocess`] and [`emit`], all in this process.
///
/// `targets` are in order of preference. Each shard gets a folder in `work_dir`, which must stay
/// until the program has been written.
pub fn lower(
    methods: &[Graph],
    targets: &[&dyn Target],
    work_dir: &Path,
) -> Result<ProgramBuilder, Error> {
    let partitioners: Vec<&dyn Partitioner> = targets.iter().map(|&target| target as _).collect();
    let partitioned = partition(methods, &partitioners, &[])?;
    let mut compiled = Vec::new();
    for (index, shard) in partitioned.shards().iter().enumerate() {
        let folder = work_dir.join(format!("shard{index}"));
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        compiled.push(targets[shard.partitioner].preprocess(&shard.graphs, &folder)?);
    }
    emit(&partitioned, compiled)
}
