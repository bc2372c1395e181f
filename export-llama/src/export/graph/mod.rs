//! The export of a program that `torch.export` saved.

mod masks;
mod samples;

use ptero_exir::{Builder, Graph, Tensor};
use ptero_pipeline::{
    BlockKind, Dim, Effort, Feedforward, Kind as _, Layout, Log, Network, Pipeline, Plan, Report,
    Role, Stage,
};
use ptero_problem::{option, option_set, problem, text};
use ptero_pt2::{Archive, Imported};
use ptero_quantizer::{Override, Width};

use self::samples::Arrays;
use super::Planned;
use super::request::{Profile, Request};
use crate::error::Error;
use crate::options::ExportOptions;

const PROFILE: Profile = Profile {
    what: "a program from torch.export",
    recipe: "16a8w",
    honours: &["calibration", "shape", "min_cosine", "min_emulator_cosine"],
};
const NETWORK: &str = "main";
/// With fewer, the ranges of the values and the check's figures are mostly luck.
const ENOUGH_SAMPLES: usize = 16;

pub(super) struct GraphExport<'a> {
    pipeline: Pipeline<'a>,
    kind: Feedforward,
    plan: Plan,
}

impl<'a> GraphExport<'a> {
    pub fn plan(mut request: Request<'_, 'a>) -> Result<Self, Error> {
        request.fit(&PROFILE)?;
        let path = request.model;
        let read = || read(&Archive::open(path)?, &request.options, &request.log);
        let kind = request.log.time(Stage::Read, read)?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let (pipeline, _) = request.open(&name)?;
        let plan = pipeline.plan(&kind.network()?, kind.methods())?;
        pipeline.announce(&kind, &plan)?;
        Ok(Self {
            pipeline,
            kind,
            plan,
        })
    }
}

impl<'a> Planned<'a> for GraphExport<'a> {
    fn pipeline(&self) -> &Pipeline<'a> {
        &self.pipeline
    }

    fn run(&self) -> Result<Report, Error> {
        let quantized = self.pipeline.quantize(&self.kind, &self.plan)?;
        let networks = [(&self.kind as _, &self.plan, &quantized)];
        Ok(self.pipeline.finish(&networks)?)
    }
}

/// The program as a network with its samples.
fn read(archive: &Archive, options: &ExportOptions, log: &Log) -> Result<Feedforward, Error> {
    let is_quantized = options.recipe.quantization().is_some();
    let arrays = Arrays::read(&options.calibration, archive.inputs(), log)?;
    let mut import = ptero_pt2::Options::default();
    import.shapes = arrays.shapes();
    import.shapes.extend(options.shapes.clone());
    let mut imported = ptero_pt2::import(archive, &import)?;
    imported.notes.iter().for_each(|note| log.warn(note));
    if options.effort != Effort::Normal && is_quantized {
        log.warn(text![
            option("effort"),
            " has no effect, as every sample is used"
        ]);
    }

    let samples = match (options.calibration.is_empty(), is_quantized) {
        (false, _) => arrays.into_samples(&imported)?,
        (true, true) => return Err(needs_samples(&imported)),
        (true, false) => {
            log.warn(text![
                "the quality check runs on random inputs; give real ones with ",
                option("calibration")
            ]);
            samples::random(&imported)?
        }
    };
    let count = samples.len();
    if is_quantized && (2..ENOUGH_SAMPLES).contains(&count) {
        log.warn(format!(
            "{count} samples are few, so other inputs may lose more than the report says; give \
             at least {ENOUGH_SAMPLES}"
        ));
    }
    let mut overrides = Vec::new();
    if is_quantized && imported.has_masks {
        import.mask_depth = masks::depth(&imported.graph, import.mask_depth, &samples)?;
        imported = ptero_pt2::import(archive, &import)?;
        overrides = masks::overrides(&imported.graph, import.mask_depth);
    }
    overrides.extend(exact_values(&imported, &samples)?);
    Ok(Feedforward::new(network(&imported)?, samples)?.with_overrides(overrides))
}

fn needs_samples(imported: &Imported) -> Error {
    let graph = &imported.graph;
    let array = |&id| {
        let input: &ptero_exir::Node = &graph[id];
        let sizes: String = input.ty.shape.iter().map(|it| format!(", {it}")).collect();
        format!("`{}` as [samples{sizes}]", input.name)
    };
    let arrays = Vec::from_iter(graph.inputs().iter().map(array)).join(" and ");
    Error::Option(problem!(
        "quantizing a network needs real inputs to calibrate on";
        "save {ENOUGH_SAMPLES} or more with `numpy.savez`, {arrays}, and name the file with ",
        option("calibration"), ". ", option_set("recipe", "fp16"), " needs none"
    ))
}

/// Masks and whole numbers get encodings that hold them exactly, whatever the recipe.
fn exact_values(imported: &Imported, samples: &[Vec<Tensor>]) -> Result<Vec<Override>, Error> {
    let graph = &imported.graph;
    let mut ranges = Vec::new();
    for (index, (input, &id)) in imported.inputs.iter().zip(graph.inputs()).enumerate() {
        if input.kind == ptero_pt2::Kind::Real {
            continue;
        }
        let values = samples
            .iter()
            .flat_map(|it| it[index].to_real().into_owned());
        let seen = values.fold([0.0, 1.0], |[low, high], it| [it.min(low), it.max(high)]);
        let room = if seen == [0.0, 1.0] { 1.0 } else { 2.0 };
        ranges.push((id, seen.map(|it| room * it)));
    }
    let encodings = ptero_pt2::exact_encodings(graph, &ranges)?.into_iter();
    Ok(Vec::from_iter(encodings.map(|(node, encoding)| {
        Override::encoding(&node, Width::U16, encoding)
    })))
}

/// The graph with a block for each layer, so that the report can name the one to blame.
fn network(imported: &Imported) -> Result<Network, Error> {
    let graph: &Graph = &imported.graph;
    let mut g = Builder::new(graph.name());
    let mut layout = Layout::default();
    let mut layers = imported.layers.iter().peekable();
    for (id, node) in graph.nodes() {
        if graph.inputs().contains(&id) {
            let dims = Vec::from_iter(node.ty.shape.iter().copied().map(Dim::Fixed));
            layout.input(&mut g, &node.name, Role::Data, node.ty.element, &dims)?;
        } else {
            g.copy(node, &node.inputs)?;
        }
        if let Some((layer, _)) = layers.next_if(|(_, end)| *end == node.name) {
            layout.end_block(&g, layer, BlockKind::Dense, id);
        }
    }
    let outputs = Vec::from_iter(graph.outputs().iter().map(|&id| (Role::Data, id)));
    Ok(layout.finish(NETWORK, g, &outputs)?)
}
