//! Fills the report with what the export knows.

use ptero_exir::{Element, Graph, NodeId, Op};

use super::{Model, Quantized, Target};
use crate::decoder::{self, names};
use crate::{LayerReport, Report, Soc};

/// One constant's size.
struct Stored {
    /// The node that reads it.
    user: String,
    format: String,
    count: f64,
    bits: f64,
}

/// The report before any check has run.
pub(super) fn report(model: &Model, target: &Target, quantized: &Quantized) -> Report {
    let (options, stored) = (&target.options, stored_weights(&quantized.graph));
    let layers = (0..model.checkpoint.config.layers.len()).map(|layer| format!("layers.{layer}"));
    let parts = ["embedding".to_owned()]
        .into_iter()
        .chain(layers)
        .chain([names::HEAD.into()]);
    let layer = |(index, name): (usize, String)| {
        let is_inside = |it: &&Stored| it.user == name || it.user.starts_with(&format!("{name}."));
        let own = || stored.iter().filter(is_inside);
        LayerReport {
            error: quantized.summary.errors.get(index).copied().flatten(),
            bits_per_weight: mean_bits(own()),
            formats: own()
                .map(|it| (it.user.clone(), it.format.clone()))
                .collect(),
            name,
        }
    };
    let (table, read): (Vec<_>, Vec<_>) = stored.iter().partition(|it| it.user == names::LOOK_UP);
    let in_layers = || stored.iter().filter(|it| it.user.starts_with("layers."));
    let is_shared = quantized.summary.matches.contains_key("share_table");
    let file_bits = mean_bits(
        read.iter()
            .chain(table.iter().filter(|_| !is_shared))
            .copied(),
    );
    Report {
        format_version: Report::FORMAT_VERSION,
        ptero_version: env!("CARGO_PKG_VERSION").into(),
        model: model.name.clone(),
        backend: options.backend,
        soc: options.soc.map(|soc| soc.to_string()),
        recipe: target.recipe.name().into(),
        recipe_changes: target.recipe_changes.clone(),
        mode: options.mode,
        context: target.lengths.context,
        contexts: target.lengths.contexts(),
        prefill: match target.npu {
            Some(_) => target.lengths.prefill,
            None => target.twin_lengths().prefill,
        },
        seed: options.seed,
        calibration: quantized.summary.calibration,
        cached: quantized.cached,
        bits_per_weight: mean_bits(in_layers()),
        file_bits_per_weight: Some(file_bits),
        weight_bytes: Some((read.iter().map(|it| it.bits * it.count).sum::<f64>() / 8.0) as u64),
        layer_weights: Some(in_layers().map(|it| it.count as u64).sum()),
        effort: options.effort,
        max_kl: Some(options.max_kl).filter(|limit| limit.is_finite()),
        not_checked: not_checked(target),
        loads_on: loads_on(target),
        layers: parts.enumerate().map(layer).collect(),
        pass_matches: quantized.summary.matches.clone(),
        ..Report::default()
    }
}

fn not_checked(target: &Target) -> Vec<String> {
    let mut gaps = vec!["Nothing ran on a phone, so its speed there is unknown"];
    if target
        .npu
        .as_ref()
        .is_some_and(|it| it.options.share_weights)
    {
        gaps.push("The emulator cannot load shared weights, so it ran a second compile; selftest runs the file's own bytes");
    }
    gaps.push("Your own prompts: the check uses a built-in mix of text");
    gaps.into_iter().map(Into::into).collect()
}

fn loads_on(target: &Target) -> Vec<String> {
    let own = target.npu.as_ref().map(|npu| npu.options.soc);
    let is_float = target.recipe.quantize().is_none();
    let loads = |chip: &&Soc| {
        own.is_some_and(|own| own.runs_on(chip).is_ok()) && (!is_float || chip.supports_fp16())
    };
    Soc::all()
        .iter()
        .filter(loads)
        .map(Soc::to_string)
        .collect()
}

/// The bytes that a device needs besides the weights: one cache, and each method's other inputs
/// and its outputs.
pub(super) fn working_bytes(methods: &[Graph]) -> u64 {
    let (mut cache, mut others) = (0, 0);
    for method in methods {
        let bytes = |id: &NodeId| method[*id].ty.byte_size();
        let is_cache = |id: &&NodeId| decoder::input_role(method, **id).is_cache();
        let own: u64 = method.inputs().iter().filter(is_cache).map(bytes).sum();
        let all: u64 = method
            .inputs()
            .iter()
            .chain(method.outputs())
            .map(bytes)
            .sum();
        (cache, others) = (own.max(cache), others + all - own);
    }
    cache + others
}

/// The weights of the projections and the embedding table.
fn stored_weights(graph: &Graph) -> Vec<Stored> {
    let describe = |(_, node): (_, &ptero_exir::Node)| {
        let constant = match node.op {
            Op::Linear => &graph[node.inputs[1]],
            Op::Gather => {
                Some(&graph[node.inputs[0]]).filter(|table| table.name == names::TABLE)?
            }
            _ => return None,
        };
        let (format, bits) = match constant.ty.element {
            Element::Weight(format) => (
                format.to_string(),
                format.bits_per_weight(constant.ty.shape[1]),
            ),
            Element::U8(_) => ("uint8".into(), 8.0),
            Element::U16(_) => ("uint16".into(), 16.0),
            Element::F32 | Element::I32 => ("fp16".into(), 16.0),
        };
        Some(Stored {
            user: node.name.clone(),
            format,
            count: constant.ty.element_count() as f64,
            bits,
        })
    };
    graph.nodes().filter_map(describe).collect()
}

fn mean_bits<'a>(weights: impl Iterator<Item = &'a Stored>) -> f64 {
    let (bits, count) = weights.fold((0.0, 0.0), |(bits, count), it| {
        (bits + it.bits * it.count, count + it.count)
    });
    bits / f64::max(count, 1.0)
}
