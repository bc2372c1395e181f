//! The operators that run outside delegates.

pub(crate) mod element;

use ptero_program_schema::Operator;

use crate::memory::Session;
use crate::values::{Scalar, Values};

pub(crate) struct Kernel {
    pub name: &'static str,
}

pub(crate) fn find(operator: &Operator) -> Option<&'static Kernel> {
    (operator.to_string() == "llama::fallback.out").then_some(&Kernel {
        name: "llama::fallback.out",
    })
}

impl Kernel {
    pub fn call(
        &self,
        values: Values<'_>,
        session: &mut Session<'_>,
        args: &[usize],
    ) -> Result<Option<Scalar>, String> {
        let place = |at: usize| {
            args.get(at)
                .filter(|&&arg| values.get(arg).is_some())
                .and_then(|&arg| values.tensor(arg))
                .map(|(_, place)| place)
                .ok_or("a tensor is missing")
        };
        session
            .copy(place(0)?, place(1)?)
            .map_err(|conflict| conflict.to_string())?;
        Ok(None)
    }
}
