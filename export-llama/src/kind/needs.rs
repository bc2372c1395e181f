//! What a decoder's context and its quality check add to the cost of an export.

use ptero_pipeline::{Effort, Needs, Plan, Stage};

use crate::calibration::{calibration_tokens, gradient_tokens};
use crate::decoder::Shape;
use crate::float::rows_at_once;
use crate::lengths::Lengths;
use crate::model::Model;

pub(super) fn of(model: &Model, plan: &Plan, effort: Effort) -> Needs {
    // From the runs in `docs/performance.md`.
    let mut seconds = vec![(Stage::Check, 90.0 + 0.05 * model.lengths.context as f64)];
    if plan.recipe().quantization().is_some() {
        seconds.push((Stage::Samples, 60.0));
        seconds.extend((effort == Effort::High).then_some((Stage::Continue, 180.0)));
    }
    Needs {
        calibration_rows: calibration_tokens(plan, effort),
        gradient_rows: gradient_tokens(plan, effort),
        check_memory: check_memory(model, plan),
        check_disk: saved_cache_bytes(model, plan),
        compiler_memory: compiled_attention_bytes(model, plan),
        file_bytes: graph_bytes(model, plan) + model.language.tokenizer_file.len() as f64,
        seconds,
        ..Needs::default()
    }
}

fn shapes(lengths: Lengths) -> impl Iterator<Item = Shape> {
    lengths.shapes().into_iter().map(|(_, shape)| shape)
}

/// The most that the float model or the twin holds for a whole context, besides weights.
fn check_memory(model: &Model, plan: &Plan) -> u64 {
    let config = &model.checkpoint.config;
    let context = model.lengths.context;
    let entries = plan.size().cache_entries();
    // A call holds its mask, and its scores before and after the softmax.
    let scores = rows_at_once(context) * (1 + 2 * config.heads);
    let float = 4 * context * (entries + config.dim + 4 * config.head_dim + scores);
    let of_method = |it: Shape| 2 * it.tokens * (2 * it.context() + config.vocab_size);
    let methods: usize = shapes(model.lengths.for_cpu()).map(of_method).sum();
    (float.max(methods) + 2 * context * entries) as u64
}

/// What Qualcomm's compiler and emulator take for the attention of the largest method.
fn compiled_attention_bytes(model: &Model, plan: &Plan) -> u64 {
    /// Measured on a tiny model, with a prefill of 4,096 and a context of 16,384.
    const BYTES_PER_SCORE: usize = 9;
    let heads = model.checkpoint.config.heads;
    let cache = 4 * plan.size().cache_entries();
    let of_method = |it: Shape| it.context() * (BYTES_PER_SCORE * it.tokens * heads + cache);
    shapes(model.lengths).map(of_method).max().unwrap_or(0) as u64
}

/// Each method's cache is saved to a file until the emulator needs it.
fn saved_cache_bytes(model: &Model, plan: &Plan) -> u64 {
    let entry_bytes = plan.recipe().quantization().map_or(4, |_| 2);
    let slots = |_| shapes(model.lengths).map(|shape| shape.past).sum();
    let slots: usize = plan.npu().map_or(0, slots);
    (entry_bytes * slots * plan.size().cache_entries()) as u64
}

/// What a program takes besides weights: its graphs, its tables of positions and its probe.
fn graph_bytes(model: &Model, plan: &Plan) -> f64 {
    let config = &model.checkpoint.config;
    let other_head_dim = config.layers.iter().find_map(|it| it.head_dim);
    let positions = 8 * model.positions().rows() * (config.head_dim + other_head_dim.unwrap_or(0));
    let methods = plan.npu().map_or(2, |_| model.lengths.shapes().len());
    let compiled = plan.npu().map_or(0, |_| 20_000 * methods * config.heads);
    let each_layer = compiled + 5_000 + 16 * config.dim;
    (positions + 12_000 * (1 + methods) + each_layer * config.layers.len()) as f64
}
