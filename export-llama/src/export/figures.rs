//! Fills the report with what the export knows.

use ptero_exir::{Element, Graph, Op};

use super::quality::QUESTION;
use super::{Model, Quantized, Target};
use crate::decoder::names;
use crate::{LayerReport, Report};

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
    let layers = (0..model.checkpoint.config.layers).map(|layer| format!("layers.{layer}"));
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
    Report {
        format_version: Report::FORMAT_VERSION,
        ptero_version: env!("CARGO_PKG_VERSION").into(),
        model: model.name.clone(),
        backend: options.backend,
        soc: options.soc.map(|soc| soc.name.into()),
        recipe: target.recipe.name().into(),
        recipe_changes: target.recipe_changes.clone(),
        mode: options.mode,
        context: target.lengths.context,
        prefill: match target.npu {
            Some(_) => target.lengths.prefill,
            None => target.twin_lengths().prefill,
        },
        seed: options.seed,
        calibration: quantized.summary.calibration,
        cached: quantized.cached,
        bits_per_weight: mean_bits(stored.iter().filter(|it| it.user.starts_with("layers."))),
        sample_prompt: QUESTION.into(),
        layers: parts.enumerate().map(layer).collect(),
        pass_matches: quantized.summary.matches.clone(),
        ..Report::default()
    }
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
