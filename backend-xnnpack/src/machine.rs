//! Runs a plan. Shapes are worked out anew in each call, from those of the inputs.

use std::ops::Range;

use bytemuck::Zeroable;
use ptero_cpu::Processor;
use ptero_runtime::{BackendError, Call, Inputs, OtherOutputs};

use crate::Error;
use crate::graph::{Bits, MAX_INPUTS};
use crate::ops::{self, Tensor};
use crate::packed::Block;
use crate::plan::{Place, Plan, Step};
use crate::shape::Shape;

/// Memory for the tensors within a delegate. All of a backend's delegates take turns on one.
#[derive(Default)]
pub struct Workspace {
    slots: Vec<Vec<f32>>,
    /// The rounded input of a linear layer.
    staged: Vec<Block>,
}

/// The system commits a large buffer only as it is touched.
fn grow<T: Zeroable>(buffer: &mut Vec<T>, len: usize) -> Result<(), Error> {
    if buffer.len() < len {
        let bytes = len as u64 * size_of::<T>() as u64;
        let grown = bytemuck::try_zeroed_vec(len);
        *buffer = grown.map_err(|()| ptero_cpu::Error::OutOfMemory { bytes })?;
    }
    Ok(())
}

pub struct Machine {
    plan: Plan,
    /// Of each value, in the last call.
    shapes: Vec<Shape>,
    /// The floats that each slot held in the last call.
    slot_lens: Vec<usize>,
    memory_limit: u64,
}

impl Machine {
    /// Checks the shapes, and makes room for the largest, so that a call allocates nothing.
    pub fn new(
        plan: Plan,
        examples: Vec<Shape>,
        memory_limit: u64,
        workspace: &mut Workspace,
    ) -> Result<Self, Error> {
        let mut machine = Self {
            slot_lens: vec![0; plan.slots],
            plan,
            shapes: examples.clone(),
            memory_limit,
        };
        for input in &machine.plan.inputs {
            machine.shapes[input.value] = input.rearranged.unwrap_or(input.declared);
        }
        // The bounds of two dynamic inputs need not agree, but the graph's examples do.
        if machine.infer_shapes().is_err() {
            machine.shapes = examples;
            machine.infer_shapes().map_err(Error::Damaged)?;
        }
        machine.reserve(workspace)?;
        Ok(machine)
    }

    fn infer_shapes(&mut self) -> Result<(), String> {
        for Step { node, .. } in &self.plan.steps {
            let mut inputs = [Shape::default(); MAX_INPUTS];
            for (shape, &input) in inputs.iter_mut().zip(&node.inputs) {
                *shape = self.shapes[input];
            }
            let inputs = &inputs[..node.inputs.len()];
            let shape = ops::infer(&node.op, inputs);
            self.shapes[node.output] =
                shape.ok_or_else(|| format!("{:?} cannot take {inputs:?}", node.op))?;
        }
        Ok(())
    }

    fn reserve(&mut self, workspace: &mut Workspace) -> Result<(), Error> {
        self.slot_lens.fill(0);
        let mut blocks = 0;
        for Step { node, weights, .. } in &self.plan.steps {
            if let Place::Slot(slot) = self.plan.places[node.output] {
                self.slot_lens[slot] = self.slot_lens[slot].max(self.shapes[node.output].count());
            }
            if let Some(weights) = weights {
                blocks = blocks.max(weights.staged_len(self.shapes[node.inputs[0]].count()));
            }
        }
        let floats = self.slot_lens.iter().map(|&len| len as u64 * 4);
        let bytes = floats.fold(
            blocks as u64 * size_of::<Block>() as u64,
            u64::saturating_add,
        );
        if bytes > self.memory_limit {
            return Err(Error::TooLarge {
                bytes,
                limit: self.memory_limit,
            });
        }
        if workspace.slots.len() < self.slot_lens.len() {
            workspace.slots.resize_with(self.slot_lens.len(), Vec::new);
        }
        for (slot, &len) in workspace.slots.iter_mut().zip(&self.slot_lens) {
            grow(slot, len)?;
        }
        grow(&mut workspace.staged, blocks)
    }

    pub fn run(
        &mut self,
        mut call: Call<'_>,
        processor: &Processor,
        workspace: &mut Workspace,
    ) -> Result<(), BackendError> {
        for input in &self.plan.inputs {
            let given = Shape::new(call.shapes.get(input.argument).iter().copied());
            self.shapes[input.value] = match (given, input.rearranged) {
                (Some(given), None) => given,
                (Some(given), Some(shape)) if *given == *input.declared => shape,
                _ => {
                    return Err(Error::Arguments(format!(
                        "input {} cannot change its shape",
                        input.argument
                    ))
                    .into());
                }
            };
        }
        self.infer_shapes().map_err(Error::Arguments)?;
        for output in &self.plan.outputs {
            let shape = match (&self.shapes[output.value], &output.rearranged) {
                (shape, Some(rearranged)) if shape.count() == rearranged.count() => {
                    &output.declared
                }
                (shape, _) => shape,
            };
            call.shapes.set(output.argument, shape)?;
        }
        self.reserve(workspace)?;

        let (inputs, mut outputs) = call.arguments.split(self.plan.input_count)?;
        let mut staged_now = None;
        for step in &self.plan.steps {
            let len = self.shapes[step.node.output].count();
            let place = &self.plan.places[step.node.output];
            let mut taken = match *place {
                Place::Slot(slot) => std::mem::take(&mut workspace.slots[slot]),
                _ => Vec::new(),
            };
            let (output, others) = match *place {
                Place::Output(index) => {
                    let (bytes, others) = outputs.get_mut_and_others(index).ok_or_else(misfit)?;
                    let floats = bytes.get_mut(..len * 4).map(bytemuck::try_cast_slice_mut);
                    (floats.and_then(Result::ok).ok_or_else(misfit)?, others)
                }
                _ => (&mut taken[..len], outputs.as_others()),
            };
            let memory = Memory {
                inputs,
                outputs: others,
                slots: &workspace.slots,
            };
            let wanted = call.hints.wanted_rows.clone().filter(|_| step.gives_logits);
            let staged = (&mut workspace.staged[..], &mut staged_now);
            let result = self.run_step(step, &memory, output, wanted, staged, processor);
            if let Place::Slot(slot) = *place {
                workspace.slots[slot] = taken;
            }
            result?;
        }
        Ok(())
    }

    fn run_step(
        &self,
        Step { node, weights, .. }: &Step,
        memory: &Memory<'_>,
        output: &mut [f32],
        wanted: Option<Range<usize>>,
        (staged, staged_now): (&mut [Block], &mut Option<Staged>),
        processor: &Processor,
    ) -> Result<(), Error> {
        if output.is_empty() {
            return Ok(());
        }
        let mut inputs = [Tensor::default(); MAX_INPUTS];
        for (tensor, &value) in inputs.iter_mut().zip(&node.inputs) {
            let shape = self.shapes[value];
            let data = memory.floats(&self.plan.places[value], shape.count());
            *tensor = Tensor {
                shape,
                data: data.ok_or_else(misfit)?,
            };
        }
        let inputs = &inputs[..node.inputs.len()];
        let shape = self.shapes[node.output];
        let count = output.len() / shape.row_len();
        let rows = wanted.map_or(0..count, |rows| {
            rows.start.min(rows.end).min(count)..rows.end.min(count)
        });
        match weights {
            Some(weights) => {
                // The projections of attention all round the same tensor.
                let needed = Some((node.inputs[0], weights.bits(), rows.clone()));
                if *staged_now != needed {
                    weights.stage(processor, inputs[0].data, rows.clone(), staged);
                    *staged_now = needed;
                }
                let bias = inputs.get(2).map(|bias| bias.data);
                weights.multiply(processor, staged, bias, rows, output);
            }
            None => ops::run(processor, &node.op, inputs, rows, shape, output),
        }
        if let Some((least, greatest)) = node.clamp {
            output
                .iter_mut()
                .for_each(|x| *x = x.max(least).min(greatest));
        }
        Ok(())
    }
}

/// The value whose rows are staged, for which weights, and the rows.
type Staged = (usize, Bits, Range<usize>);

fn misfit() -> Error {
    Error::Arguments("a buffer is too short, or does not start at a multiple of 4".into())
}

/// All that a step may read.
struct Memory<'a> {
    inputs: Inputs<'a>,
    outputs: OtherOutputs<'a>,
    slots: &'a [Vec<f32>],
}

impl<'a> Memory<'a> {
    fn floats(&self, place: &'a Place, len: usize) -> Option<&'a [f32]> {
        let bytes = match *place {
            _ if len == 0 => return Some(&[]),
            Place::Nowhere => return Some(&[]),
            Place::Slot(slot) => return self.slots[slot].get(..len),
            Place::Input(index) => self.inputs.get(index)?,
            Place::Output(index) => self.outputs.get(index)?,
            Place::Constant(ref bytes) => bytes,
        };
        bytemuck::try_cast_slice(bytes.get(..len.checked_mul(4)?)?).ok()
    }
}
