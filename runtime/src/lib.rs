//! Loads the methods of an ExecuTorch program and runs them.
//!
//! A [`Method`] is a list of instructions. Most of the work is in *delegates*, parts that a
//! [`Backend`] compiled; the few operators between them run here, on the CPU. Backends are
//! ordinary values that the caller passes in.
//!
//! - [`MethodMeta`] says what a method takes and needs, before it is loaded.
//! - [`Method::run`] is the simple call. [`Method::execute`] works in the caller's buffers and
//!   allocates nothing.
//! - A dynamic tensor declares its largest shape. [`Execution::set_shaped_input`] gives an input
//!   a smaller one, and [`Method::output_shape`] says what came out.
//!
//! ```
//! use ptero_runtime::schema::{
//!     ExecutionPlan, Instruction, Operator, ProgramBuilder, ScalarType, Storage, Tensor,
//! };
//! use ptero_runtime::{Method, OwnedTensor, Program};
//!
//! // A program would usually come from `Program::open("model.pte")`. This one is y = x * x.
//! let mut plan = ExecutionPlan::new("forward");
//! let [x, y] = [(); 2].map(|()| plan.add_value(Tensor::new(ScalarType::F32, [3], Storage::Unplanned)));
//! (plan.inputs, plan.outputs) = (vec![x], vec![y]);
//! plan.operators.push(Operator::new("aten::mul", "out"));
//! plan.instructions.push(Instruction::KernelCall { operator: 0, args: vec![x, x, y, y] });
//! let program = Program::from_bytes(ProgramBuilder::new().add_method(plan).to_vec()?)?;
//!
//! let mut method = Method::load(&program, "forward", &[])?;
//! let outputs = method.run(&[OwnedTensor::new([3], &[1.0_f32, 2.0, 3.0])?])?;
//! assert_eq!(outputs[0].as_slice::<f32>()?, [1.0, 4.0, 9.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod buffer;
mod error;
mod kernels;
mod memory;
mod meta;
mod method;
mod profile;
mod shapes;
mod tensor;
mod values;

pub use backend::{Backend, BackendError, Call, Delegate, DelegateRequest, Hints, Quantization};
pub use buffer::Buffer;
pub use error::Error;
pub use kernels::supported_operators;
pub use memory::{Arguments, Inputs, OtherOutputs, Outputs};
pub use meta::{MethodMeta, TensorInfo};
pub use method::{Execution, LoadOptions, Method};
pub use profile::{Event, EventKind, OperatorLog, Profiler};
pub use ptero_cpu::Processor;
/// The file format, whose types appear in this crate's interface.
pub use ptero_program_schema as schema;
pub use ptero_program_schema::{Bytes, Program, ScalarType};
pub use shapes::Shapes;
pub use tensor::{Element, OwnedTensor};
