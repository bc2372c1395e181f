//! Says what an export will take before it starts.

use std::path::Path;

use ptero_quantizer::Solver;

use super::journal::{Journal, Stage};
use super::size::{available_memory, check_disk};
use super::{Target, Workspace};
use crate::{Error, size_text};

/// States the memory and the disk space, refuses a disk that is too small, and gives the journal
/// its estimates of time.
pub(super) fn state(
    name: &str,
    target: &Target,
    workspace: &Workspace,
    journal: &Journal,
) -> Result<(), Error> {
    let (size, tokens) = (&target.size, target.calibration_tokens());
    let shards = target.npu.as_ref().map(|npu| npu.shard_count());
    let compiler = shards.map_or(0, |count| size.compiler_memory(target.lengths, count));
    let memory = size.quantizer_memory(tokens).max(compiler);
    let (work, stored) = (work_bytes(target), size.stored_bytes(&target.recipe));
    journal.note(format!(
        "exporting {name} needs about {} of memory and {} of disk",
        size_text(memory),
        size_text(work + stored)
    ));
    if let Some(available) = available_memory().filter(|&available| available < memory) {
        journal.warn(format!(
            "only {} of memory is available; close other programs, or export with more shards",
            size_text(available)
        ));
    }
    journal.expect(expected_seconds(target, tokens as f64));
    let scratch = workspace.scratch.path();
    let fix = "give the option `output` a path on another disk";
    check_disk(scratch.parent().unwrap_or(scratch), work, fix)
}

pub(super) fn check_cache_room(target: &Target, cache: &Path) -> Result<(), Error> {
    let needed = target.size.stored_bytes(&target.recipe);
    check_disk(cache, needed, "set PTERO_CACHE to a folder on another disk")
}

/// Each program's weights are on disk twice at the end: as compiled, and in the finished file.
fn work_bytes(target: &Target) -> u64 {
    let compiled = match (&target.npu, target.lengths.prefill) {
        (None, _) => 0,
        (Some(_), None) => 2,
        (Some(npu), Some(_)) if npu.options.share_weights => 3,
        (Some(_), Some(_)) => 4,
    };
    (2 + compiled) * target.size.program_bytes()
}

/// From the runs in `docs/performance.md`, as seconds for a billion weights.
fn expected_seconds(target: &Target, calibration_tokens: f64) -> Vec<(Stage, f64)> {
    let billions = target.size.weights() / 1e9;
    let mut stages = vec![(Stage::Verdict, 45.0), (Stage::Write, 4.0)];
    if let Some(recipe) = target.recipe.quantize() {
        let per_token = match recipe.solver {
            Solver::Corrective => 0.024,
            _ => 0.012,
        };
        stages.extend([
            (Stage::Continue, 25.0),
            (Stage::Equalize, 8.0),
            // Solving grows faster than the weights, as it factors each layer's inputs.
            (
                Stage::Solve,
                60.0 * billions.sqrt() + per_token * calibration_tokens,
            ),
            (Stage::Locate, 8.0),
            (Stage::Twin, 5.0),
        ]);
        stages.extend((recipe.config().weights.len() > 1).then_some((Stage::Sensitivity, 60.0)));
    }
    if target.npu.is_some() {
        stages.extend([
            (Stage::Compile, 45.0 * target.lengths.methods().len() as f64),
            (Stage::Emulate, 90.0),
        ]);
    }
    stages
        .into_iter()
        .map(|(stage, seconds)| (stage, seconds * billions))
        .collect()
}
