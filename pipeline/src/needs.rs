//! Says what an export will take before it starts.

use ptero_problem::{option, text};
use ptero_quantizer::Solver;

use crate::error::Error;
use crate::event::size_text;
use crate::kind::{Context, Kind, Needs, size_options};
use crate::log::Stage;
use crate::machine::{available_memory, check_disk};
use crate::npu::portions;
use crate::plan::{Npu, Plan};

/// States the memory, the disk space and the time for the network `name`, refuses a disk that is
/// too small, and gives the log its estimates of time.
pub(crate) fn announce(name: &str, kind: &dyn Kind, context: Context) -> Result<(), Error> {
    let Context { plan, log, .. } = context;
    let needs = kind.needs(plan);
    let compiling = |npu| compiler_bytes(plan, npu) + needs.compiler_memory;
    let compiling = plan.npu.as_ref().map_or(0, compiling);
    let checking = plan.size.quantizer_memory(0) + needs.check_memory;
    let quantizing = plan.size.quantizer_memory(needs.calibration_rows);
    let memory = quantizing.max(compiling).max(checking);
    let work = work_bytes(plan) + needs.check_disk;
    let stages = expected_seconds(plan, &needs);
    let seconds: f64 = stages.iter().map(|(_, seconds)| seconds).sum();
    let part = needs.part.map_or(String::new(), |it| format!("{it} of "));
    log.note(format!(
        "exporting {part}{name} needs about {} of memory and {} of disk, and takes about {} min on 2 cores",
        size_text(memory),
        size_text(work + plan.size.stored_bytes()),
        (seconds / 60.0).ceil()
    ));
    if let Some(available) = available_memory().filter(|&available| available < memory) {
        let smaller = size_options(kind).map(|options| text![", or lower ", options]);
        log.warn(text![
            "only ",
            size_text(available),
            " of memory is available; close other programs, raise ",
            option("shards"),
            smaller.unwrap_or_default()
        ]);
    }
    log.expect(stages);
    let scratch = context.scratch.path();
    let fix = text!["give ", option("output"), " a path on another disk"];
    check_disk(scratch.parent().unwrap_or(scratch), work, fix)
}

/// What Qualcomm's compiler takes for the largest shard, with the emulator if that runs beside it.
fn compiler_bytes(plan: &Plan, npu: &Npu) -> u64 {
    let portions = portions(&plan.methods.npu);
    let most = portions.iter().copied().max().unwrap_or(0);
    let share = most as f64 / portions.iter().sum::<usize>() as f64;
    let compiler = npu.shards.compiler_memory as f64;
    let emulator =
        plan.size.program_bytes() as f64 + 0.5 * share * plan.size.one_method_memory() as f64;
    let both = match npu.checks_meanwhile {
        true => compiler + emulator,
        false => compiler.max(emulator),
    };
    (4e8 + both) as u64
}

/// Each program's weights are on disk twice at the end: as compiled, and in the finished file.
fn work_bytes(plan: &Plan) -> u64 {
    let compiled = match &plan.npu {
        None => 0,
        // The second compile, for the emulator, is one more.
        Some(npu) => 2 * plan.copies() + u64::from(npu.options.share_weights),
    };
    ((2 + compiled) * plan.size.program_bytes()).max(plan.size.quantizer_disk_bytes())
}

/// From the runs in `docs/performance.md`, where each figure is for a billion weights.
fn expected_seconds(plan: &Plan, needs: &Needs) -> Vec<(Stage, f64)> {
    let billions = plan.size.weights() / 1e9;
    let mut stages = needs.seconds.clone();
    stages.push((Stage::Write, 4.0));
    if let Some(recipe) = plan.recipe.quantization() {
        let per_row = match recipe.solver {
            Solver::Corrective => 0.04,
            _ => 0.02,
        };
        // Solving grows faster than the weights, as it factors each layer's inputs.
        let solving = 60.0 * billions.sqrt() + per_row * needs.calibration_rows as f64;
        stages.extend([
            (Stage::Equalize, 24.0),
            (Stage::Solve, solving),
            (Stage::Locate, 8.0),
            (Stage::Twin, 5.0),
        ]);
        if recipe.has_choice() {
            stages.push((Stage::Sensitivity, 0.1 * needs.gradient_rows as f64));
        }
    }
    if let Some(npu) = &plan.npu {
        let emulator = if npu.checks_meanwhile { 40.0 } else { 150.0 };
        stages.extend([
            (Stage::Compile, 55.0 * plan.methods.npu.len() as f64),
            (Stage::Emulate, emulator),
        ]);
    }
    let scale = |(stage, seconds)| (stage, seconds * billions);
    stages.into_iter().map(scale).collect()
}
