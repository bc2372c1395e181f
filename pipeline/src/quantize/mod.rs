//! The stages from the float network to one quantized graph, whose encodings every method shares.

mod formats;
mod spill;
mod trial;

use std::path::Path;
use std::sync::Arc;

use ptero_exir::passes::{self, Pass};
use ptero_exir::{Constant, Graph, Tensor};
use ptero_quantizer::{Config, Override, Sensitivity};

use crate::cache::Summary;
use crate::choices::Goal;
use crate::error::Error;
use crate::kind::{Context, Kind, Samples, Tailored};
use crate::log::Stage;
use crate::measure::Measure;
use crate::network::{BlockKind, Method, Network};
use crate::recipe::Quantization;
use crate::twin::{Lowered, Twin};
use formats::{Attempt, Formats};
pub(crate) use formats::{check_goal, missed_goal};
use spill::Spill;
pub(crate) use trial::compile_trial;

/// What quantizing keeps on disk, and its result does not need once it is saved.
pub(crate) const WORK_FOLDER: &str = "quantizing";
/// The key among the passes' matches that says that the embedding table is stored with the head.
pub(crate) const TIED_TABLE: &str = "share_table";

/// `remove_no_ops` is not among them: the graph that is calibrated may have an empty cache, and it
/// would remove the concatenations that the methods need.
const CLEAN_UP: [(&str, Pass); 3] = [
    ("fold_constants", passes::fold_constants),
    (
        "merge_common_subexpressions",
        passes::merge_common_subexpressions,
    ),
    ("remove_dead_code", passes::remove_dead_code),
];

/// Refuses a recipe that does not suit the network or the chip. It reads no weight.
pub(crate) fn check_recipe(kind: &dyn Kind, context: Context) -> Result<(), Error> {
    if let Some(recipe) = context.plan.recipe.quantization() {
        let network = kind.network()?;
        let mut config = general_config(&network, recipe, kind.overrides(&network, recipe));
        config.overrides.extend(recipe.exceptions());
        ptero_quantizer::prepare(network.graph(), &*context.plan.rules(), &config)?;
    }
    Ok(())
}

/// The quantizer's settings, without the recipe's exceptions for single layers.
fn general_config(network: &Network, recipe: &Quantization, own: Vec<Override>) -> Config {
    let graph = network.graph();
    let mut config = recipe.config();
    for table in network.all_weights().filter(|it| it.is_table) {
        let name = &graph[table.user.inputs[0]].name;
        let width = recipe.embedding_width();
        config.overrides.push(Override::width(name, width));
    }
    for (_, cache) in network.inputs().filter(|(role, _)| role.is_cache()) {
        let width = recipe.cache_width();
        config
            .overrides
            .push(Override::width(&graph[cache].name, width));
    }
    config.overrides.extend(own);
    config
}

/// Every step from the float network to its quantized graph. Solved weights go to `folder`, where
/// those of an interrupted export are found again.
pub(crate) fn run(
    kind: &dyn Kind,
    context: Context,
    recipe: &Quantization,
    folder: &Path,
) -> Result<(Graph, Summary), Error> {
    let log = context.log;
    let Samples {
        network,
        batches,
        for_statistics,
        for_gradients,
        summary,
    } = kind.samples(context)?;
    let few = |count: usize| &batches[..count.min(batches.len())];
    let work_folder = context.folder(WORK_FOLDER)?;
    let mut work = Spill::new(log, &work_folder);
    let tailored = log.run(Stage::Equalize, || {
        transform(
            kind,
            context,
            network,
            recipe,
            few(for_statistics),
            &mut work,
        )
    })?;
    let float = &tailored.network;
    let mut config = general_config(float, recipe, tailored.overrides.clone());
    config.overrides.extend(recipe.exceptions());

    let measure = match kind.measure() {
        Measure::Kl => ptero_quantizer::Measure::Kl,
        Measure::Cosine => ptero_quantizer::Measure::Cosine,
    };
    let measures = Vec::from_iter(float.results().map(|id| (id, measure)));
    let rules = context.plan.rules();
    let sensitivity = log.run(Stage::Sensitivity, || {
        let batches = few(for_gradients);
        Sensitivity::measure(
            float.graph(),
            &*rules,
            &config,
            batches,
            &measures,
            &mut work,
        )
    })?;
    let formats = Formats {
        tailored: &tailored,
        config: &config,
        sensitivity: &sensitivity,
        recipe,
        context,
        other_bytes: kind.needs(context.plan).file_bytes,
    };
    let solve = |attempt: &Attempt, folder: &Path| {
        let mut prepared = sensitivity.prepare(&attempt.choices)?;
        let calibrate = || prepared.calibrate(&batches, &mut Spill::new(log, folder));
        log.run(Stage::Solve, calibrate)?;
        log.pass("quantize", prepared.convert()?)
    };
    let graph = match context.options.goal {
        Some(Goal::Kl(most)) => {
            let measure = |attempt: &Attempt, number| {
                let graph = solve(
                    attempt,
                    &context.folder(&format!("{WORK_FOLDER}/{number}"))?,
                )?;
                let quantized = float.with_graph(graph.clone())?;
                let methods = &context.plan.methods.checked;
                let twin = pack_twin(kind, context, &quantized, methods, "attempt")?;
                let kl = kind.quick_check(context, &twin)?.mean();
                log.note(format!("attempt {number} has a KL of {kl:.4}"));
                Ok((graph, kl))
            };
            detached(&approach(most, |factor| formats.choose(factor), measure)?)?
        }
        _ => solve(&formats.choose(1.0), folder)?,
    };
    let locate = || errors_by_layer(kind, float, &float.with_graph(graph.clone())?);
    let summary = Summary {
        calibration: summary,
        errors: log.run(Stage::Locate, locate)?,
        matches: work.into_matches(),
    };
    Ok((graph, summary))
}

/// Packs `methods` of `quantized` for the CPU in the folder `label`, and loads them.
pub(crate) fn pack_twin(
    kind: &dyn Kind,
    context: Context,
    quantized: &Network,
    methods: &[Method],
    label: &str,
) -> Result<Twin, Error> {
    let methods = quantized.shaped_as(methods)?;
    context.log.methods(label, &methods)?;
    let folder = context.folder(label)?;
    context.log.run(Stage::Twin, || {
        let lowered = Lowered::for_cpu(methods, &folder)?;
        let path = folder.join("twin.pte");
        Twin::load(lowered, path, |method, it| kind.add_metadata(method, it))
    })
}

/// The passes that keep the float network's function, and make it easier to quantize.
fn transform(
    kind: &dyn Kind,
    context: Context,
    network: Network,
    recipe: &Quantization,
    batches: &[Vec<Tensor>],
    monitor: &mut Spill,
) -> Result<Tailored, Error> {
    let log = context.log;
    let mut graph = log.pass("float", network.graph().clone())?;
    for (name, pass) in CLEAN_UP {
        graph = log.pass(name, pass(&graph)?)?;
    }
    let mut tailored = kind.tailor(context, network.with_graph(graph)?, recipe, monitor)?;
    if tailored.is_tied {
        ptero_quantizer::Monitor::matched(monitor, TIED_TABLE, 1);
    }
    let network = &mut tailored.network;
    if recipe.rotate {
        let rotated = ptero_quantizer::rotate(network.graph(), context.options.seed, monitor)?;
        *network = network.with_graph(log.pass("rotate", rotated)?)?;
    }
    if recipe.equalize {
        let first_token = kind.first_token(network);
        let equalized = ptero_quantizer::equalize(network.graph(), batches, first_token, monitor)?;
        *network = network.with_graph(log.pass("equalize", equalized)?)?;
    }
    Ok(tailored)
}

/// The smallest of a few attempts whose KL is at most `most`, or else the best. Each attempt tells
/// the next how far the measured KL is from the expected one.
fn approach(
    most: f64,
    choose: impl Fn(f64) -> Attempt,
    measure: impl Fn(&Attempt, usize) -> Result<(Graph, f64), Error>,
) -> Result<Graph, Error> {
    const ATTEMPTS: usize = 3;
    /// A KL above this share of the goal leaves too few bytes to gain for another attempt.
    const CLOSE: f64 = 0.8;
    /// The measured KL over the expected one is 0.7 for SmolLM2, and 0.4 for Granite.
    const USUAL_FACTOR: f64 = 0.55;
    let mut next = choose(USUAL_FACTOR);
    let mut best: Option<(Graph, f64)> = None;
    for number in 1..=ATTEMPTS {
        let (graph, kl) = measure(&next, number)?;
        let is_better = |known: f64| match known <= most {
            true => known < kl && kl <= most,
            false => kl < known,
        };
        if best.as_ref().is_none_or(|it| is_better(it.1)) {
            best = Some((graph, kl));
        }
        let corrected = choose(kl / next.expected_loss / f64::midpoint(CLOSE, 1.0));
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

/// The passes look for the patterns of a decoder, so only there is it news that one found none.
pub(crate) fn warn_of_idle_passes(context: Context, network: &Network, summary: &Summary) {
    let mut kinds = network.blocks().iter().map(|block| &block.kind);
    let mut operators = network.graph().nodes().map(|(_, node)| &node.op);
    let attends = kinds.any(|kind| matches!(kind, BlockKind::Attention { .. }));
    if !attends || !operators.any(|op| matches!(op, ptero_exir::Op::RmsNorm { .. })) {
        return;
    }
    for (pass, &count) in &summary.matches {
        // A stream that cannot be rotated is equalized in its place.
        let is_replaced =
            pass == "rotate_residual" && summary.matches.contains_key("equalize_residual");
        if count == 0 && !is_replaced {
            context.log.warn(format!(
                "the pass {pass} matched nothing in this model, which may lose more at few bits \
                 than others do"
            ));
        }
    }
}

fn errors_by_layer(
    kind: &dyn Kind,
    float: &Network,
    quantized: &Network,
) -> Result<Vec<Option<f64>>, Error> {
    let (sizes, inputs) = kind.held_out_sample(float)?;
    let ends = Vec::from_iter(float.layers().iter().map(|it| it.block.end.clone()));
    let float = float.resized("probe", &sizes)?;
    let quantized = quantized.resized("probe", &sizes)?;
    let errors = ptero_quantizer::error_by_part(float.graph(), quantized.graph(), &inputs, &ends)?;
    let finite = |error: Option<f64>| error.filter(|it| it.is_finite());
    Ok(errors.into_iter().map(finite).collect())
}
