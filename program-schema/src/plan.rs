//! A method as plain data, the same for reading and writing.

use std::fmt;

use crate::ScalarType;

/// Names a run of bytes within one program: a constant, an initial state or a delegate's blob.
///
/// [`ProgramBuilder::add_data`](crate::ProgramBuilder::add_data) makes one and
/// [`Program::data`](crate::Program::data) resolves one. Methods that share bytes share the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DataId(pub(crate) usize);

/// One method of a program. Every `usize` that names a value is an index into `values`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExecutionPlan {
    /// The method's name, such as `forward`.
    pub name: String,
    /// Everything that instructions read and write.
    pub values: Vec<Value>,
    /// The values that the caller gives.
    pub inputs: Vec<usize>,
    /// The values that the caller gets.
    pub outputs: Vec<usize>,
    /// What to do, in order.
    pub instructions: Vec<Instruction>,
    /// The operators that [`Instruction::KernelCall`] names.
    pub operators: Vec<Operator>,
    /// The delegates that [`Instruction::DelegateCall`] names.
    pub delegates: Vec<BackendDelegate>,
    /// Bytes of each arena of planned memory, indexed by [`Allocation::arena`].
    pub arena_sizes: Vec<u64>,
}

impl ExecutionPlan {
    /// An empty method.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Appends a value and returns its index.
    pub fn add_value(&mut self, value: impl Into<Value>) -> usize {
        self.values.push(value.into());
        self.values.len() - 1
    }

    /// Appends a call of the operator with this name and overload.
    pub fn add_kernel_call(&mut self, name: &str, overload: &str, args: Vec<usize>) {
        let operator = Operator {
            name: name.into(),
            overload: overload.into(),
        };
        let known = self.operators.iter().position(|it| *it == operator);
        let operator = known.unwrap_or_else(|| {
            self.operators.push(operator);
            self.operators.len() - 1
        });
        self.instructions
            .push(Instruction::KernelCall { operator, args });
    }

    /// The value at `index`, if it is a tensor.
    pub fn tensor(&self, index: usize) -> Option<&Tensor> {
        self.values.get(index)?.as_tensor()
    }

    /// Whether this method only returns constants, as `get_vocab_size` does.
    pub fn is_metadata(&self) -> bool {
        self.inputs.is_empty() && self.instructions.is_empty()
    }
}

/// An entry of a method's table of values.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// An optional argument that is left out.
    Null,
    /// An integer.
    Int(i64),
    /// A boolean.
    Bool(bool),
    /// A floating-point number.
    Double(f64),
    /// Text.
    String(String),
    /// A tensor.
    Tensor(Tensor),
    /// Indices of [`Value::Int`] values, not the integers themselves.
    IntList(Vec<usize>),
    /// Floating-point numbers.
    DoubleList(Vec<f64>),
    /// Booleans.
    BoolList(Vec<bool>),
    /// Indices of tensors.
    TensorList(Vec<usize>),
    /// Indices of tensors or of [`Value::Null`], with gaps.
    OptionalTensorList(Vec<Option<usize>>),
}

impl Value {
    /// The integer, if this is one.
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(value) = self {
            Some(*value)
        } else {
            None
        }
    }

    /// The boolean, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self {
            Some(*value)
        } else {
            None
        }
    }

    /// The floating-point number, if this is one.
    pub fn as_double(&self) -> Option<f64> {
        if let Self::Double(value) = self {
            Some(*value)
        } else {
            None
        }
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(value) = self {
            Some(value)
        } else {
            None
        }
    }

    /// The tensor, if this is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(value) = self {
            Some(value)
        } else {
            None
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(i64 => Int, bool => Bool, f64 => Double, String => String, &str => String, Tensor => Tensor);

/// A tensor's type, shape and home.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// The element type that the file declares.
    pub scalar_type: ScalarType,
    /// The size of each dimension; an upper bound if the tensor is `dynamic`.
    pub shape: Vec<usize>,
    /// The dimensions as memory orders them, outermost first.
    pub dim_order: Vec<u8>,
    /// Whether the shape may change between calls.
    pub dynamic: bool,
    /// Where the elements are.
    pub storage: Storage,
}

impl Tensor {
    /// A row-major tensor of fixed shape.
    pub fn new(scalar_type: ScalarType, shape: impl Into<Vec<usize>>, storage: Storage) -> Self {
        let shape = shape.into();
        let dim_order = (0..=u8::MAX).take(shape.len()).collect();
        Self {
            scalar_type,
            shape,
            dim_order,
            dynamic: false,
            storage,
        }
    }

    /// The number of elements.
    pub fn element_count(&self) -> u64 {
        self.shape
            .iter()
            .fold(1, |count, &size| count.saturating_mul(size as u64))
    }

    /// The bytes that the elements take.
    pub fn byte_len(&self) -> u64 {
        self.element_count()
            .saturating_mul(self.scalar_type.size() as u64)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.scalar_type, self.shape)
    }
}

/// Where a tensor's elements are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// In a buffer that the caller supplies.
    Unplanned,
    /// In an arena. State with no initial data is stored this way too.
    Planned(Allocation),
    /// In the file, read-only.
    Constant(DataId),
    /// In an arena, filled from the file when the method is loaded.
    Mutable {
        /// The place in the arena.
        allocation: Allocation,
        /// The first contents.
        initial: DataId,
    },
    /// Found under this key, in the program's named data or in a separate `.ptd` file.
    External(String),
}

/// A place in planned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Index into [`ExecutionPlan::arena_sizes`], from 0. The file's `memory_id` is one more.
    pub arena: usize,
    /// Bytes from the arena's start.
    pub offset: u64,
}

/// One step of a method.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Instruction {
    /// Runs an operator on the CPU.
    KernelCall {
        /// Index into [`ExecutionPlan::operators`].
        operator: usize,
        /// The operator's arguments in the order of its signature, then its result.
        args: Vec<usize>,
    },
    /// Runs a delegate.
    DelegateCall {
        /// Index into [`ExecutionPlan::delegates`].
        delegate: usize,
        /// Inputs, then outputs. Only the delegate knows where the inputs end.
        args: Vec<usize>,
    },
    /// Makes one value stand for another.
    Move {
        /// The value that is read.
        from: usize,
        /// The value that is replaced.
        to: usize,
    },
    /// Continues elsewhere if a condition is false.
    JumpFalse {
        /// A boolean, or a tensor of booleans that is true when all of them are.
        condition: usize,
        /// Index of the next instruction; the number of instructions ends the method.
        destination: usize,
    },
    /// Says that a tensor is no longer needed.
    Free {
        /// The tensor.
        value: usize,
    },
}

/// An operator's name, such as `aten::add` with the overload `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operator {
    /// Namespace and name.
    pub name: String,
    /// The overload, which may be empty.
    pub overload: String,
}

impl Operator {
    /// An operator of this name and overload.
    pub fn new(name: impl Into<String>, overload: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            overload: overload.into(),
        }
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.overload.as_str() {
            "" => f.write_str(&self.name),
            overload => write!(f, "{}.{overload}", self.name),
        }
    }
}

/// A part of a method that a backend compiled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendDelegate {
    /// The backend's id, such as `QnnBackend`.
    pub id: String,
    /// What the backend made.
    pub blob: DataId,
    /// Options for the backend.
    pub compile_specs: Vec<CompileSpec>,
}

/// An option for a backend, in a form that the backend defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompileSpec {
    /// The option's name.
    pub key: String,
    /// Its value.
    pub value: Vec<u8>,
}
