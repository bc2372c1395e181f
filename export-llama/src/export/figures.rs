//! Fills the report with what the export knows.

use std::collections::BTreeMap;

use ptero_exir::{Element, Graph, Op};

use super::verdict::{QUESTION, Verdict};
use super::{Export, Quantized};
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

impl Export<'_> {
    /// The report as far as the comparison with the float model goes, with that part of the gate.
    pub(super) fn report(&self, quantized: &Quantized, verdict: Verdict) -> Report {
        let (options, evaluation) = (&self.options, verdict.evaluation);
        let stored = stored_weights(&quantized.graph);
        let layers = (0..self.checkpoint.config.layers).map(|layer| format!("layers.{layer}"));
        let parts = ["embedding".to_owned()]
            .into_iter()
            .chain(layers)
            .chain([names::HEAD.into()]);
        let layer = |(index, name): (usize, String)| {
            let is_inside =
                |it: &&Stored| it.user == name || it.user.starts_with(&format!("{name}."));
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
        let too_far = (evaluation.kl > options.max_kl).then(|| {
            format!(
                "its KL from the float model is {:.3}, above the limit of {}",
                evaluation.kl, options.max_kl
            )
        });
        Report {
            format_version: Report::FORMAT_VERSION,
            ptero_version: env!("CARGO_PKG_VERSION").into(),
            model: self.name.clone(),
            backend: options.backend,
            soc: options.soc.map(|soc| soc.name.into()),
            sdk_version: None,
            recipe: self.recipe.name().into(),
            recipe_changes: self.recipe_changes.clone(),
            mode: options.mode,
            context: self.lengths.context,
            prefill: self.lengths.prefill,
            seed: options.seed,
            calibration: quantized.summary.calibration,
            cached: quantized.cached,
            accepted: false,
            failures: too_far.into_iter().collect(),
            warnings: Vec::new(),
            kl: evaluation.kl,
            top1: evaluation.top1,
            perplexity: evaluation.perplexity,
            float_perplexity: evaluation.float_perplexity,
            tokens: evaluation.tokens,
            bits_per_weight: mean_bits(stored.iter().filter(|it| it.user.starts_with("layers."))),
            emulator_kl: None,
            emulator_top1: None,
            emulator_float_kl: None,
            emulator_tokens: 0,
            emulator_ran: None,
            sample_prompt: QUESTION.into(),
            sample: verdict.answer,
            float_sample: verdict.float_answer,
            layers: parts.enumerate().map(layer).collect(),
            shards: Vec::new(),
            ddr_read_bytes: BTreeMap::new(),
            ddr_write_bytes: BTreeMap::new(),
            spill_bytes: BTreeMap::new(),
            stages: BTreeMap::new(),
            peak_memory_bytes: None,
            compiler_peak_memory_bytes: None,
            files: BTreeMap::new(),
        }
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
