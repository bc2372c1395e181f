//! A loaded method.

mod execute;
mod load;
mod placement;
mod tail;

use std::fmt;

use ptero_program_schema::{ExecutionPlan, Instruction, Program, ScalarType};

pub use self::execute::Execution;
pub use self::load::LoadOptions;
use crate::kernels::{Kernel, Tools};
use crate::memory::{Memory, Place};
use crate::shapes::ShapeTable;
use crate::values::Slot;
use crate::{
    Backend, Delegate, Error, Hints, MethodMeta, OwnedTensor, Profiler, Quantization, TensorInfo,
};

/// A method with its delegates and its memory, ready to run.
///
/// It keeps its program alive. State that the method changes lasts from one call to the next.
pub struct Method {
    // Before `memory`, so that delegates let go of the arenas before those are freed.
    delegates: Vec<Box<dyn Delegate>>,
    memory: Memory,
    loaded: Loaded,
    slots: Vec<Slot>,
    shapes: ShapeTable,
    /// The length of the buffer bound to each input, then each output.
    bound: Vec<Option<usize>>,
}

/// The parts of a method that no call changes.
struct Loaded {
    program: Program,
    plan_index: usize,
    meta: MethodMeta,
    /// For each of the plan's operators.
    kernels: Vec<&'static Kernel>,
    /// For each of the plan's values.
    places: Vec<Option<Place>>,
    initial_slots: Vec<Slot>,
    /// For each of the plan's values: whether delegates use it and nothing else does.
    delegates_only: Vec<bool>,
    /// The first of the last instructions, which only the first output needs.
    tail_start: usize,
    profiler: Option<Profiler>,
    tools: Tools,
}

impl Loaded {
    fn plan(&self) -> &ExecutionPlan {
        &self.program.methods()[self.plan_index]
    }
}

impl Method {
    /// Loads a method, giving each of its delegates to the backend that has its id.
    pub fn load(program: &Program, name: &str, backends: &[&dyn Backend]) -> Result<Self, Error> {
        Self::load_with(program, name, backends, &LoadOptions::default())
    }

    /// The method's signature as the file declares it.
    pub fn meta(&self) -> &MethodMeta {
        &self.loaded.meta
    }

    /// Starts a call whose buffers can be bound one by one, in any order.
    pub fn bind(&mut self) -> Execution<'_> {
        Execution::new(self)
    }

    /// Runs the method on the caller's buffers, given in the method's order. Allocates nothing.
    ///
    /// [`Execution`] has the rules for the buffers.
    pub fn execute<'i, 'o>(
        &mut self,
        inputs: impl IntoIterator<Item = &'i [u8]>,
        outputs: impl IntoIterator<Item = &'o mut [u8]>,
        hints: &Hints,
    ) -> Result<(), Error> {
        let mut execution = self.bind();
        for (index, bytes) in inputs.into_iter().enumerate() {
            execution.set_input(index, bytes)?;
        }
        for (index, bytes) in outputs.into_iter().enumerate() {
            execution.set_output(index, bytes)?;
        }
        execution.run(hints)
    }

    /// Runs the method on tensors, whose types and shapes it checks, and allocates the outputs.
    pub fn run(&mut self, inputs: &[OwnedTensor]) -> Result<Vec<OwnedTensor>, Error> {
        let meta = self.meta();
        for (index, (given, declared)) in inputs.iter().zip(&meta.inputs).enumerate() {
            let given = given.info();
            let expected = TensorInfo::new(
                self.input_type(index).unwrap_or(declared.scalar_type),
                &declared.shape[..],
            );
            let is_dynamic = self.is_dynamic_input(index);
            let is_within = given.scalar_type == expected.scalar_type
                && given.shape.len() == expected.shape.len()
                && given.shape.iter().zip(&expected.shape).all(|(a, b)| a <= b);
            if *given != expected && !(is_dynamic && is_within) {
                let bound = if is_dynamic { "at most " } else { "" };
                return Err(Error::Binding {
                    method: meta.name.clone(),
                    problem: format!("input {index} must be {bound}{expected}, not {given}"),
                });
            }
        }
        let mut outputs = (meta.outputs.iter().enumerate())
            .map(|(index, declared)| {
                let scalar_type = self.output_type(index).unwrap_or(declared.scalar_type);
                OwnedTensor::zeroed(TensorInfo::new(scalar_type, &declared.shape[..]))
            })
            .collect::<Result<Vec<_>, _>>()?;
        let program = self.loaded.program.clone();
        let plan = &program.methods()[self.loaded.plan_index];
        let mut execution = self.bind();
        for (index, input) in inputs.iter().enumerate() {
            match is_dynamic(plan, plan.inputs.get(index)) {
                true => execution.set_shaped_input(index, &input.info.shape, input.bytes())?,
                false => execution.set_input(index, input.bytes())?,
            }
        }
        for (index, output) in outputs.iter_mut().enumerate() {
            execution.set_output(index, &mut output.buffer)?;
        }
        execution.run(&Hints::default())?;
        for (index, output) in outputs.iter_mut().enumerate() {
            if is_dynamic(plan, plan.outputs.get(index)) {
                output.info.shape = self.output_shape(index).unwrap_or_default().into();
            }
        }
        Ok(outputs)
    }

    /// Whether an input may be smaller than its declared shape.
    pub fn is_dynamic_input(&self, index: usize) -> bool {
        let plan = self.loaded.plan();
        is_dynamic(plan, plan.inputs.get(index))
    }

    /// The shape that the last call gave an output. A dynamic output fills only that much of its
    /// buffer.
    pub fn output_shape(&self, index: usize) -> Option<&[usize]> {
        Some(self.shapes.get(*self.loaded.plan().outputs.get(index)?))
    }

    /// Puts the method's state, such as a cache that it owns, back as it was after loading.
    pub fn reset(&mut self) {
        self.memory
            .arenas
            .iter_mut()
            .for_each(|arena| arena.fill(0));
        self.write_initial_state();
    }

    /// The true type of an input, if a delegate that reads it knows.
    pub fn input_type(&self, index: usize) -> Option<ScalarType> {
        self.ask_delegates(*self.loaded.plan().inputs.get(index)?, |d, arg| {
            d.scalar_type(arg)
        })
    }

    /// The true type of an output, if the delegate that writes it knows.
    pub fn output_type(&self, index: usize) -> Option<ScalarType> {
        self.ask_delegates(*self.loaded.plan().outputs.get(index)?, |d, arg| {
            d.scalar_type(arg)
        })
    }

    /// What the codes of an input stand for, if a delegate that reads it knows.
    pub fn input_quantization(&self, index: usize) -> Option<Quantization> {
        self.ask_delegates(*self.loaded.plan().inputs.get(index)?, |d, arg| {
            d.quantization(arg)
        })
    }

    /// What the codes of an output stand for, if the delegate that writes it knows.
    pub fn output_quantization(&self, index: usize) -> Option<Quantization> {
        self.ask_delegates(*self.loaded.plan().outputs.get(index)?, |d, arg| {
            d.quantization(arg)
        })
    }

    fn ask_delegates<T>(
        &self,
        value: usize,
        ask: impl Fn(&dyn Delegate, usize) -> Option<T>,
    ) -> Option<T> {
        self.loaded
            .plan()
            .instructions
            .iter()
            .find_map(|instruction| match instruction {
                Instruction::DelegateCall { delegate, args } => ask(
                    &*self.delegates[*delegate],
                    args.iter().position(|&arg| arg == value)?,
                ),
                _ => None,
            })
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Method")
            .field("meta", self.meta())
            .finish_non_exhaustive()
    }
}

fn is_dynamic(plan: &ExecutionPlan, value: Option<&usize>) -> bool {
    let tensor = value.and_then(|&value| plan.tensor(value));
    tensor.is_some_and(|tensor| tensor.dynamic)
}

/// Which of a delegate's arguments is the method's output 0.
fn first_output_among(plan: &ExecutionPlan, args: &[usize]) -> Option<usize> {
    args.iter()
        .rposition(|arg| Some(arg) == plan.outputs.first())
}
