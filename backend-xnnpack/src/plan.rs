//! Turns a graph into steps: checks it, packs its weights, and gives each tensor its place.

use std::sync::Arc;

use ptero_runtime::{Bytes, DelegateRequest, ScalarType};

use crate::Error;
use crate::graph::{Data, Graph, Home, Kind, Node, Op, Scales, Unary, Value};
use crate::packed::{Matrix, Packer, Source};
use crate::shape::Shape;

/// Where a tensor of floats is during a call.
pub enum Place {
    /// An argument, counted among the inputs.
    Input(usize),
    /// An argument, counted among the outputs.
    Output(usize),
    Constant(Bytes),
    /// A buffer of the workspace.
    Slot(usize),
    /// Packed weights, the rounded form of another value, or a value that nothing writes.
    Nowhere,
}

/// A value that is an argument of the call.
pub struct Binding {
    pub value: usize,
    pub argument: usize,
    /// The argument's shape in the program.
    pub declared: Shape,
    /// Its shape in the graph, if that is only another arrangement of the same elements: a number
    /// is `[1]` there, and channels may come last.
    pub rearranged: Option<Shape>,
}

pub struct Step {
    /// If the step has packed weights, its first input is the tensor that gets rounded.
    pub node: Node,
    pub weights: Option<Arc<Matrix>>,
    /// Whether it gives the method's logits and nothing reads them, so that rows can be skipped.
    pub gives_logits: bool,
}

pub struct Plan {
    pub places: Vec<Place>,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    /// The arguments before the first output.
    pub input_count: usize,
    pub steps: Vec<Step>,
    pub slots: usize,
}

impl Plan {
    pub fn new(graph: &Graph, request: &DelegateRequest, packer: &Packer) -> Result<Self, Error> {
        let outputs = graph.values.iter().filter_map(|value| match value.home {
            Home::Output(argument) => Some(argument),
            _ => None,
        });
        let mut plan = Self {
            places: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            input_count: outputs.min().unwrap_or(request.arguments.len()),
            steps: Vec::new(),
            slots: 0,
        };
        for (index, value) in graph.values.iter().enumerate() {
            let place = plan.place(index, value, request)?;
            plan.places.push(place);
        }
        plan.add_steps(graph, request, packer)?;
        plan.assign_slots(request.logits_argument);
        Ok(plan)
    }

    fn place(
        &mut self,
        index: usize,
        value: &Value,
        request: &DelegateRequest,
    ) -> Result<Place, Error> {
        Ok(match (value.home, value.kind) {
            (Home::Input(argument), Kind::Float) if argument < self.input_count => {
                self.inputs.push(bind(index, value, argument, request)?);
                Place::Input(argument)
            }
            (Home::Output(argument), Kind::Float) => {
                self.outputs.push(bind(index, value, argument, request)?);
                Place::Output(argument - self.input_count)
            }
            (Home::Constant(data), Kind::Float) => {
                let bytes = resolve(data, value.shape.count().saturating_mul(4), request)?;
                if bytemuck::try_cast_slice::<u8, f32>(&bytes).is_err() {
                    return Err(Error::damaged("a constant is not aligned"));
                }
                Place::Constant(bytes)
            }
            (Home::Constant(_), Kind::Weights { .. })
            | (Home::Internal, Kind::Float | Kind::Rounded) => Place::Nowhere,
            _ => {
                return Err(Error::damaged(format!(
                    "value {index} cannot be where it is"
                )));
            }
        })
    }

    fn add_steps(
        &mut self,
        graph: &Graph,
        request: &DelegateRequest,
        packer: &Packer,
    ) -> Result<(), Error> {
        let is_given = |place: &Place| matches!(place, Place::Input(_) | Place::Constant(_));
        let mut is_ready: Vec<bool> = self.places.iter().map(is_given).collect();
        let mut rounded_from = vec![None; graph.values.len()];
        for (position, node) in graph.nodes.iter().enumerate() {
            let misfit = || Error::damaged(format!("node {position} cannot take its operands"));
            let mut node = node.clone();
            let mut weights = None;
            if let (Op::Linear { .. }, Some(source)) = (node.op, rounded_from[node.inputs[0]]) {
                let matrix = weight_source(&graph.values[node.inputs[1]], request)?;
                weights = Some(packer.pack(matrix.ok_or_else(misfit)?)?);
                node.inputs[0] = source;
            }
            let is_packed = |at: usize| at == 1 && weights.is_some();
            let mut operands = node.inputs.iter().enumerate();
            if !operands.all(|(at, &input)| is_ready[input] || is_packed(at)) {
                return Err(misfit());
            }
            match (graph.values[node.output].kind, node.op) {
                (Kind::Rounded, Op::Unary(Unary::Copy)) if node.clamp.is_none() => {
                    rounded_from[node.output] = Some(node.inputs[0]);
                }
                (Kind::Float, _) if !is_ready[node.output] => {
                    is_ready[node.output] = true;
                    self.steps.push(Step {
                        node,
                        weights,
                        gives_logits: false,
                    });
                }
                _ => {
                    return Err(Error::damaged(format!(
                        "node {position} cannot write its result"
                    )));
                }
            }
        }
        let mut is_written = vec![false; request.arguments.len()];
        for output in &self.outputs {
            is_written[output.argument] = is_ready[output.value];
        }
        match (self.input_count..is_written.len()).find(|&argument| !is_written[argument]) {
            Some(argument) => Err(Error::damaged(format!(
                "nothing writes argument {argument}"
            ))),
            None => Ok(()),
        }
    }

    /// A slot is used again once nothing reads its tensor any more.
    fn assign_slots(&mut self, logits_argument: Option<usize>) {
        let mut last_reader = vec![None; self.places.len()];
        for (position, step) in self.steps.iter().enumerate() {
            for &input in &step.node.inputs {
                last_reader[input] = Some(position);
            }
        }
        let mut free = Vec::new();
        for (position, step) in self.steps.iter_mut().enumerate() {
            let output = step.node.output;
            if let Place::Output(index) = self.places[output] {
                step.gives_logits = logits_argument == Some(self.input_count + index)
                    && last_reader[output].is_none();
            } else {
                let slot = free.pop().unwrap_or(self.slots);
                self.slots = self.slots.max(slot + 1);
                self.places[output] = Place::Slot(slot);
            }
            for &input in &step.node.inputs {
                if let Place::Slot(slot) = self.places[input]
                    && last_reader[input]
                        .take_if(|last| *last == position)
                        .is_some()
                {
                    free.push(slot);
                }
            }
        }
    }
}

fn bind(
    index: usize,
    value: &Value,
    argument: usize,
    request: &DelegateRequest,
) -> Result<Binding, Error> {
    let info = request
        .arguments
        .get(argument)
        .filter(|info| info.scalar_type == ScalarType::F32);
    let declared = info.and_then(|info| Shape::new(info.shape.iter().copied()));
    let declared = declared.ok_or_else(|| {
        Error::damaged(format!(
            "argument {argument} is not the f32 tensor that it needs"
        ))
    })?;
    let is_rearranged = *declared != *value.shape && declared.count() == value.shape.count();
    Ok(Binding {
        value: index,
        argument,
        declared,
        rearranged: is_rearranged.then_some(value.shape),
    })
}

/// The first `len` bytes of a constant.
fn resolve(data: Data, len: usize, request: &DelegateRequest) -> Result<Bytes, Error> {
    let whole = match data {
        Data::Named(key) => Some(request.program.required_data(key)?),
        Data::Inline(bytes) => {
            let start = bytes
                .as_ptr()
                .addr()
                .checked_sub(request.blob.as_ptr().addr());
            start.and_then(|start| request.blob.slice(start..start + bytes.len()))
        }
    };
    (whole.and_then(|whole| whole.slice(0..len)))
        .ok_or_else(|| Error::damaged(format!("a constant of {len} bytes has fewer")))
}

/// `None` unless the value is a matrix of quantized weights.
fn weight_source(value: &Value, request: &DelegateRequest) -> Result<Option<Source>, Error> {
    let (
        Kind::Weights {
            bits,
            group,
            scales,
        },
        Home::Constant(data),
        &[columns @ (1..), depth @ (1..)],
    ) = (value.kind, value.home, &*value.shape)
    else {
        return Ok(None);
    };
    if !depth.is_multiple_of(group.unwrap_or(depth)) {
        return Ok(None);
    }
    let codes = resolve(data, columns.saturating_mul(bits.row_bytes(depth)), request)?;
    let (data, is_bf16) = match scales {
        Scales::Inline(bytes) => (Data::Inline(bytes), false),
        Scales::Stored(data) => (data, group.is_some()),
    };
    let count = columns * (depth / group.unwrap_or(depth));
    let scales = resolve(data, count * if is_bf16 { 2 } else { 4 }, request)?;
    Ok(Some(Source {
        bits,
        columns,
        depth,
        group,
        codes,
        scales,
        is_bf16,
    }))
}
