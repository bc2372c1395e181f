//! The stages from the float graph to one quantized graph, whose encodings every method shares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ptero_exir::passes::{self, Pass};
use ptero_exir::{Constant, Graph, NodeId, Tensor, TensorType, store};
use ptero_quantizer::decoder::{FirstToken, Head, split_head};
use ptero_quantizer::{Measure, Monitor, Sensitivity};
use ptero_runner_llama::Role;
use serde::{Deserialize, Serialize};

use super::batches::Batches;
use super::formats::{Formats, Plan};
use super::journal::{Journal, Stage};
use super::size::Budget;
use super::{Effort, Goal, Model, Target, held_out, quality};
use crate::calibration::{Continuations, continue_texts};
use crate::decoder::{self, Shape, names};
use crate::recipe::Quantize;
use crate::scratch::Scratch;
use crate::window::HIDDEN_IN_CODES;
use crate::{Calibration, CalibrationSummary, Error};

/// In the scratch folder: what quantizing keeps on disk, and its result does not need once saved.
pub(super) const WORK_FOLDER: &str = "quantizing";

const CONTINUATION_STEPS: Budget = Budget {
    weight_reads: 1e10,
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

/// Refuses a recipe that does not suit the graph or the chip. It reads no weight.
pub(super) fn check_recipe(model: &Model, target: &Target) -> Result<(), Error> {
    if let Some(recipe) = target.recipe.quantize() {
        let graph = model.graph(target.lengths.context, 1)?;
        ptero_quantizer::prepare(&graph, &*target.rules(), &recipe.config())?;
    }
    Ok(())
}

/// The model's own text, as much as its size and the recipe allow.
fn continuations(
    model: &Model,
    target: &Target,
    calibration: &Calibration,
    journal: &Journal,
) -> Result<Continuations, Error> {
    const CACHE_BYTES: f64 = 3e8;
    const MOST_STEPS: usize = 32;
    // It is worse text than the built-in one, which only a high effort uses up.
    if target.options.effort != Effort::High {
        return Ok(Continuations::default());
    }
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

/// Every step from the float model to its quantized graph. Solved weights go to `folder`, where
/// those of an interrupted export are found again.
pub(super) fn run(
    (model, target): (&Model, &Target),
    recipe: &Quantize,
    calibration: &Calibration,
    (folder, scratch): (&Path, &Scratch),
    journal: &Journal,
) -> Result<(Graph, Summary), Error> {
    let context = target.lengths.context;
    let generated = continuations(model, target, calibration, journal)?;
    let (windows, used) = calibration.windows(&generated, context, model.language.bos_id);
    let float = journal.pass("float", model.graph(context, windows[0].len())?)?;
    let batches = Batches::of(&windows, context, &float)?;

    let work_folder = scratch.folder(WORK_FOLDER)?;
    let mut work = Spill::new(journal, &work_folder);
    let (float, head) = journal.run(Stage::Equalize, || {
        transform(float, target, recipe, &batches, &mut work)
    })?;
    let (rules, few) = (target.rules(), batches.few(target.gradient_tokens()));
    let config = recipe.config_with(head.as_ref());
    let logits = [(float.outputs()[0], Measure::Kl)];
    let measure = || Sensitivity::measure(&float, &*rules, &config, few, &logits, &mut work);
    let sensitivity = journal.run(Stage::Sensitivity, measure)?;
    let formats = Formats {
        graph: &float,
        config: &config,
        head: head.as_ref(),
        sensitivity: &sensitivity,
    };

    let solve = |plan: &Plan, folder: &Path| {
        let mut prepared = sensitivity.prepare(&plan.choices)?;
        let calibrate = || prepared.calibrate(&batches.all, &mut Spill::new(journal, folder));
        journal.run(Stage::Solve, calibrate)?;
        journal.pass("quantize", prepared.convert()?)
    };
    let plan = |kl_factor| formats.plan(model, target, recipe, kl_factor);
    let graph = match target.options.goal {
        Some(Goal::Kl(most)) => {
            let attempt = |plan: &Plan, number| {
                let graph = solve(plan, &scratch.folder(&format!("{WORK_FOLDER}/{number}"))?)?;
                let kl = quality::kl_of(model, target, &graph, scratch, journal)?;
                journal.note(format!("attempt {number} has a KL of {kl:.4}"));
                Ok((graph, kl))
            };
            detached(&approach(most, plan, attempt)?)?
        }
        _ => solve(&plan(1.0), folder)?,
    };
    let locate = || errors_by_layer(model, context, &float, &graph);
    let summary = Summary {
        calibration: used,
        errors: journal.run(Stage::Locate, locate)?,
        matches: journal.matches(),
    };
    Ok((graph, summary))
}

/// The smallest of a few attempts whose KL is at most `most`, or else the last. Each attempt tells
/// the next how far the measured KL is from the expected one.
fn approach(
    most: f64,
    plan: impl Fn(f64) -> Plan,
    attempt: impl Fn(&Plan, usize) -> Result<(Graph, f64), Error>,
) -> Result<Graph, Error> {
    const ATTEMPTS: usize = 3;
    /// A KL above this share of the goal leaves too few bytes to gain for another attempt.
    const CLOSE: f64 = 0.8;
    /// The measured KL over the expected one, for SmolLM2 and Granite.
    const USUAL_FACTOR: f64 = 0.4;
    let (mut next, mut best) = (plan(USUAL_FACTOR), None::<(Graph, f64)>);
    for number in 1..=ATTEMPTS {
        let (graph, kl) = attempt(&next, number)?;
        let is_better = |known: f64| match known <= most {
            true => known < kl && kl <= most,
            false => kl < known,
        };
        if best.as_ref().is_none_or(|it| is_better(it.1)) {
            best = Some((graph, kl));
        }
        let corrected = plan(kl / next.expected_kl / f64::midpoint(CLOSE, 1.0));
        if (CLOSE * most..=most).contains(&kl) || corrected.choices == next.choices {
            break;
        }
        next = corrected;
    }
    Ok(best.expect("an attempt").0)
}

/// `graph` with constants that the cache will copy, where it would only refer to their files.
fn detached(graph: &Graph) -> Result<Graph, ptero_exir::Error> {
    graph.rewrite(|builder, id, inputs| match graph[id].constant().cloned() {
        Some(stored) => {
            let ty = stored.ty().clone();
            let load = move || stored.load().map(Arc::unwrap_or_clone);
            builder.constant(&graph[id].name, Constant::lazy(ty, load))
        }
        None => builder.copy(&graph[id], inputs),
    })
}

/// The passes that keep the float graph's function, and make it easier to quantize. Also gives what
/// became of the head.
fn transform(
    mut graph: Graph,
    target: &Target,
    recipe: &Quantize,
    batches: &Batches,
    monitor: &mut Spill,
) -> Result<(Graph, Option<Head>), Error> {
    const STATISTICS_TOKENS: usize = 1024;
    let (journal, mut head) = (monitor.journal, None);
    for (name, pass) in CLEAN_UP {
        graph = journal.pass(name, pass(&graph)?)?;
    }
    let table = &graph[graph.find(names::TABLE).expect("a decoder has one")]
        .ty
        .shape;
    if let Some(cuts) = recipe.head_cuts(table[0], table[1]) {
        let share = recipe.shares_table();
        let whole = graph.find(names::HEAD).expect("a decoder has one");
        let (split, made) = split_head(&graph, whole, &cuts, share, monitor)?;
        if made.is_tied() {
            monitor.matched("share_table", 1);
        }
        (graph, head) = (journal.pass("split_head", split)?, Some(made));
    }
    if recipe.rotate {
        let rotated = ptero_quantizer::rotate(&graph, target.options.seed, monitor)?;
        graph = journal.pass("rotate", rotated)?;
    }
    if recipe.equalize {
        let (context, few) = (target.lengths.context, batches.few(STATISTICS_TOKENS));
        let is_positions = |id: &&NodeId| decoder::input_role(&graph, **id) == Role::Positions;
        let positions = *graph.inputs().iter().find(is_positions).expect("a decoder");
        let first_token = Some(FirstToken { positions, context });
        let equalized = ptero_quantizer::equalize(&graph, few, first_token, monitor)?;
        graph = journal.pass("equalize", equalized)?;
    }
    Ok((graph, head))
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

fn errors_by_layer(
    model: &Model,
    context: usize,
    float: &Graph,
    quantized: &Graph,
) -> Result<Vec<Option<f64>>, Error> {
    const TOKENS: usize = 128;
    let window = held_out::windows(&model.language, TOKENS.min(context), 1)?.remove(0);
    let reshape = |graph| decoder::reshape(graph, "probe", Shape::window(window.len()));
    let (float, quantized) = (reshape(float)?, reshape(quantized)?);
    let residuals = names::residuals(model.checkpoint.config.layers.len());
    let ends_of_layers = residuals.into_iter().step_by(2);
    let probes: Vec<String> = ends_of_layers.chain([names::HEAD.into()]).collect();
    let inputs = window.inputs(&float, HIDDEN_IN_CODES)?;
    let errors = ptero_quantizer::error_by_part(&float, &quantized, &inputs, &probes)?;
    let finite = |error: Option<f64>| error.filter(|it| it.is_finite());
    Ok(errors.into_iter().map(finite).collect())
}

/// Sends each large tensor to disk, so that the model is never in memory.
struct Spill<'a, 'b> {
    journal: &'a Journal<'b>,
    folder: &'a Path,
    is_resumed: bool,
}

impl<'a, 'b> Spill<'a, 'b> {
    fn new(journal: &'a Journal<'b>, folder: &'a Path) -> Self {
        Self {
            journal,
            folder,
            is_resumed: false,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.tensor"))
    }
}

impl Monitor for Spill<'_, '_> {
    fn progress(&mut self, done: f64) {
        self.journal.progress(done);
    }

    fn matched(&mut self, pattern: &'static str, count: usize) {
        self.journal.matched(pattern, count);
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
