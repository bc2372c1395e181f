//! The stages from the float graph to one quantized graph, whose encodings every method shares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ptero_exir::passes::{self, Pass};
use ptero_exir::{Constant, Graph, Tensor, TensorType, store};
use ptero_quantizer::{Config, Monitor, Override, Prepared, Rules};
use serde::{Deserialize, Serialize};

use super::journal::{Journal, Stage};
use super::size::Budget;
use super::{Model, Target, held_out};
use crate::calibration::{Continuations, continue_texts};
use crate::decoder::{self, Shape, names};
use crate::recipe::Quantize;
use crate::window::{self, HIDDEN_IN_CODES, Place, Window};
use crate::{Calibration, CalibrationSummary, Error};

const CONTINUATION_STEPS: Budget = Budget {
    weight_reads: 5e9,
    least: 8,
};

/// `remove_no_ops` is not among them: the graph that is calibrated has an empty cache, and it would
/// remove the concatenations that the methods need.
const CLEAN_UP: [(&str, Pass); 3] = [
    ("fold_constants", passes::fold_constants),
    (
        "merge_common_subexpressions",
        passes::merge_common_subexpressions,
    ),
    ("remove_dead_code", passes::remove_dead_code),
];

/// A model that is ready to be judged and compiled.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// The decoder, in the shape that was calibrated. With fp16 it is the float graph.
    pub graph: Graph,
    pub(super) summary: Summary,
    pub(super) cached: bool,
}

impl Quantized {
    pub(super) fn new(graph: Graph) -> Self {
        Self {
            graph,
            summary: Summary::default(),
            cached: false,
        }
    }
}

/// What quantizing found out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub calibration: CalibrationSummary,
    /// The relative error that the embedding, each layer and the head add by themselves.
    pub errors: Vec<Option<f64>>,
    #[serde(default)]
    pub matches: BTreeMap<String, usize>,
}

/// The graph's inputs for each window of calibration text.
pub(super) struct Batches {
    all: Vec<Vec<Tensor>>,
    /// Some from different positions, for the passes that need only rough statistics.
    few: Vec<Vec<Tensor>>,
    /// The first window again, [spread](spread_over) over a context that is longer than it.
    far: Vec<Vec<Tensor>>,
}

impl Batches {
    pub fn of(windows: &[Window], context: usize, graph: &Graph) -> Result<Self, Error> {
        const FEW_TOKENS: usize = 1024;
        let all = windows.iter().map(|it| it.inputs(graph, HIDDEN_IN_CODES));
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let count = FEW_TOKENS.div_ceil(windows[0].len()).min(windows.len());
        let mut order: Vec<usize> = (0..windows.len()).collect();
        order.sort_by_key(|&index| windows[index].first_position);
        let spread = (0..count).map(|step| step * (order.len() - 1) / (count - 1).max(1));
        let few = spread.map(|rank| all[order[rank]].clone()).collect();
        let (tokens, mut far) = (windows[0].texts.concat(), Vec::new());
        if context > tokens.len() {
            let places = spread_over(context, tokens.len());
            far.push(window::inputs(
                graph,
                &tokens,
                &places,
                Vec::new(),
                HIDDEN_IN_CODES,
            )?);
        }
        Ok(Self { all, few, far })
    }
}

/// One text in a few pieces from the first position to the last. Its scores span every distance
/// that attention will meet, at the price of one short window.
fn spread_over(context: usize, tokens: usize) -> Vec<Place> {
    const GAPS: usize = 3;
    let place = |index: usize| {
        let piece = ((index + 1) * (GAPS + 1) - 1) / tokens;
        Place {
            text: 0,
            position: index + (context - tokens) * piece / GAPS,
        }
    };
    (0..tokens).map(place).collect()
}

/// Refuses a recipe that does not suit the graph or the chip. It reads no weight.
pub(super) fn check_recipe(model: &Model, target: &Target) -> Result<(), Error> {
    if let Some(recipe) = target.recipe.quantize() {
        let graph = model.graph(target.lengths.context, 1)?;
        ptero_quantizer::prepare(&graph, &*target.rules(), &recipe.config())?;
    }
    Ok(())
}

/// The model's own text, as much as its size and the recipe allow.
pub(super) fn continuations(
    model: &Model,
    target: &Target,
    calibration: &Calibration,
    journal: &Journal,
) -> Result<Continuations, Error> {
    const CACHE_BYTES: f64 = 3e8;
    const MOST_STEPS: usize = 16;
    let size = &target.size;
    let tokens = (target.calibration_tokens() / 8).min(size.cached_tokens_in(CACHE_BYTES));
    let steps = size.affordable(CONTINUATION_STEPS, MOST_STEPS.min(tokens / 48));
    let beginnings = calibration.beginnings(tokens, steps);
    if beginnings.is_empty() || steps == 0 {
        return Ok(Continuations::default());
    }
    let (graph, stop_ids) = (model.graph(tokens, 1)?, &model.language.stop_ids);
    let (seed, progress) = (target.options.seed, |done| journal.progress(done));
    let write = || continue_texts(&graph, beginnings, steps, stop_ids, seed, progress);
    journal.run(Stage::Continue, write)
}

/// The passes that keep the float graph's function, and make it easier to quantize.
pub(super) fn transform(
    mut graph: Graph,
    recipe: &Quantize,
    seed: u64,
    batches: &Batches,
    journal: &Journal,
) -> Result<Graph, Error> {
    journal.run(Stage::Equalize, || {
        for (name, pass) in CLEAN_UP {
            graph = journal.pass(name, pass(&graph)?)?;
        }
        if recipe.rotate {
            let rotated = ptero_quantizer::rotate_with(&graph, seed, &mut &*journal)?;
            graph = journal.pass("rotate", rotated)?;
        }
        if recipe.equalize {
            let equalized = ptero_quantizer::equalize(&graph, &batches.few, &mut &*journal)?;
            graph = journal.pass("equalize", equalized)?;
        }
        Ok::<_, Error>(graph)
    })
}

pub(super) fn warn_of_idle_passes(summary: &Summary, journal: &Journal) {
    // A stream that cannot be rotated is equalized in its place.
    let is_replaced =
        |pass: &str| pass == "rotate_residual" && summary.matches.contains_key("equalize_residual");
    for (pass, _) in summary
        .matches
        .iter()
        .filter(|(pass, count)| **count == 0 && !is_replaced(pass))
    {
        journal.warn(format!("the pass {pass} matched nothing in this model, which may lose more at few bits than others do"));
    }
}

/// The recipe, with its budget of bits spent where they help most.
pub(super) fn choose_formats(
    graph: &Graph,
    recipe: &Quantize,
    rules: &dyn Rules,
    batches: &Batches,
    mut journal: &Journal,
) -> Result<Config, Error> {
    let (mut config, bits) = (recipe.config(), recipe.bits_per_weight);
    if config.weights.len() > 1 {
        let choices = journal.run(Stage::Sensitivity, || {
            ptero_quantizer::choose_formats(graph, rules, &config, bits, &batches.few, &mut journal)
        })?;
        config.overrides.extend(choices.iter().map(Override::from));
    }
    Ok(config)
}

/// Observes the ranges and solves the weights, which go to `folder`. Those that an interrupted
/// export left there are not solved again.
pub(super) fn solve(
    mut prepared: Prepared,
    batches: &Batches,
    folder: &Path,
    journal: &Journal,
) -> Result<Graph, Error> {
    let mut spill = Spill {
        journal,
        folder,
        is_resumed: false,
    };
    journal.run(Stage::Solve, || {
        prepared.calibrate(&batches.all, &mut spill)?;
        // A second call only widens the ranges, so the gaps in this text harm no weight.
        prepared.calibrate(&batches.far, &mut ())
    })?;
    journal.pass("quantize", prepared.convert()?)
}

pub(super) fn errors_by_layer(
    model: &Model,
    context: usize,
    float: &Graph,
    quantized: &Graph,
) -> Result<Vec<Option<f64>>, Error> {
    const TOKENS: usize = 128;
    let window = held_out::windows(&model.language, TOKENS.min(context), 1)?.remove(0);
    let reshape = |graph| decoder::reshape(graph, "probe", Shape::window(window.len()));
    let (float, quantized) = (reshape(float)?, reshape(quantized)?);
    let residuals = names::residuals(model.checkpoint.config.layers);
    let ends_of_layers = residuals.into_iter().step_by(2);
    let probes: Vec<String> = ends_of_layers.chain([names::HEAD.into()]).collect();
    let inputs = window.inputs(&float, HIDDEN_IN_CODES)?;
    let errors = ptero_quantizer::error_by_part(&float, &quantized, &inputs, &probes)?;
    let finite = |error: Option<f64>| error.filter(|it| it.is_finite());
    Ok(errors.into_iter().map(finite).collect())
}

/// Sends each solved weight to disk, so that the model is never in memory.
struct Spill<'a, 'b> {
    journal: &'a Journal<'b>,
    folder: &'a Path,
    is_resumed: bool,
}

impl Spill<'_, '_> {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.tensor"))
    }
}

impl Monitor for Spill<'_, '_> {
    fn progress(&mut self, done: f64) {
        self.journal.progress(done);
    }

    fn keep(&mut self, name: &str, weight: Tensor) -> Result<Constant, ptero_exir::Error> {
        store::write_tensor(&self.path(name), &weight)
    }

    fn recall(&mut self, name: &str, ty: &TensorType) -> Option<Constant> {
        let found = store::open_tensor(&self.path(name)).ok();
        let found = found.filter(|it| it.ty() == ty && it.load().is_ok())?;
        if !std::mem::replace(&mut self.is_resumed, true) {
            self.journal
                .note("quantization resumes with the layers that an earlier export finished");
        }
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_text_keeps_its_order_and_reaches_the_end_of_the_context() {
        for (context, tokens) in [(4096, 512), (513, 512), (64, 1), (64, 3), (1000, 7)] {
            let positions: Vec<_> = spread_over(context, tokens)
                .iter()
                .map(|it| it.position)
                .collect();
            assert!(positions.is_sorted_by(|a, b| a < b) && positions[tokens - 1] == context - 1);
            assert!(tokens < 4 || positions[0] == 0);
        }
    }
}
