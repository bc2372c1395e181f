//! Runs a plan in memory that was set aside when it was loaded.

use std::ops::Range;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use ptero_runtime::{Hints, OperatorLog};

use crate::Aligned;
use crate::Error;
use crate::code::Code;
use crate::ops::attention::{Attention, Inputs};
use crate::ops::linear::MAX_PROJECTIONS;
use crate::ops::{Context, Local, copy, elementwise};
use crate::plan::{Kernel, Place, Plan, Step};
use crate::pool::Pool;
use crate::simd::Cpu;
use crate::simd::prefetch::{PREFETCH_DISTANCE, prefetch};

/// The most working memory of one delegate with one thread.
const MAX_WORKING_BYTES: u64 = 4 << 30;

/// The buffers that one call writes.
pub trait Outputs {
    fn output(&mut self, index: usize) -> &mut [u8];
}

pub struct Machine {
    cpu: Cpu,
    steps: Vec<Step>,
    slots: Vec<Aligned>,
    shared: Aligned,
    locals: Vec<Local>,
}

/// What one call reads besides its buffers.
pub struct Setting<'a> {
    pub pool: &'a Pool,
    pub constants: &'a [u8],
    pub hints: &'a Hints,
}

impl Machine {
    pub fn new(plan: Plan, cpu: Cpu, threads: usize) -> Result<Machine, Error> {
        let sizes = plan.slots.iter().chain([&plan.needs.shared]);
        let bytes = sizes.fold(plan.needs.local(), |sum, &size| {
            sum.saturating_add(size as u64)
        });
        if bytes > MAX_WORKING_BYTES {
            let limit = MAX_WORKING_BYTES;
            return Err(Error::TooLarge { bytes, limit });
        }
        Ok(Machine {
            cpu,
            slots: plan
                .slots
                .into_iter()
                .map(Aligned::new)
                .collect::<Result<_, _>>()?,
            shared: Aligned::new(plan.needs.shared)?,
            locals: (0..threads)
                .map(|_| Local::new(&plan.needs))
                .collect::<Result<_, _>>()?,
            steps: plan.steps,
        })
    }

    /// Each input and output must be aligned, and at least as long as its tensor.
    pub fn run<'a>(
        &mut self,
        setting: &Setting<'a>,
        input: impl Fn(usize) -> &'a [u8],
        outputs: &mut impl Outputs,
        mut log: Option<OperatorLog>,
    ) -> Result<(), Error> {
        let mut context = Context {
            cpu: self.cpu,
            crew: setting.pool.crew(),
            shared: &mut self.shared,
            locals: &mut self.locals,
        };
        for (index, step) in self.steps.iter().enumerate() {
            prefetch_steps(&self.steps[index..], setting.constants);
            let start = log.is_some().then(Instant::now);
            context.crew.upcoming = step.upcoming.clone().map(|range| &setting.constants[range]);
            // The slots that the step writes leave the list, so that the others can be read.
            let mut written: [Aligned; MAX_PROJECTIONS] = Default::default();
            swap_outputs(step, &mut self.slots, &mut written);
            let mut targets: [&mut [u8]; MAX_PROJECTIONS] = Default::default();
            if let Place::Output(index) = step.outputs[0].place {
                targets[0] = &mut outputs.output(index)[..step.outputs[0].bytes];
            } else {
                for ((target, slot), tensor) in
                    targets.iter_mut().zip(&mut written).zip(&step.outputs)
                {
                    *target = slot.get_mut(tensor.bytes);
                }
            }
            let operand = |index: usize| match step.inputs.get(index) {
                Some(tensor) if tensor.bytes > 0 => match tensor.place {
                    Place::Input(index) => &input(index)[..tensor.bytes],
                    Place::Constant { offset } => &setting.constants[offset..][..tensor.bytes],
                    Place::Slot(slot) => self.slots[slot].get(tensor.bytes),
                    Place::Nowhere | Place::Output(_) => unreachable!("no step reads an output"),
                },
                _ => cast_slice::<u32, u8>(&[]),
            };
            let result = run_step(&mut context, step, setting.hints, operand, targets);
            swap_outputs(step, &mut self.slots, &mut written);
            result?;
            if let Some((log, start)) = log.as_mut().zip(start) {
                log.record(step.kernel.name(), start.elapsed());
            }
        }
        Ok(())
    }
}

/// The weights have pushed the plan out of the caches since the last call.
fn prefetch_steps(steps: &[Step], constants: &[u8]) {
    prefetch(&steps[steps.len().min(7) - 1..][..1]);
    if let Some(step) = steps.get(4) {
        prefetch(&step.inputs);
        prefetch(&step.outputs);
    }
    for input in steps.get(2).into_iter().flat_map(|step| &step.inputs) {
        if let (Place::Constant { offset }, ..=PREFETCH_DISTANCE) = (input.place, input.bytes) {
            prefetch(&constants[offset..][..input.bytes]);
        }
    }
}

fn swap_outputs(step: &Step, slots: &mut [Aligned], written: &mut [Aligned]) {
    for (tensor, written) in step.outputs.iter().zip(written) {
        if let Place::Slot(slot) = tensor.place {
            std::mem::swap(&mut slots[slot], written);
        }
    }
}

fn run_step<'a>(
    context: &mut Context,
    step: &Step,
    hints: &Hints,
    operand: impl Fn(usize) -> &'a [u8],
    outputs: [&mut [u8]; MAX_PROJECTIONS],
) -> Result<(), Error> {
    let span = |len: usize| step.rows.span(hints, len);
    let codes = |index: usize| cast_slice::<u8, u16>(operand(index));
    let bytes = span(outputs[0].len());
    if bytes.is_empty() {
        return Ok(());
    }
    let elements = |size: usize| bytes.start / size..bytes.end / size;
    let out = &mut *outputs[0];
    match &step.kernel {
        Kernel::Linear(linear) => {
            let weights = std::array::from_fn(|index| operand(1 + index));
            let outputs = outputs.map(|out| {
                if out.is_empty() {
                    &mut []
                } else {
                    cast_slice_mut(out)
                }
            });
            let biases = std::array::from_fn(|index| codes(1 + MAX_PROJECTIONS + index));
            let rows = span(linear.rows);
            linear.run(context, codes(0), weights, biases, outputs, rows);
        }
        Kernel::Attention(attention) => {
            let run = match (
                attention.scores.right.is_wide(),
                attention.mixing.right.is_wide(),
            ) {
                (false, false) => attend::<u8, u8>,
                (false, true) => attend::<u8, u16>,
                (true, false) => attend::<u16, u8>,
                (true, true) => attend::<u16, u16>,
            };
            run(
                context,
                attention,
                std::array::from_fn(&operand),
                out,
                span(attention.tokens),
            );
        }
        Kernel::MatMul(matmul) if matmul.factors.right.is_wide() => {
            matmul.run(context, codes(0), codes(1), cast_slice_mut(out));
        }
        Kernel::MatMul(matmul) => matmul.run(context, codes(0), operand(1), cast_slice_mut(out)),
        Kernel::Binary(op) => op.run(
            context,
            [codes(0), codes(1)],
            cast_slice_mut(out),
            elements(2),
        ),
        Kernel::RmsNorm(op) => op.run(
            context,
            [codes(0), codes(1)],
            cast_slice_mut(out),
            elements(2),
        ),
        Kernel::LayerNorm(op) => op.run(
            context,
            [0, 1, 2].map(codes),
            cast_slice_mut(out),
            elements(2),
        ),
        Kernel::Reduce(op) => op.run(context, codes(0), cast_slice_mut(out), elements(2)),
        Kernel::GroupedConv(op) => op.run(context, codes(0), operand(1), cast_slice_mut(out)),
        Kernel::Pad(op) => op.run(context, operand(0), out),
        Kernel::Sigmoid(op) => op.run(context, codes(0), cast_slice_mut(out), elements(2)),
        Kernel::LookUp => elementwise::look_up(
            context,
            [codes(0), codes(1)],
            cast_slice_mut(out),
            elements(2),
        ),
        Kernel::Softmax(op) => op.run(context, codes(0), cast_slice_mut(out), elements(2)),
        Kernel::Convert(op) => op.run(context, operand(0), out, elements(op.to.size())),
        Kernel::Unfold { windows, zero } => {
            windows.unfold(context, codes(0), *zero, cast_slice_mut(out))
        }
        Kernel::MaxPool(windows) => windows.max(context, codes(0), cast_slice_mut(out)),
        Kernel::AveragePool(windows, encodings) => {
            windows.average(context, codes(0), *encodings, cast_slice_mut(out));
        }
        Kernel::Gather { row_bytes } => {
            let indices = &cast_slice(operand(1))[elements(*row_bytes)];
            copy::gather(operand(0), *row_bytes, indices, &mut out[bytes])?;
        }
        Kernel::GatherCodes { row_bytes, layouts } => {
            let indices = &cast_slice(operand(0))[elements(*row_bytes)];
            let weight = |index| operand(1 + index);
            copy::gather_codes(layouts, weight, *row_bytes, indices, &mut out[bytes])?;
        }
        Kernel::Rearrange { copy, element_size } => match element_size {
            1 => copy.run(context, operand(0), out, bytes),
            2 => copy.run(context, codes(0), cast_slice_mut(out), elements(2)),
            _ => copy.run::<u32>(
                context,
                cast_slice(operand(0)),
                cast_slice_mut(out),
                elements(4),
            ),
        },
        Kernel::Concat(concat) => concat.run(context, operand, out),
        Kernel::Copy => out[bytes.clone()].copy_from_slice(&operand(0)[bytes]),
    }
    Ok(())
}

fn attend<K: Code, V: Code>(
    context: &mut Context,
    attention: &Attention,
    [
        queries,
        mask,
        cached_keys,
        keys,
        cached_values,
        values,
        cap_table,
    ]: [&[u8]; 7],
    out: &mut [u8],
    tokens: Range<usize>,
) {
    let inputs = Inputs::<K, V> {
        queries: cast_slice(queries),
        keys: [cached_keys, keys].map(cast_slice),
        values: [cached_values, values].map(cast_slice),
        mask: cast_slice(mask),
        cap_table: cast_slice(cap_table),
    };
    attention.run(context, &inputs, cast_slice_mut(out), tokens);
}
