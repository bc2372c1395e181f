//! What a method takes, gives and needs, known without loading it.

use std::collections::BTreeSet;
use std::fmt;

use ptero_program_schema::{ExecutionPlan, Program, ScalarType, Tensor, Value};

use crate::{Error, kernels};

/// The declared type and shape of an input, an output or a delegate's argument.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The element type.
    pub scalar_type: ScalarType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    /// A type and a shape.
    pub fn new(scalar_type: ScalarType, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            scalar_type,
            shape: shape.into(),
        }
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The bytes that the elements take.
    pub fn byte_len(&self) -> usize {
        self.element_count().saturating_mul(self.scalar_type.size())
    }

    /// Numbers pass as tensors of no dimensions, and other values as empty ones.
    pub(crate) fn of(value: &Value) -> Self {
        match value {
            Value::Tensor(Tensor {
                scalar_type, shape, ..
            }) => Self::new(*scalar_type, &shape[..]),
            Value::Int(_) => Self::new(ScalarType::I64, []),
            Value::Double(_) => Self::new(ScalarType::F64, []),
            Value::Bool(_) => Self::new(ScalarType::Bool, []),
            _ => Self::new(ScalarType::U8, [0]),
        }
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.scalar_type, self.shape)
    }
}

/// A method's signature and needs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MethodMeta {
    /// The method's name.
    pub name: String,
    /// Its inputs. A plain number appears as a tensor of no dimensions.
    pub inputs: Vec<TensorInfo>,
    /// Its outputs, likewise.
    pub outputs: Vec<TensorInfo>,
    /// The planned memory that it declares.
    pub planned_bytes: u64,
    /// The ids of the backends that it needs, sorted, each once.
    pub backends: Vec<String>,
    /// The operators that it needs and this runtime lacks, sorted, each once.
    pub unknown_operators: Vec<String>,
}

impl MethodMeta {
    /// Describes a method without loading it.
    pub fn new(program: &Program, name: &str) -> Result<Self, Error> {
        Ok(Self::of(&program.methods()[find_method(program, name)?]))
    }

    pub(crate) fn of(plan: &ExecutionPlan) -> Self {
        let describe = |values: &[usize]| {
            values
                .iter()
                .map(|&v| TensorInfo::of(&plan.values[v]))
                .collect()
        };
        let backends: BTreeSet<_> = plan
            .delegates
            .iter()
            .map(|delegate| delegate.id.clone())
            .collect();
        let unknown: BTreeSet<_> = (plan.operators.iter())
            .filter(|operator| kernels::find(operator).is_none())
            .map(ToString::to_string)
            .collect();
        Self {
            name: plan.name.clone(),
            inputs: describe(&plan.inputs),
            outputs: describe(&plan.outputs),
            planned_bytes: plan
                .arena_sizes
                .iter()
                .fold(0, |sum, &size| sum.saturating_add(size)),
            backends: backends.into_iter().collect(),
            unknown_operators: unknown.into_iter().collect(),
        }
    }
}

pub(crate) fn find_method(program: &Program, name: &str) -> Result<usize, Error> {
    let names = || program.methods().iter().map(|method| &method.name);
    (names().position(|found| found == name)).ok_or_else(|| Error::NoSuchMethod {
        name: name.into(),
        available: names().cloned().collect(),
    })
}
