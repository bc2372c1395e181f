//! The operators that run outside delegates.
//!
//! Each kernel gives its output a shape, which for a static tensor must be the declared one. The
//! comment on a kernel gives the arguments that it reads, in the file's order.

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod arithmetic;
mod attention;
mod copy;
pub(crate) mod element;
mod index;
mod layout;
mod operands;
mod product;
mod quantized;
mod rows;
mod scalar;
mod table;

use std::cell::RefCell;

use ptero_cpu::Processor;
use ptero_program_schema::{Operator, Value};

use self::operands::{Operands, Output, layout_of};
use self::table::KERNELS;
use crate::memory::{Place, Session};
use crate::shapes::{ShapeTable, check_shape};
use crate::values::{Scalar, Slot, Values};

/// The executor adds the method, the instruction and the operator to the message.
type Result<T> = std::result::Result<T, String>;

type TensorFn = fn(&Operands<'_>, &mut Output<'_>) -> Result<()>;
type ScalarFn = fn(&Operands<'_>) -> Result<Scalar>;

pub(crate) struct Kernel {
    pub name: &'static str,
    body: Body,
}

enum Body {
    Tensor(Target, TensorFn),
    /// One step for each tensor that the operator writes.
    Steps(&'static [(Target, TensorFn)]),
    /// The first argument under another shape, mostly in the same memory.
    View,
    Scalar(ScalarFn),
}

/// Which argument a kernel writes.
#[derive(Clone, Copy)]
enum Target {
    At(usize),
    BeforeLast,
    Last,
}

/// The full names of the operators that run outside delegates, such as `aten::add.out`.
pub fn supported_operators() -> impl Iterator<Item = &'static str> {
    KERNELS.iter().map(|kernel| kernel.name)
}

pub(crate) fn find(operator: &Operator) -> Option<&'static Kernel> {
    let name = operator.to_string();
    KERNELS.iter().find(|kernel| kernel.name == name)
}

/// What kernels use besides their arguments.
pub(crate) struct Tools {
    processor: Processor,
    /// One for each thread, if the method has attention.
    attention: RefCell<Vec<attention::Scratch>>,
}

impl Tools {
    pub fn new(processor: Option<&Processor>, kernels: &[&Kernel]) -> Self {
        let processor = processor.map_or_else(Processor::single_threaded, Processor::clone);
        let attends = kernels.iter().any(|kernel| kernel.name.contains("sdpa"));
        let threads = if attends {
            processor.pool().threads()
        } else {
            0
        };
        Self {
            processor,
            attention: RefCell::new((0..threads).map(|_| attention::Scratch::new()).collect()),
        }
    }
}

/// A method's values, for a kernel to change.
pub(crate) struct Frame<'a> {
    pub declared: &'a [Value],
    pub places: &'a [Option<Place>],
    pub slots: &'a mut [Slot],
    pub shapes: &'a mut ShapeTable,
    pub tools: &'a Tools,
}

impl Frame<'_> {
    fn values(&self) -> Values<'_> {
        Values {
            declared: self.declared,
            places: self.places,
            slots: self.slots,
            shapes: self.shapes,
        }
    }

    /// The arguments of a kernel that writes no tensor.
    fn operands<'a>(&'a self, session: &'a Session<'_>, args: &'a [usize]) -> Operands<'a> {
        Operands {
            values: self.values(),
            reader: session.reader(),
            args,
            output: None,
            tools: self.tools,
        }
    }

    fn write(
        &mut self,
        session: &mut Session<'_>,
        args: &[usize],
        target: Target,
        run: TensorFn,
    ) -> Result<()> {
        let value = match target {
            Target::At(position) => args.get(position),
            Target::BeforeLast => args.iter().nth_back(1),
            Target::Last => args.last(),
        };
        let values = self.values();
        let tensor = value.and_then(|&value| values.tensor(value));
        let tensor = tensor.ok_or("its output is not a tensor")?;
        let (bytes, reader) = session
            .write(tensor.place)
            .map_err(|conflict| conflict.to_string())?;
        let mut out = Output {
            ty: tensor.declared.scalar_type,
            declared: tensor.declared,
            layout: layout_of(&tensor, bytes)?,
            bytes,
        };
        let operands = Operands {
            values,
            reader,
            args,
            output: Some(tensor.place),
            tools: self.tools,
        };
        run(&operands, &mut out)?;
        let value = tensor.value;
        let shape = out.layout.shape;
        self.shapes.set(value, &shape);
        Ok(())
    }

    fn view(&mut self, session: &mut Session<'_>, args: &[usize]) -> Result<()> {
        let values = self.values();
        let tensor = |value: Option<&usize>| values.tensor(*value?);
        let start = |place: Place| (place.source, place.offset);
        let pair = tensor(args.first()).zip(tensor(args.last()));
        let Some((source, view)) = pair.filter(|(a, b)| start(a.place) == start(b.place)) else {
            return self.write(session, args, Target::Last, copy::view);
        };
        let value = view.value;
        let shape = copy::viewed_shape(source.shape, &self.operands(session, args).ints(1)?)?;
        check_shape(view.declared, &shape)?;
        self.shapes.set(value, &shape);
        Ok(())
    }
}

impl Kernel {
    pub fn call(
        &self,
        frame: &mut Frame<'_>,
        session: &mut Session<'_>,
        args: &[usize],
    ) -> Result<()> {
        match self.body {
            Body::Tensor(target, run) => frame.write(session, args, target, run),
            Body::Steps(steps) => (steps.iter())
                .try_for_each(|&(target, run)| frame.write(session, args, target, run)),
            Body::View => frame.view(session, args),
            Body::Scalar(run) => {
                let result = run(&frame.operands(session, args))?;
                frame.slots[*args.last().ok_or("it has no arguments")?] = Slot::Scalar(result);
                Ok(())
            }
        }
    }
}
