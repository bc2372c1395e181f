//! Takes a program node by node, and gathers all that cannot be imported.

pub(crate) mod call;
mod inputs;
mod masks;
mod memory;
mod walk;

use std::collections::{BTreeMap, HashMap};

use ptero_exir::{Element, Graph, Tensor};
use ptero_problem::problem;

use self::walk::Walk;
use crate::archive::schema::{Argument, InputSpec};
use crate::archive::{Archive, Input};
use crate::error::{Error, Refusal};
use crate::passes;

/// How a program is imported.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The shapes of some inputs, by name. They fix the dynamic sizes, and any other keeps the
    /// value that it had in the example.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// What a mask takes from the scores that it rules out, in place of infinity. It must exceed
    /// their spread, and a quantized graph loses precision as it grows.
    pub mask_depth: f32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            shapes: BTreeMap::new(),
            mask_depth: 1e4,
        }
    }
}

/// A program as a float graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The method `forward`. Its inputs have their names, and its other nodes their module's path.
    pub graph: Graph,
    /// What each of the graph's inputs is in the program.
    pub inputs: Vec<Input>,
    /// The layers in order, each with the name of its last node.
    pub layers: Vec<(String, String)>,
    /// Whether [`Options::mask_depth`] was used.
    pub has_masks: bool,
    /// A sentence for each way in which the graph is called otherwise than the model.
    pub notes: Vec<String>,
}

impl Imported {
    /// `values` as the graph's input number `index`, which may hold indices.
    pub fn input_tensor(
        &self,
        index: usize,
        values: Vec<f32>,
    ) -> Result<Tensor, ptero_exir::Error> {
        let ty = &self.graph[self.graph.inputs()[index]].ty;
        match ty.element {
            Element::I32 => {
                Tensor::from_i32(&ty.shape[..], values.iter().map(|&it| it as i32).collect())
            }
            _ => Tensor::from_real(ty.clone(), values),
        }
    }
}

/// Makes the graph of an archive's program.
///
/// # Errors
/// [`Error::Unsupported`] names every operator that ptero lacks.
pub fn import(archive: &Archive, options: &Options) -> Result<Imported, Error> {
    let module = &archive.program.graph_module;
    let damaged = |Refusal(reason)| Error::archive(&archive.path, problem!(reason));
    let mut notes = Vec::new();
    let symbols = inputs::fix_sizes(archive, options, &mut notes)?;
    let mut walk = Walk::new(symbols, options.mask_depth);
    let read = inputs::read_names(&module.graph);
    let tables = inputs::table_rows(&module.graph, &walk.symbols);
    let mut names = HashMap::new();
    let mut inputs = Vec::new();
    for spec in &module.signature.input_specs {
        match spec {
            InputSpec::Parameter(it) | InputSpec::Buffer(it) | InputSpec::TensorConstant(it) => {
                names.insert(&it.arg.name[..], walk.stored(archive, &module.graph, it));
            }
            InputSpec::UserInput {
                arg: Argument::Tensor(named),
            } => {
                let name = named.name.as_str();
                if !read.contains(name) {
                    notes.push(format!("the model does not read `{name}`, so the file does not take it"));
                    continue;
                }
                let input = archive.inputs().iter().find(|it| it.name == name);
                let input = input.expect("the archive lists each input");
                let rows = tables.get(name).copied();
                names.insert(name, walk.input(input, &module.graph, rows).map_err(damaged)?);
                inputs.push(input.clone());
            }
            InputSpec::ConstantInput { name } => notes.push(format!(
                "`{name}` is no tensor, so it keeps the example's value and the file does not take it"
            )),
            InputSpec::UserInput { .. } | InputSpec::Other(_) => {}
        }
    }
    let values = walk.graph(&module.graph, names);
    if values.len() != module.signature.output_specs.len() {
        return Err(Error::damaged(
            &archive.path,
            "its outputs are not those of its signature",
        ));
    }
    let mut results = Vec::new();
    for (index, (value, spec)) in values
        .into_iter()
        .zip(&module.signature.output_specs)
        .enumerate()
    {
        match (value, spec.iter().next()) {
            (Some(value), Some((kind, _))) if kind == "user_output" => results.push(value),
            (None, _) => notes.push(format!("output {index} is no tensor, and is left out")),
            (_, Some((kind, _))) if kind == "user_input_mutation" => walk.changes_an_input = true,
            (_, spec) => {
                let name = spec.and_then(|(_, it)| it.buffer_name.as_deref());
                walk.refuse_state(name.unwrap_or("a parameter"));
            }
        }
    }
    if walk.changes_an_input {
        notes.push("the model changes an input in place, and the file leaves it as it is".into());
    }
    let has_masks = walk.emitter.has_masks;
    let (graph, modules) = walk.finish(&results)?;
    if graph.outputs().is_empty() || inputs.is_empty() {
        return Err(damaged(
            "the program must take a tensor and give one".into(),
        ));
    }
    let graph = passes::run(&graph).map_err(|error| damaged(error.into()))?;
    Ok(Imported {
        layers: layers(&graph, &modules),
        graph,
        inputs,
        has_masks,
        notes,
    })
}

/// `modules` has the module's path for the name of each node that no pass made.
fn layers(graph: &Graph, modules: &HashMap<String, &str>) -> Vec<(String, String)> {
    let mut layers: Vec<(String, String)> = Vec::new();
    let computed = graph.nodes().filter(|(_, node)| !node.inputs.is_empty());
    for (_, node) in computed.filter(|(_, node)| node.ty.element == Element::F32) {
        let previous = layers.last().map_or("model", |(layer, _)| layer);
        let module = modules.get(&node.name).copied().unwrap_or_default();
        let layer = layer_of(module);
        // What a module does between its children counts with the child before it.
        let is_around = previous.starts_with(layer) && !layers.is_empty();
        let layer = if is_around || layer.is_empty() {
            previous
        } else {
            layer
        }
        .to_owned();
        layers.pop_if(|(same, _)| *same == layer);
        layers.push((layer, node.name.clone()));
    }
    layers
}

/// A path up to its first number, such as `encoder.layers.3`, or else its first two parts.
fn layer_of(module: &str) -> &str {
    let is_number = |part: &str| part.parse::<usize>().is_ok();
    let parts = module.split('.').position(is_number).map_or(2, |at| at + 1);
    let end = module.match_indices('.').nth(parts - 1);
    &module[..end.map_or(module.len(), |(at, _)| at)]
}
