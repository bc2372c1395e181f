//! Runs compiled bytes on Qualcomm's emulator, which keeps the twin honest.

use ptero_exir::Graph;

use super::Export;
use super::npu::{Lowered, Npu};
use super::options::PREFILL_METHOD;
use super::worker::Emulation;
use crate::Error;

/// What the emulator gave.
pub(super) struct Emulated {
    /// The logits after each token.
    pub rows: Vec<Vec<f32>>,
    /// Which bytes ran, for the report.
    pub bytes: &'static str,
}

impl Export<'_> {
    /// The tokens that the emulator has time for. A call takes seconds, whatever its length.
    pub(super) fn emulator_tokens(&self, npu: &Npu) -> usize {
        // Whoever asks for a file for the emulator is prepared to wait for it.
        let work = if self.options.emulator { 6e8 } else { 2e8 };
        let tokens = match self.lengths.prefill {
            Some(width) => width * self.size.affordable(work, 1, 4) + self.decode_steps(npu),
            None => self.size.affordable(4e8, 2, 32),
        };
        tokens.min(self.lengths.context)
    }

    /// The steps after a prefill, where the file's own decode method can run.
    fn decode_steps(&self, npu: &Npu) -> usize {
        if npu.options.share_weights {
            0
        } else {
            self.size.affordable(3e8, 1, 4)
        }
    }

    /// Runs `tokens` on the exported binaries, or, as the emulator cannot load shared weights, on a
    /// second compile of the prefill method.
    pub(super) fn emulate(
        &self,
        npu: &Npu,
        methods: &[Graph],
        exported: &Lowered,
        tokens: &[u32],
    ) -> Result<Emulated, Error> {
        let (mut program, bytes) = if npu.options.share_weights {
            let prefill: Vec<Graph> = methods
                .iter()
                .filter(|it| it.name() == PREFILL_METHOD)
                .cloned()
                .collect();
            let again = npu.lower(&prefill, "check", &self.scratch, |done| {
                self.journal.progress(done / 2.0)
            })?;
            (
                again.program,
                "a second compile of prefill_forward, without shared weights",
            )
        } else {
            (exported.program.clone(), "the exported binaries")
        };
        self.add_metadata(&mut program, &methods[0]);
        let folder = self.scratch.folder("emulator")?;
        let path = folder.join("program.pte");
        program.write_to_path(&path)?;

        let (prompt, steps) = tokens.split_at(tokens.len().saturating_sub(self.decode_steps(npu)));
        let emulation = Emulation {
            program: path.clone(),
            is_sharded: npu.shard_count() > 1,
            prompt: prompt.to_vec(),
            steps: steps.to_vec(),
        };
        let logits = npu.worker.emulate(emulation, &folder)?;
        std::fs::remove_file(&path).map_err(Error::io("remove", &path))?;
        let rows = logits.chunks_exact(self.checkpoint.config.vocab_size);
        Ok(Emulated {
            rows: rows.map(<[f32]>::to_vec).collect(),
            bytes,
        })
    }
}
