//! Finds the activations that a model or a decomposition spells out. Their steps would each round,
//! and a cube has too wide a range for 16 bits.

use std::collections::HashMap;

use ptero_exir::{Builder, Composite, Element, Error, Graph, NodeId, Op, Tensor, execute};

use super::scalar;

const KNOWN: [Composite; 3] = [Composite::Gelu, Composite::GeluTanh, Composite::HardSwish];
/// The two forms of GELU are three times as far apart.
const TOLERANCE: f32 = 1.5e-4;

/// A value that is a function of each element of one other value.
struct Function {
    argument: NodeId,
    /// Its result for each of the [`probes`].
    results: Vec<f32>,
}

/// Close together near zero, and reaching beyond any activation.
fn probes() -> Vec<f32> {
    Vec::from_iter((-160..=160).map(|step| (step as f32 / 16.0).sinh()))
}

fn evaluate(op: &Op, operands: Vec<Vec<f32>>) -> Result<Vec<f32>, Error> {
    let mut builder = Builder::new("probe");
    let mut ids = Vec::new();
    let mut inputs = Vec::new();
    for (index, values) in operands.into_iter().enumerate() {
        ids.push(builder.input(&format!("x{index}"), Element::F32, &[values.len()])?);
        inputs.push(Tensor::from_f32([values.len()], values)?);
    }
    let result = builder.apply("y", op.clone(), &ids)?;
    Ok(execute(&builder.finish(&[result])?, inputs)?
        .remove(0)
        .into_real())
}

/// Replaces each run of element-wise steps that computes a known function with that function.
pub fn recognize_activations(graph: &Graph) -> Result<Graph, Error> {
    let probes = probes();
    let known = KNOWN.map(|it| evaluate(&Op::Composite(it), vec![probes.clone()]));
    let known = known.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut functions: HashMap<NodeId, Function> = HashMap::new();
    let mut new_ids = Vec::new();
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let mut found = None;
        if let Some(function) = function_of(graph, id, &functions, &probes)? {
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= TOLERANCE * b.abs().max(1.0);
            let agrees = |results: &Vec<f32>| function.results.iter().zip(results).all(is_close);
            found = known
                .iter()
                .position(agrees)
                .map(|at| (KNOWN[at], function.argument));
            functions.insert(id, function);
        }
        let new_id = match found {
            Some((composite, argument)) => builder.composite(
                &node.name,
                composite,
                new_ids[argument.index()],
                Element::F32,
            )?,
            None => builder.copy(node, inputs)?,
        };
        new_ids.push(new_id);
        Ok(new_id)
    })
}

fn function_of(
    graph: &Graph,
    id: NodeId,
    functions: &HashMap<NodeId, Function>,
    probes: &[f32],
) -> Result<Option<Function>, Error> {
    let node = &graph[id];
    if !node.op.is_elementwise() {
        return Ok(None);
    }
    let mut arguments = Vec::new();
    let mut operands = Vec::new();
    for &input in &node.inputs {
        if let Some(value) = scalar(graph, input) {
            operands.push(vec![value]);
            continue;
        }
        let function = functions.get(&input);
        arguments.push(function.map_or(input, |it| it.argument));
        operands.push(function.map_or(probes, |it| &it.results).to_vec());
    }
    arguments.dedup();
    match arguments[..] {
        [argument] if graph[argument].ty == node.ty => Ok(Some(Function {
            argument,
            results: evaluate(&node.op, operands)?,
        })),
        _ => Ok(None),
    }
}
