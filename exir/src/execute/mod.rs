//! The executor: runs graphs on the host, node by node.

mod movement;
mod node;
mod pointwise;
mod products;
mod reduction;
mod walk;

use std::borrow::Cow;
use std::sync::Arc;

use rayon::prelude::*;

pub use node::{evaluate, evaluate_with};

use crate::linalg::Precision;
use crate::{Error, Graph, NodeId, Op, Tensor};

/// Runs a graph on one set of inputs, and returns its outputs.
///
/// A constant is loaded when it is first read, and every value is freed after its last use.
pub fn execute(graph: &Graph, inputs: Vec<Tensor>) -> Result<Vec<Tensor>, Error> {
    Ok(execute_batch(graph, vec![inputs])?.remove(0))
}

/// Runs a graph on several sets of inputs, and returns the outputs of each.
///
/// All sets advance together, so each constant is loaded once. In exchange, the live values of
/// all sets are in memory together.
pub fn execute_batch(graph: &Graph, batch: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>, Error> {
    execute_batch_with(graph, batch, Precision::Full)
}

/// Like [`execute_batch`], with matrix products in `precision`.
pub fn execute_batch_with(
    graph: &Graph,
    batch: Vec<Vec<Tensor>>,
    precision: Precision,
) -> Result<Vec<Vec<Tensor>>, Error> {
    // From outside the pool, every operator would have to wake all its threads.
    rayon::scope(|_| run(graph, batch, precision, &mut |_, _, _| Ok(())))
}

/// Sees a node, the index of an input set, and the node's value for that set. An error stops the
/// run.
pub type Observer<'a> = dyn FnMut(NodeId, usize, &Tensor) -> Result<(), Error> + 'a;

/// Like [`execute_batch`], and shows every value to `observe`, inputs included.
///
/// A constant is shown once, as set 0, when it is loaded. One that nothing reads is never loaded,
/// and nor is a table with a [row reader](crate::Constant::with_row_reader).
pub fn execute_observed(
    graph: &Graph,
    batch: Vec<Vec<Tensor>>,
    observe: &mut Observer,
) -> Result<Vec<Vec<Tensor>>, Error> {
    run(graph, batch, Precision::Full, observe)
}

fn run(
    graph: &Graph,
    batch: Vec<Vec<Tensor>>,
    precision: Precision,
    observe: &mut Observer,
) -> Result<Vec<Vec<Tensor>>, Error> {
    let mut run = Run {
        graph,
        precision,
        observe,
        constants: vec![None; graph.len()],
        sets: batch
            .into_iter()
            .map(|inputs| bind(graph, inputs))
            .collect::<Result<_, _>>()?,
        reads_left: vec![0; graph.len()],
    };
    for id in graph
        .nodes()
        .flat_map(|(_, node)| &node.inputs)
        .chain(graph.outputs())
    {
        run.reads_left[id.index()] += 1;
    }
    for (id, node) in graph.nodes() {
        if node.constant().is_none() {
            run.step(id)?;
        }
    }
    run.finish()
}

/// The value of each node for one input set, while it is live.
type Values = Vec<Option<Tensor>>;

fn bind(graph: &Graph, inputs: Vec<Tensor>) -> Result<Values, Error> {
    if inputs.len() != graph.inputs().len() {
        return Err(Error::InputCount {
            graph: graph.name().to_owned(),
            expected: graph.inputs().len(),
            given: inputs.len(),
        });
    }
    let mut values = vec![None; graph.len()];
    for (&id, input) in graph.inputs().iter().zip(inputs) {
        let node = &graph[id];
        if input.ty() != &node.ty {
            return Err(Error::InputType {
                name: node.name.clone(),
                expected: node.ty.clone(),
                given: input.ty().clone(),
            });
        }
        values[id.index()] = Some(input);
    }
    Ok(values)
}

struct Run<'a, 'b> {
    graph: &'a Graph,
    precision: Precision,
    observe: &'a mut Observer<'b>,
    constants: Vec<Option<Arc<Tensor>>>,
    sets: Vec<Values>,
    reads_left: Vec<usize>,
}

impl Run<'_, '_> {
    fn step(&mut self, id: NodeId) -> Result<(), Error> {
        let node = &self.graph[id];
        let table = node.inputs.first().filter(|_| node.op == Op::Gather);
        let row_reader = table.and_then(|&it| self.graph[it].constant()?.row_reader());
        for &input in &node.inputs[usize::from(row_reader.is_some())..] {
            self.load(input)?;
        }
        let reusable = node
            .inputs
            .first()
            .filter(|first| self.reads_left[first.index()] == 1);
        for input in &node.inputs {
            self.reads_left[input.index()] -= 1;
        }
        let inputs = node.inputs.iter().map(|input| input.index());
        let dying = Vec::from_iter(inputs.filter(|&index| self.reads_left[index] == 0));
        let compute = |values: &mut Values| {
            if let Some(read) = row_reader {
                let rows = self.graph[node.inputs[0]].ty.shape[0];
                let indices = live(&self.constants, values, node.inputs[1]);
                let picked = read(&node::rows_picked(node, indices, rows)?)?;
                values[id.index()] = Some(Tensor::from_f32(node.ty.shape.clone(), picked)?);
            } else if node.op != Op::Input {
                let mut reused = reusable.and_then(|first| values[first.index()].take());
                let inputs = node.inputs.iter().map(|&input| match reused.take() {
                    Some(first) => Cow::Owned(first),
                    None => Cow::Borrowed(live(&self.constants, values, input)),
                });
                values[id.index()] = Some(evaluate_with(node, inputs.collect(), self.precision)?);
            }
            dying.iter().for_each(|&index| values[index] = None);
            Ok(())
        };
        let outcomes: Vec<Result<(), Error>> = self.sets.par_iter_mut().map(compute).collect();
        for (set, (values, outcome)) in self.sets.iter_mut().zip(outcomes).enumerate() {
            outcome?;
            (self.observe)(id, set, live(&self.constants, values, id))?;
            values[id.index()].take_if(|_| self.reads_left[id.index()] == 0);
        }
        dying.iter().for_each(|&index| self.constants[index] = None);
        Ok(())
    }

    fn load(&mut self, id: NodeId) -> Result<(), Error> {
        if let (Some(constant), slot @ None) =
            (self.graph[id].constant(), &mut self.constants[id.index()])
        {
            (self.observe)(id, 0, slot.insert(constant.load()?))?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<Vec<Tensor>>, Error> {
        let mut results = vec![Vec::new(); self.sets.len()];
        for &id in self.graph.outputs() {
            self.load(id)?;
            self.reads_left[id.index()] -= 1;
            let is_last = self.reads_left[id.index()] == 0;
            for (outputs, values) in results.iter_mut().zip(&mut self.sets) {
                let owned = values[id.index()].take_if(|_| is_last);
                outputs.push(owned.unwrap_or_else(|| live(&self.constants, values, id).clone()));
            }
        }
        Ok(results)
    }
}

fn live<'a>(constants: &'a [Option<Arc<Tensor>>], values: &'a Values, id: NodeId) -> &'a Tensor {
    let value = values[id.index()]
        .as_ref()
        .or(constants[id.index()].as_deref());
    value.expect("a value is kept until its last read")
}
