//! Runs compiled bytes on Qualcomm's emulator, which keeps the twin honest.

use ptero_exir::Graph;

use super::npu::Lowered;
use super::options::PREFILL_METHOD;
use super::quality::Probe;
use super::size::Budget;
use super::worker::Emulation;
use super::{Model, Target, program};
use crate::Error;
use crate::scratch::Scratch;

/// A call takes seconds, whatever its length.
const CALLS: Budget = Budget {
    weight_reads: 2e8,
    least: 1,
};
const MOST_CALLS: usize = 4;

/// The tokens that the emulator has time for.
pub(super) fn tokens(target: &Target) -> usize {
    // Whoever asks for a file for the emulator is prepared to wait for it.
    let patience = if target.options.emulator { 3.0 } else { 1.0 };
    let calls = target.size.affordable(CALLS.times(patience), MOST_CALLS);
    match target.lengths.prefill {
        Some(width) => width * calls + decode_steps(target),
        None => target.size.affordable(CALLS.times(2.0), 32).max(2),
    }
}

/// The steps after a prefill, where the file's own decode method can run.
fn decode_steps(target: &Target) -> usize {
    let npu = target.npu.iter().find(|npu| !npu.options.share_weights);
    npu.map_or(0, |_| target.size.affordable(CALLS.times(1.5), MOST_CALLS))
}

/// The logits after each of the probe's tokens, and which bytes ran: the exported binaries, or, as
/// the emulator cannot load shared weights, a second compile of the prefill method.
pub(super) fn run(
    model: &Model,
    target: &Target,
    methods: &[Graph],
    exported: &Lowered,
    probe: &Probe,
    scratch: &Scratch,
) -> Result<(Vec<Vec<f32>>, &'static str), Error> {
    let npu = target.npu.as_ref().expect("an export for the NPU");
    let (mut program, mut bytes) = (exported.program.clone(), "the exported binaries");
    if npu.options.share_weights {
        let mut prefill = methods.to_vec();
        prefill.retain(|method| method.name() == PREFILL_METHOD);
        program = npu.lower(&prefill, "check", scratch, |_| {})?.program;
        program::add_metadata(&mut program, model, target.lengths, &methods[0]);
        bytes = "a second compile of prefill_forward, without shared weights";
    }
    let folder = scratch.folder("emulator")?;
    let path = folder.join("program.pte");
    program.write_to_path(&path)?;

    let prompt_tokens = probe.tokens.len().saturating_sub(decode_steps(target));
    let (prompt, steps) = probe.tokens.split_at(prompt_tokens);
    let emulation = Emulation {
        program: path.clone(),
        is_sharded: npu.shard_count() > 1,
        prompt: prompt.to_vec(),
        steps: steps.to_vec(),
    };
    let logits = npu.worker.emulate(emulation, &folder)?;
    std::fs::remove_file(&path).map_err(Error::io("remove", &path))?;
    let rows = logits.chunks_exact(model.checkpoint.config.vocab_size);
    Ok((rows.map(<[f32]>::to_vec).collect(), bytes))
}
