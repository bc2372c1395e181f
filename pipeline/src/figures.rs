//! Fills the report with what the plan and the quantized network say.

use ptero_backend_qnn::Soc;
use ptero_exir::{Element, NodeId};
use ptero_runner_llama::Role;

use crate::cache::Quantized;
use crate::kind::Context;
use crate::measure::Measure;
use crate::network::{Layer, Network, Weight};
use crate::plan::Plan;
use crate::quantize::TIED_TABLE;
use crate::report::{Argument, LayerReport, Report};
use crate::size::{bits_of, elements};

/// The report before any check has run. `network` has the graph of `quantized`.
pub(crate) fn report(
    model: &str,
    measure: Measure,
    Context { options, plan, .. }: Context,
    network: &Network,
    quantized: &Quantized,
) -> Report {
    let summary = &quantized.summary;
    let layers = network.layers();
    let weights = |layer: &Layer| network.weights(layer.nodes.clone());
    let describe = |(index, layer): (usize, &Layer)| LayerReport {
        name: layer.block.layer.clone(),
        error: summary.errors.get(index).copied().flatten(),
        bits_per_weight: mean_bits(weights(layer)),
        formats: weights(layer)
            .map(|it| (it.user.name.clone(), format_name(&it)))
            .collect(),
    };
    let body = || {
        let body = layers.iter().filter(|it| it.block.kind.is_body());
        body.flat_map(weights)
    };
    let is_tied = summary.matches.contains_key(TIED_TABLE);
    let stored = network.all_weights().filter(|it| !(it.is_table && is_tied));
    let read = network.all_weights().filter(|it| !it.is_table);
    let read_bits: f64 = read.map(|it| bits_of(&it) * elements(&it)).sum();
    let limit =
        |own| Some(options.float_limit(own).figure).filter(|it| own == measure && it.is_finite());
    // Other kinds have runners of their own, and methods in other shapes than the network's.
    let is_called_with_data = network.inputs().all(|(role, _)| role == Role::Data);
    let arguments = |ids: &[NodeId]| {
        let shown = ids.iter().filter(|_| is_called_with_data);
        shown
            .map(|&id| Argument::of(&network.graph()[id]))
            .collect()
    };
    Report {
        inputs: arguments(network.graph().inputs()),
        outputs: arguments(network.graph().outputs()),
        format_version: Report::FORMAT_VERSION,
        ptero_version: env!("CARGO_PKG_VERSION").into(),
        model: model.into(),
        network: network.name().into(),
        measure,
        backend: options.backend,
        soc: options.soc.map(|soc| soc.to_string()),
        recipe: plan.recipe.name().into(),
        recipe_changes: plan.recipe_changes.clone(),
        seed: options.seed,
        calibration: summary.calibration,
        cached: quantized.cached,
        bits_per_weight: mean_bits(body()),
        file_bits_per_weight: Some(mean_bits(stored)),
        weight_bytes: Some((read_bits / 8.0) as u64),
        layer_weights: Some(body().map(|it| it.ty.element_count()).sum()),
        effort: options.effort,
        max_kl: limit(Measure::Kl),
        min_cosine: limit(Measure::Cosine),
        not_checked: not_checked(plan),
        loads_on: loads_on(plan),
        layers: layers.iter().enumerate().map(describe).collect(),
        pass_matches: summary.matches.clone(),
        ..Report::default()
    }
}

fn not_checked(plan: &Plan) -> Vec<String> {
    let mut gaps = vec!["Nothing ran on a phone, so its speed there is unknown".into()];
    if plan.npu.as_ref().is_some_and(|it| it.options.share_weights) {
        gaps.push(
            "The emulator cannot load shared weights, so it ran a second compile; selftest runs \
             the file's own bytes"
                .into(),
        );
    }
    gaps
}

fn loads_on(plan: &Plan) -> Vec<String> {
    let is_float = plan.recipe.quantization().is_none();
    let loads = |chip: &&Soc| {
        plan.npu().is_some_and(|own| own.runs_on(chip).is_ok())
            && (!is_float || chip.supports_fp16())
    };
    let chips = Soc::all().iter().filter(loads);
    chips.map(Soc::to_string).collect()
}

fn format_name(weight: &Weight) -> String {
    match weight.ty.element {
        Element::Weight(format) => format.to_string(),
        Element::U8(_) => "uint8".into(),
        Element::U16(_) => "uint16".into(),
        Element::F32 | Element::I32 => "fp16".into(),
    }
}

fn mean_bits<'a>(weights: impl Iterator<Item = Weight<'a>>) -> f64 {
    let mut bits = 0.0;
    let mut count = 0.0;
    for weight in weights {
        bits += bits_of(&weight) * elements(&weight);
        count += elements(&weight);
    }
    bits / f64::max(count, 1.0)
}
