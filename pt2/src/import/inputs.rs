//! The program's inputs: their dynamic sizes, and which of them are indices.

use std::collections::{HashMap, HashSet};

use ptero_problem::problem;

use super::Options;
use crate::archive::Archive;
use crate::archive::schema::{Argument, Graph, Symbolic};
use crate::archive::sizes::{Symbols, symbols_in};
use crate::error::Error;
use crate::operators::{self, Rule};

/// Gives each dynamic size its value, and says so in `notes`.
pub fn fix_sizes(
    archive: &Archive,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Symbols, Error> {
    let inputs = archive.inputs();
    if let Some(name) = options
        .shapes
        .keys()
        .find(|&name| inputs.iter().all(|it| it.name != *name))
    {
        let names = Vec::from_iter(inputs.iter().map(|it| it.name.as_str())).join(", ");
        return Err(Error::Shape(
            problem!("the model has no input `{name}`"; "name one of {names}"),
        ));
    }
    let sizes_of = |name| &archive.program.graph_module.graph.tensor_values[name].sizes;
    let asked = inputs
        .iter()
        .filter_map(|it| Some((it, options.shapes.get(&it.name)?)));
    let examples = inputs.iter().map(|it| (it, &it.shape));
    let mut symbols = Symbols::default();
    for (input, shape) in asked.clone().chain(examples) {
        for (size, &value) in sizes_of(&input.name).iter().zip(shape) {
            solve(&mut symbols, size, value as f64);
        }
    }
    for (input, shape) in asked {
        if symbols.sizes(sizes_of(&input.name)).ok().as_ref() != Some(shape) {
            let name = &input.name;
            let example = &input.shape;
            let rule = match input.is_dynamic {
                true => "its fixed sizes, or with the sizes that it shares with other inputs",
                false => "that, as none of its sizes is dynamic",
            };
            return Err(Error::Shape(problem!(
                "the input `{name}` was exported as {example:?}, and {shape:?} does not agree with {rule}";
                "give the shape that it was exported with, or export it with the shape that you need"
            )));
        }
    }
    for (name, bounds) in &archive.program.range_constraints {
        // PyTorch writes 2 for no lower bound, and runs the program with 1 too.
        let low = bounds.min_val.filter(|&it| it > 2.0).unwrap_or(1.0);
        let high = bounds.max_val.unwrap_or(f64::INFINITY);
        if let Some(value) = symbols.0.get(name).filter(|it| !(low..=high).contains(it)) {
            return Err(Error::Shape(problem!(
                "a dynamic size is {value}, and the model was exported for {low} to {high}";
                "give a size in that range"
            )));
        }
    }
    for input in inputs.iter().filter(|it| it.is_dynamic) {
        let name = &input.name;
        let shape = symbols.sizes(sizes_of(name)).unwrap_or_default();
        notes.push(format!(
            "`{name}` has a dynamic size, which is fixed so that its shape is {shape:?}"
        ));
    }
    Ok(symbols)
}

/// Gives the one open symbol of `size` the value with which `size` is `value`. PyTorch allows an
/// input only sizes that are linear in a symbol.
fn solve(symbols: &mut Symbols, size: &Symbolic, value: f64) {
    let Symbolic::Expression { expr_str, .. } = size else {
        return;
    };
    let Some(name) = symbols_in(expr_str).find(|&name| !symbols.0.contains_key(name)) else {
        return;
    };
    let [offset, at_one] = [0.0, 1.0].map(|trial| {
        symbols.0.insert(name.into(), trial);
        symbols.value(size).unwrap_or(f64::NAN)
    });
    let solution = (value - offset) / (at_one - offset);
    symbols.0.insert(name.into(), solution.round());
}

/// The names of the values that an output depends on.
pub fn read_names(graph: &Graph) -> HashSet<&str> {
    let mut read: HashSet<&str> = graph.outputs.iter().flat_map(Argument::tensors).collect();
    let computing = graph
        .nodes
        .iter()
        .filter(|node| node.output_tensors().next().is_some());
    read.extend(computing.flat_map(|node| node.input_tensors()));
    read
}

/// For each value that picks rows of a table, perhaps after a change of shape, how many there are.
pub fn table_rows<'a>(graph: &'a Graph, symbols: &Symbols) -> HashMap<&'a str, usize> {
    let mut rows: HashMap<&str, usize> = HashMap::new();
    for node in graph.nodes.iter().rev() {
        let Some(name) = node.aten_name() else {
            continue;
        };
        let tensors = Vec::from_iter(node.input_tensors());
        let size = |table: &str| {
            symbols
                .size(graph.tensor_values.get(table)?.sizes.first()?)
                .ok()
        };
        let rule = operators::find(name).map(|found| found.rule);
        let picked = match (name, &tensors[..], rule) {
            ("embedding", &[table, indices], _) => size(table).map(|size| (indices, size)),
            (_, &[source, ..], Some(Rule::View(_) | Rule::Reshape | Rule::Convert(_))) => {
                let of_outputs = node.output_tensors().filter_map(|it| rows.get(it).copied());
                of_outputs.max().map(|size| (source, size))
            }
            _ => None,
        };
        if let Some((indices, size)) = picked {
            let known = rows.entry(indices).or_default();
            *known = size.max(*known);
        }
    }
    rows
}
