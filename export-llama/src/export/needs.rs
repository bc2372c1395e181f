//! Says what an export will take before it starts.

use ptero_quantizer::Solver;

use super::Export;
use super::journal::Stage;
use super::size::{available_memory, check_disk};
use crate::{Error, size_text};

impl Export<'_> {
    /// States the memory and the disk space, refuses a disk that is too small, and gives the
    /// journal its estimates of time.
    pub(super) fn state_needs(&self) -> Result<(), Error> {
        let size = &self.size;
        let tokens = self
            .recipe
            .quantize()
            .map_or(0, |recipe| self.calibration_tokens(recipe));
        let compiler = self
            .npu
            .as_ref()
            .map(|npu| size.compiler_memory(self.lengths, npu.shard_count()));
        let memory = size.quantizer_memory(tokens).max(compiler.unwrap_or(0));
        let (work, stored) = (self.work_bytes(), size.stored_bytes(&self.recipe));
        self.journal.note(format!(
            "exporting {} needs about {} of memory and {} of disk",
            self.name,
            size_text(memory),
            size_text(work + stored)
        ));
        if let Some(available) = available_memory().filter(|&available| available < memory) {
            self.journal.warn(format!(
                "only {} of memory is available; close other programs, or give more --shards",
                size_text(available)
            ));
        }
        self.journal.expect(self.expected_seconds(tokens as f64));
        let folder = self.scratch.path().parent().unwrap_or(self.scratch.path());
        check_disk(folder, work, "give -o a path on another disk")
    }

    pub(super) fn check_cache_room(&self) -> Result<(), Error> {
        check_disk(
            &self.cache,
            self.size.stored_bytes(&self.recipe),
            "set PTERO_CACHE to a folder on another disk",
        )
    }

    /// Each program's weights are on disk twice at the end: as compiled, and in the finished file.
    fn work_bytes(&self) -> u64 {
        let compiled = self
            .npu
            .as_ref()
            .map_or(0, |npu| match self.lengths.prefill {
                None => 2,
                Some(_) if npu.options.share_weights => 3,
                Some(_) => 4,
            });
        (2 + compiled) * self.size.program_bytes()
    }

    /// From the runs in `docs/performance.md`, as seconds for a billion weights.
    fn expected_seconds(&self, calibration_tokens: f64) -> Vec<(Stage, f64)> {
        let mut stages = vec![(Stage::Verdict, 45.0), (Stage::Write, 4.0)];
        if let Some(recipe) = self.recipe.quantize() {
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
                    60.0 * (self.size.weights() / 1e9).sqrt() + per_token * calibration_tokens,
                ),
                (Stage::Locate, 8.0),
                (Stage::Twin, 5.0),
            ]);
            stages
                .extend((recipe.config().weights.len() > 1).then_some((Stage::Sensitivity, 60.0)));
        }
        if self.npu.is_some() {
            stages.extend([
                (Stage::Compile, 45.0 * self.lengths.methods().len() as f64),
                (Stage::Emulate, 90.0),
            ]);
        }
        stages
            .into_iter()
            .map(|(stage, seconds)| (stage, seconds * self.size.weights() / 1e9))
            .collect()
    }
}
