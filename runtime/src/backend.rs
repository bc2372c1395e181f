//! The contract between the runtime and a backend.

use std::ops::Range;

use ptero_program_schema::{Bytes, CompileSpec, DataId, Program, ScalarType};

use crate::{Arguments, Buffer, OperatorLog, Processor, Shapes, TensorInfo};

/// Any error of a backend. The runtime adds the method and the backend's id to its message.
pub type BackendError = Box<dyn std::error::Error + Send + Sync>;

/// Turns blobs into [`Delegate`]s.
///
/// One value serves all the methods of a program, so it is the place for what they share, such
/// as device contexts and weights. Delegates may outlive it, so it shares those through `Arc`.
pub trait Backend: Send + Sync {
    /// The id that programs use for this backend, such as `QnnBackend`.
    fn id(&self) -> &str;

    /// Prepares one delegate of one method.
    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError>;

    /// The names of what a blob needs and this backend lacks. The runtime gathers them from all
    /// of a method's delegates, so that one error names everything.
    fn missing_operators(&self, _blob: &[u8]) -> Vec<String> {
        Vec::new()
    }

    /// The backend's threads, if it has any. The operators outside delegates use them too.
    fn processor(&self) -> Option<&Processor> {
        None
    }

    /// Zeroed memory that this backend's delegates use best. Callers use it for inputs and
    /// outputs, and the runtime for the planned memory of methods that start on this backend.
    fn allocate(&self, len: usize) -> Result<Buffer, BackendError> {
        Ok(Buffer::zeroed(len)?)
    }
}

/// A compiled part of a method, ready to run. It releases its resources when dropped.
pub trait Delegate: Send {
    /// Runs once. The delegate checks the length of each argument: one may be shorter than the
    /// file declares, or, in planned memory, longer than its true type needs.
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError>;

    /// The true element type of an argument, if known. Old files declare `f32` for integers.
    fn scalar_type(&self, _argument: usize) -> Option<ScalarType> {
        None
    }

    /// What the codes of an argument stand for, if known.
    fn quantization(&self, _argument: usize) -> Option<Quantization> {
        None
    }
}

/// What a [`Backend`] gets to make a delegate from.
#[derive(Debug)]
#[non_exhaustive]
pub struct DelegateRequest<'a> {
    /// The whole program, for its named data and its other methods.
    pub program: &'a Program,
    /// The name of the method being loaded.
    pub method: &'a str,
    /// The delegate's position among the method's delegates.
    pub index: usize,
    /// What the backend compiled. Clone it to keep it, or release its pages once it is loaded.
    pub blob: Bytes,
    /// Equal for delegates of this program that share a blob.
    pub blob_id: DataId,
    /// The options stored with the blob.
    pub compile_specs: &'a [CompileSpec],
    /// The arguments as the file declares them: inputs, then outputs. An integer among them gets
    /// an empty buffer in each call.
    pub arguments: &'a [TensorInfo],
    /// Which argument is the method's output 0, to which [`Hints::wanted_rows`] applies.
    pub logits_argument: Option<usize>,
    /// Whether calls will carry an [`OperatorLog`].
    pub profiling: bool,
}

impl DelegateRequest<'_> {
    /// The value of the compile spec with this key.
    pub fn compile_spec(&self, key: &str) -> Option<&[u8]> {
        self.compile_specs
            .iter()
            .find(|spec| spec.key == key)
            .map(|spec| &spec.value[..])
    }
}

/// One run of a [`Delegate`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// Inputs, then outputs.
    pub arguments: Arguments<'a>,
    /// The arguments' shapes, which matter only if they are dynamic.
    pub shapes: Shapes<'a>,
    /// Work that may be skipped.
    pub hints: &'a Hints,
    /// Which argument is the method's output 0, to which [`Hints::wanted_rows`] applies.
    pub logits_argument: Option<usize>,
    /// Where to report the time of each operator, if the method is being profiled.
    pub operator_log: Option<OperatorLog<'a>>,
}

/// Tells delegates which results the caller will not look at. A delegate may ignore them, and
/// what is wanted comes out the same either way. Rows that are not wanted hold anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hints {
    /// How many leading token rows matter; the rest are padding. `None` means all.
    pub valid_rows: Option<usize>,
    /// The rows wanted of the method's output 0, possibly none. `None` means all valid rows.
    pub wanted_rows: Option<Range<usize>>,
    /// Whether the method keeps nothing from one call to the next. If no row is wanted, it then
    /// stops after the last delegate that gives another output.
    pub keeps_no_state: bool,
}

impl Hints {
    /// Sets [`valid_rows`](Self::valid_rows).
    #[must_use]
    pub fn with_valid_rows(self, rows: usize) -> Self {
        Self {
            valid_rows: Some(rows),
            ..self
        }
    }

    /// Sets [`keeps_no_state`](Self::keeps_no_state).
    #[must_use]
    pub fn with_no_state(self, keeps_no_state: bool) -> Self {
        Self {
            keeps_no_state,
            ..self
        }
    }

    /// Sets [`wanted_rows`](Self::wanted_rows).
    #[must_use]
    pub fn with_wanted_rows(self, rows: Range<usize>) -> Self {
        Self {
            wanted_rows: Some(rows),
            ..self
        }
    }
}

/// The meaning of a tensor's integer codes: `real = scale * (code - zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    /// The step between neighbouring codes.
    pub scale: f32,
    /// The code that stands for zero.
    pub zero_point: i32,
}
