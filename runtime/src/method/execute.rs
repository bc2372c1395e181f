//! One call of a method.

use ptero_program_schema::{Instruction, ScalarType};

use super::{Loaded, Method, first_output_among};
use crate::kernels::{Frame, element};
use crate::memory::{Place, Session};
use crate::profile::Timer;
use crate::shapes::{ShapeTable, check_shape};
use crate::values::{Scalar, Slot, Values};
use crate::{Call, Delegate, Error, EventKind, Hints, OperatorLog, Shapes, TensorInfo};

/// Loops come from `map` and `scan` over one dimension, so no real one is this long.
const MAX_BACKWARD_JUMPS: usize = 1 << 16;

/// A call that is being put together; see [`Method::bind`].
///
/// - Every input needs a buffer. So does every output that the file leaves unplanned; delegates
///   and operators use those buffers in place. Planned inputs and outputs are copied, and a
///   planned output that is not wanted can be left out.
/// - A buffer has the declared length. If only delegates touch it, it may be shorter, because old
///   files declare `f32` where the bytes are `u8` or `u16`; the delegates then check it.
/// - A dynamic input can have a smaller shape, and then a buffer of that shape's length.
#[must_use = "nothing happens until `run` is called"]
pub struct Execution<'a> {
    loaded: &'a Loaded,
    delegates: &'a mut [Box<dyn Delegate>],
    session: Session<'a>,
    slots: &'a mut [Slot],
    shapes: &'a mut ShapeTable,
    bound: &'a mut [Option<usize>],
}

impl<'a> Execution<'a> {
    pub(super) fn new(method: &'a mut Method) -> Self {
        let Method {
            loaded,
            delegates,
            memory,
            slots,
            shapes,
            bound,
        } = method;
        slots.copy_from_slice(&loaded.initial_slots);
        bound.fill(None);
        Self {
            loaded,
            delegates,
            session: memory.session(),
            slots,
            shapes,
            bound,
        }
    }

    /// Gives the input at `index` its bytes.
    pub fn set_input(&mut self, index: usize, bytes: &'a [u8]) -> Result<(), Error> {
        let loaded = self.loaded;
        self.check(
            "input",
            &loaded.plan().inputs,
            &loaded.meta.inputs,
            index,
            bytes.len(),
        )?;
        let value = loaded.plan().inputs[index];
        if let Slot::Scalar(scalar) = &mut self.slots[value] {
            *scalar = element::load(loaded.meta.inputs[index].scalar_type, bytes, 0);
        }
        if let Some(tensor) = loaded.plan().tensor(value) {
            self.shapes.set(value, &tensor.shape);
        }
        self.bound[index] = Some(bytes.len());
        self.session.bind(index, bytes);
        Ok(())
    }

    /// Gives the tensor at input `index` a shape for this call, and its bytes.
    pub fn set_shaped_input(
        &mut self,
        index: usize,
        shape: &[usize],
        bytes: &'a [u8],
    ) -> Result<(), Error> {
        let plan = self.loaded.plan();
        let value = plan.inputs.get(index);
        let Some((&value, tensor)) = value.and_then(|value| Some((value, plan.tensor(*value)?)))
        else {
            return Err(self.misbound(format!("it has no tensor at input {index}")));
        };
        check_shape(tensor, shape)
            .map_err(|problem| self.misbound(format!("input {index}: {problem}")))?;
        let len = shape.iter().product::<usize>() * tensor.scalar_type.size();
        if bytes.len() != len {
            return Err(self.misbound(format!(
                "input {index} takes {len} bytes as {shape:?}, but its buffer has {}",
                bytes.len()
            )));
        }
        self.shapes.set(value, shape);
        self.bound[index] = Some(len);
        self.session.bind(index, bytes);
        Ok(())
    }

    /// Says where the output at `index` goes.
    pub fn set_output(&mut self, index: usize, bytes: &'a mut [u8]) -> Result<(), Error> {
        let loaded = self.loaded;
        self.check(
            "output",
            &loaded.plan().outputs,
            &loaded.meta.outputs,
            index,
            bytes.len(),
        )?;
        let source = loaded.meta.inputs.len() + index;
        self.bound[source] = Some(bytes.len());
        self.session.bind_mut(source, bytes);
        Ok(())
    }

    /// Runs the method. Allocates nothing, unless it fails or is being profiled.
    ///
    /// It fails if the program's file has been changed in place, before or during the call.
    pub fn run(self, hints: &Hints) -> Result<(), Error> {
        let program = &self.loaded.program;
        let revision = program.revision()?;
        let outcome = self.run_instructions(hints);
        program.check_unchanged(revision)?;
        outcome
    }

    fn run_instructions(mut self, hints: &Hints) -> Result<(), Error> {
        let plan = self.loaded.plan();
        let timer = self.timer(None);
        self.take_inputs()?;
        let (mut position, mut backward_jumps) = (0, 0);
        let wants_none = hints.wanted_rows.as_ref().is_some_and(|it| it.is_empty());
        let instructions = match wants_none && hints.keeps_no_state {
            true => &plan.instructions[..self.loaded.tail_start],
            false => &plan.instructions,
        };
        while let Some(instruction) = instructions.get(position) {
            let next = self.step(position, instruction, hints)?;
            backward_jumps += usize::from(next <= position);
            if backward_jumps > MAX_BACKWARD_JUMPS {
                let problem = format!(
                    "it loops over {MAX_BACKWARD_JUMPS} times, so the file is probably damaged"
                );
                return Err(self.failed(position, "jump", problem));
            }
            position = next;
        }
        self.give_outputs(hints)?;
        if let Some(timer) = timer {
            timer.stop(EventKind::Method, &plan.name);
        }
        Ok(())
    }

    fn check(
        &self,
        role: &str,
        values: &[usize],
        infos: &[TensorInfo],
        index: usize,
        len: usize,
    ) -> Result<(), Error> {
        let Some(info) = infos.get(index) else {
            return Err(self.misbound(format!(
                "{role} {index} was given, but it has {} {role}s",
                infos.len()
            )));
        };
        let declared = info.byte_len();
        if len == declared || (len < declared && self.loaded.delegates_only[values[index]]) {
            return Ok(());
        }
        Err(self.misbound(format!(
            "{role} {index} is {info} and takes {declared} bytes, but its buffer has {len}"
        )))
    }

    fn take_inputs(&mut self) -> Result<(), Error> {
        let plan = self.loaded.plan();
        for (source, &value) in plan.inputs.iter().chain(&plan.outputs).enumerate() {
            let place = self.loaded.places[value];
            let in_place = place.is_some_and(|place| place.source == source);
            match (
                source.checked_sub(plan.inputs.len()),
                self.bound[source],
                place,
            ) {
                (None, None, _) => {
                    return Err(self.misbound(format!("input {source} was not given")));
                }
                (Some(output), None, _) if in_place => {
                    return Err(self.misbound(format!("output {output} needs a buffer")));
                }
                (None, Some(len), Some(place)) if !in_place => {
                    (self.session.copy(Place::whole(source, len), place))
                        .map_err(|conflict| self.misbound(format!("input {source}: {conflict}")))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn give_outputs(&mut self, hints: &Hints) -> Result<(), Error> {
        let plan = self.loaded.plan();
        for (index, (&value, info)) in plan
            .outputs
            .iter()
            .zip(&self.loaded.meta.outputs)
            .enumerate()
        {
            let source = plan.inputs.len() + index;
            let Some(len) = self.bound[source] else {
                continue;
            };
            let (values, target) = (self.values(), Place::whole(source, len));
            let given = match (values.scalar(value), values.tensor(value)) {
                (Some(scalar), _)
                    if len == info.scalar_type.size() && element::is_numeric(info.scalar_type) =>
                {
                    let written = self.session.write(target);
                    written.map(|(bytes, _)| element::store(info.scalar_type, bytes, 0, scalar))
                }
                (_, Some(tensor)) if tensor.place.source != source => {
                    let mut bytes = 0..tensor.byte_len();
                    // The logits of a whole prompt can take hundreds of megabytes.
                    if let (0, true, Some(rows)) =
                        (index, tensor.declared.dynamic, &hints.wanted_rows)
                    {
                        let row = tensor.shape.last().unwrap_or(&1) * info.scalar_type.size();
                        let at = |index: usize| index.saturating_mul(row).min(bytes.end);
                        bytes = at(rows.start)..at(rows.end);
                    }
                    self.session
                        .copy(tensor.place.part(&bytes), target.part(&bytes))
                }
                _ => Ok(()),
            };
            given.map_err(|conflict| self.misbound(format!("output {index}: {conflict}")))?;
        }
        Ok(())
    }

    /// Runs one instruction, and returns the position of the next.
    fn step(
        &mut self,
        position: usize,
        instruction: &Instruction,
        hints: &Hints,
    ) -> Result<usize, Error> {
        match *instruction {
            Instruction::KernelCall { operator, ref args } => {
                self.call_kernel(position, operator, args)?
            }
            Instruction::DelegateCall { delegate, ref args } => {
                self.call_delegate(position, delegate, args, hints)?;
            }
            Instruction::Move { from, to } => self.slots[to] = self.slots[from],
            Instruction::JumpFalse {
                condition,
                destination,
            } => {
                let holds = self.holds(condition);
                if !holds.ok_or_else(|| {
                    self.failed(position, "jump", "its condition is not boolean".into())
                })? {
                    return Ok(destination);
                }
            }
            // All memory is planned or the caller's, so there is nothing to give back.
            Instruction::Free { .. } => {}
            _ => return Err(self.failed(position, "unknown", "this runtime cannot run it".into())),
        }
        Ok(position + 1)
    }

    fn holds(&self, condition: usize) -> Option<bool> {
        if let Some(Scalar::Bool(holds)) = self.values().scalar(condition) {
            return Some(holds);
        }
        let tensor = self.values().tensor(condition)?;
        let place = tensor.place.part(&(0..tensor.byte_len()));
        let bytes = self.session.reader().read(place).ok()?;
        (tensor.declared.scalar_type == ScalarType::Bool).then(|| !bytes.contains(&0))
    }

    fn call_kernel(
        &mut self,
        position: usize,
        operator: usize,
        args: &[usize],
    ) -> Result<(), Error> {
        let loaded = self.loaded;
        let (kernel, timer) = (loaded.kernels[operator], self.timer(Some(position)));
        let mut frame = Frame {
            declared: &loaded.plan().values,
            places: &loaded.places,
            slots: self.slots,
            shapes: self.shapes,
            tools: &loaded.tools,
        };
        let result = kernel.call(&mut frame, &mut self.session, args);
        result.map_err(|problem| self.failed(position, kernel.name, problem))?;
        if let Some(timer) = timer {
            timer.stop(EventKind::Kernel, kernel.name);
        }
        Ok(())
    }

    fn call_delegate(
        &mut self,
        position: usize,
        delegate: usize,
        args: &[usize],
        hints: &Hints,
    ) -> Result<(), Error> {
        let loaded = self.loaded;
        let (plan, timer) = (loaded.plan(), self.timer(Some(position)));
        let backend = &plan.delegates[delegate].id;
        let values = Values {
            declared: &plan.values,
            places: &loaded.places,
            slots: self.slots,
            shapes: self.shapes,
        };
        let places = args.iter().map(|&arg| Some(values.tensor(arg)?.place));
        let call = Call {
            arguments: self.session.arguments(places),
            shapes: Shapes {
                table: self.shapes,
                declared: &plan.values,
                slots: self.slots,
                args,
            },
            hints,
            logits_argument: first_output_among(plan, args),
            operator_log: timer.map(OperatorLog),
        };
        (self.delegates[delegate].execute(call)).map_err(|cause| Error::Backend {
            method: plan.name.clone(),
            backend: backend.clone(),
            cause,
        })?;
        if let Some(timer) = timer {
            timer.stop(EventKind::Delegate, backend);
        }
        Ok(())
    }

    fn values(&self) -> Values<'_> {
        Values {
            declared: &self.loaded.plan().values,
            places: &self.loaded.places,
            slots: self.slots,
            shapes: self.shapes,
        }
    }

    fn timer(&self, instruction: Option<usize>) -> Option<Timer<'a>> {
        let loaded = self.loaded;
        Some(
            loaded
                .profiler
                .as_ref()?
                .start(&loaded.meta.name, instruction),
        )
    }

    fn misbound(&self, problem: String) -> Error {
        Error::Binding {
            method: self.loaded.meta.name.clone(),
            problem,
        }
    }

    fn failed(&self, instruction: usize, name: &str, problem: String) -> Error {
        Error::Instruction {
            method: self.loaded.meta.name.clone(),
            instruction,
            name: name.into(),
            problem,
        }
    }
}
