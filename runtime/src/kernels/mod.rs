//! The operators that run outside delegates.
//!
//! Shapes are fixed, so each kernel checks the output that the file declares and never resizes
//! it. The comment on a kernel gives the arguments that it reads, in the file's order.

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod arithmetic;
mod copy;
pub(crate) mod element;
mod index;
mod layout;
mod operands;
mod quantized;
mod scalar;
mod table;

use ptero_program_schema::Operator;

use self::operands::{Operands, Output, layout_of};
use self::table::KERNELS;
use crate::memory::Session;
use crate::values::{Scalar, Values};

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
    Scalar(ScalarFn),
}

/// Which argument a kernel writes.
#[derive(Clone, Copy)]
enum Target {
    First,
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

impl Kernel {
    /// Returns the result if it is a number, for the caller to store in the last argument.
    pub fn call(
        &self,
        values: Values<'_>,
        session: &mut Session<'_>,
        args: &[usize],
    ) -> Result<Option<Scalar>> {
        match self.body {
            Body::Scalar(run) => run(&Operands {
                values,
                reader: session.reader(),
                args,
                output: None,
            })
            .map(Some),
            Body::Tensor(target, run) => {
                let value = match target {
                    Target::First => args.first(),
                    Target::BeforeLast => args.iter().nth_back(1),
                    Target::Last => args.last(),
                };
                let (tensor, place) = value
                    .and_then(|&value| values.tensor(value))
                    .ok_or("its output is not a tensor")?;
                let (bytes, reader) = session
                    .write(place)
                    .map_err(|conflict| conflict.to_string())?;
                let mut out = Output {
                    ty: tensor.scalar_type,
                    layout: layout_of(tensor, bytes)?,
                    bytes,
                };
                run(
                    &Operands {
                        values,
                        reader,
                        args,
                        output: Some(place),
                    },
                    &mut out,
                )
                .map(|()| None)
            }
        }
    }
}
