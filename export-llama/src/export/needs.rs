//! Says what an export will take before it starts.

use std::path::Path;

use ptero_problem::{option, text};
use ptero_quantizer::Solver;

use super::journal::{Journal, Stage};
use super::npu::Npu;
use super::size::{available_memory, check_disk};
use super::{Effort, Model, Target, Workspace, recompile};
use crate::checkpoint::ModelConfig;
use crate::decoder::Shape;
use crate::float_cache::rows_at_once;
use crate::{Error, size_text};

/// States the memory and the disk space, refuses a disk that is too small, and gives the journal
/// its estimates of time.
pub(super) fn state(
    model: &Model,
    target: &Target,
    workspace: &Workspace,
    journal: &Journal,
) -> Result<(), Error> {
    let (size, tokens) = (&target.size, target.calibration_tokens());
    let (name, config) = (&model.name, &model.checkpoint.config);
    let compiler = target.npu.as_ref().map_or(0, |npu| {
        compiler_bytes(target, npu) + compiled_attention_bytes(config, target)
    });
    let judging = size.quantizer_memory(0) + judging_bytes(config, target);
    let memory = size.quantizer_memory(tokens).max(compiler).max(judging);
    let work = work_bytes(target) + saved_cache_bytes(config, target);
    let stored = size.stored_bytes(&target.recipe);
    let stages = expected_seconds(target, tokens as f64);
    let minutes = (stages.iter().map(|(_, seconds)| seconds).sum::<f64>() / 60.0).ceil();
    journal.note(format!(
        "exporting {name} needs about {} of memory and {} of disk, and takes about {minutes} min on 2 cores",
        size_text(memory),
        size_text(work + stored)
    ));
    if let Some(available) = available_memory().filter(|&available| available < memory) {
        journal.warn(text![
            "only ",
            size_text(available),
            " of memory is available; close other programs, raise ",
            option("shards"),
            ", or lower ",
            option("context"),
            " or ",
            option("prefill")
        ]);
    }
    journal.expect(stages);
    let scratch = workspace.scratch.path();
    let fix = text!["give ", option("output"), " a path on another disk"];
    check_disk(scratch.parent().unwrap_or(scratch), work, fix)
}

pub(super) fn check_cache_room(target: &Target, cache: &Path) -> Result<(), Error> {
    let needed = target.size.stored_bytes(&target.recipe);
    check_disk(
        cache,
        needed,
        "set PTERO_CACHE to a folder on another disk".into(),
    )
}

/// The keys and values of one token.
fn cache_entries(config: &ModelConfig) -> usize {
    2 * config.layers.len() * config.kv_heads * config.head_dim
}

/// The most that the float model or the twin holds for a whole context, besides weights.
fn judging_bytes(config: &ModelConfig, target: &Target) -> u64 {
    let (context, entries) = (target.lengths.context, cache_entries(config));
    // A call holds its mask, and its scores before and after the softmax.
    let scores = rows_at_once(context) * (1 + 2 * config.heads);
    let float = 4 * context * (entries + config.dim + 4 * config.head_dim + scores);
    let of_method =
        |(_, Shape { tokens, past })| 2 * tokens * (2 * (past + tokens) + config.vocab_size);
    let methods: usize = target
        .lengths
        .for_cpu()
        .methods()
        .into_iter()
        .map(of_method)
        .sum();
    (float.max(methods) + 2 * context * entries) as u64
}

/// What Qualcomm's compiler takes for the largest shard, with the emulator if that runs beside it.
fn compiler_bytes(target: &Target, npu: &Npu) -> u64 {
    let (size, portions) = (&target.size, recompile::portions(target.lengths));
    let compiler = npu.shards.compiler_memory as f64;
    let most = portions.iter().copied().max().unwrap_or(0);
    let share = most as f64 / portions.iter().sum::<usize>() as f64;
    let one_method: u64 = size.parts(1, 1)[1..]
        .iter()
        .map(|it| it.compiler_memory)
        .sum();
    let emulator = size.program_bytes() as f64 + 0.5 * share * one_method as f64;
    let both = match npu.checks_meanwhile {
        true => compiler + emulator,
        false => compiler.max(emulator),
    };
    (4e8 + both) as u64
}

/// What Qualcomm's compiler and emulator take for the attention of the largest method.
fn compiled_attention_bytes(config: &ModelConfig, target: &Target) -> u64 {
    /// Measured on a tiny model, with a prefill of 4,096 and a context of 16,384.
    const BYTES_PER_SCORE: usize = 9;
    let of_method = |(_, Shape { tokens, past })| {
        (past + tokens) * (BYTES_PER_SCORE * tokens * config.heads + 4 * cache_entries(config))
    };
    target
        .lengths
        .methods()
        .into_iter()
        .map(of_method)
        .max()
        .unwrap_or(0) as u64
}

/// The cache that each method gets on the emulator waits on disk.
fn saved_cache_bytes(config: &ModelConfig, target: &Target) -> u64 {
    let entry_bytes = if target.recipe.quantize().is_some() {
        2
    } else {
        4
    };
    let methods = target.npu.iter().flat_map(|_| target.lengths.methods());
    let slots: usize = methods.map(|(_, shape)| shape.past).sum();
    (entry_bytes * slots * cache_entries(config)) as u64
}

/// Each program's weights are on disk twice at the end: as compiled, and in the finished file.
fn work_bytes(target: &Target) -> u64 {
    let compiled = match (&target.npu, target.lengths.prefill) {
        (None, _) => 0,
        (Some(_), None) => 2,
        (Some(npu), Some(_)) if npu.options.share_weights => 3,
        (Some(_), Some(_)) => 4,
    };
    ((2 + compiled) * target.size.program_bytes()).max(target.size.quantizer_disk_bytes())
}

/// From the runs in `docs/performance.md`, as seconds for a billion weights.
fn expected_seconds(target: &Target, calibration_tokens: f64) -> Vec<(Stage, f64)> {
    let billions = target.size.weights() / 1e9;
    let judged = 90.0 + 0.05 * target.lengths.context as f64;
    let mut stages = vec![(Stage::Verdict, judged), (Stage::Write, 4.0)];
    if let Some(recipe) = target.recipe.quantize() {
        let per_token = match recipe.solver {
            Solver::Corrective => 0.04,
            _ => 0.02,
        };
        stages.extend([
            (Stage::Equalize, 24.0),
            // Solving grows faster than the weights, as it factors each layer's inputs.
            (
                Stage::Solve,
                60.0 * billions.sqrt() + per_token * calibration_tokens,
            ),
            (Stage::Locate, 8.0),
            (Stage::Twin, 5.0),
            (Stage::Samples, 60.0),
        ]);
        let backward = (Stage::Sensitivity, 0.1 * target.gradient_tokens() as f64);
        stages.extend((recipe.config().weights.len() > 1).then_some(backward));
        stages.extend((target.options.effort == Effort::High).then_some((Stage::Continue, 180.0)));
    }
    if let Some(npu) = &target.npu {
        let emulator = if npu.checks_meanwhile { 40.0 } else { 150.0 };
        stages.extend([
            (Stage::Compile, 55.0 * target.lengths.methods().len() as f64),
            (Stage::Emulate, emulator),
        ]);
    }
    stages
        .into_iter()
        .map(|(stage, seconds)| (stage, seconds * billions))
        .collect()
}
