//! A `.pte` file: reading it, writing it again, and loading and running its methods.

use ptero_runner_llama::{Decoder, Manifest};
use ptero_runtime::ScalarType::{Bool, F32, I32, I64, U8, U16};
use ptero_runtime::schema::{
    Allocation, BackendDelegate, DataId, ExecutionPlan, Instruction, Operator, ProgramBuilder,
    Storage, Tensor, Value,
};
use ptero_runtime::{
    Backend, BackendError, Call, Delegate, DelegateRequest, LoadOptions, Method, OwnedTensor,
    Program, supported_operators,
};

use crate::{accepted, foreign_programs};

/// A file may ask for gigabytes of cache. The fuzzer learns nothing from filling them.
pub(crate) const MEMORY_LIMIT: u64 = 1 << 20;

/// Takes QNN's delegates and computes nothing.
struct Idle;

impl Backend for Idle {
    fn id(&self) -> &str {
        ptero_backend_qnn::BACKEND_ID
    }

    fn init(&self, _: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        Ok(Box::new(Idle))
    }
}

impl Delegate for Idle {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        call.arguments.split(1)?;
        Ok(())
    }
}

/// Whether the input is a program.
pub fn run(input: &[u8]) -> bool {
    let Some(program) = accepted(Program::from_bytes_unverified(input)) else {
        return false;
    };
    program.verify_checksums();
    accepted(Manifest::of(&program));
    let computing = program.methods().iter().filter(|plan| !plan.is_metadata());
    let refused = computing.filter(|plan| run_method(&program, &plan.name, &Idle).is_none());
    if refused.count() == 0
        && let Some(mut decoder) = accepted(Decoder::load(&program, &[&Idle]))
    {
        for tokens in [&[0, 1, 0][..], &[1]] {
            accepted(decoder.feed(tokens));
        }
    }
    if let Some(copy) = accepted(ProgramBuilder::from_program(&program).to_vec()) {
        let copy = Program::from_bytes(copy).expect("what we write, we read");
        assert_eq!(copy.methods().len(), program.methods().len());
    }
    true
}

/// Calls a method on zeros. `None` if it does not load.
pub(crate) fn run_method(
    program: &Program,
    name: &str,
    backend: &dyn Backend,
) -> Option<Vec<OwnedTensor>> {
    let options = LoadOptions::default().with_memory_limit(MEMORY_LIMIT);
    let mut method = accepted(Method::load_with(program, name, &[backend], &options))?;
    let inputs = method.meta().inputs.iter().cloned();
    let inputs = accepted(
        inputs
            .map(OwnedTensor::zeroed)
            .collect::<Result<Vec<_>, _>>(),
    )?;
    Some(accepted(method.run(&inputs)).unwrap_or_default())
}

/// A language model, a call of each operator, and the foreign programs without their blobs.
pub fn seeds() -> Vec<Vec<u8>> {
    let programs = [language_model()]
        .into_iter()
        .chain(supported_operators().map(operator_call))
        .chain(foreign_programs().into_iter().map(without_blobs));
    programs.map(|program| program.to_vec().unwrap()).collect()
}

fn without_blobs(program: Program) -> ProgramBuilder {
    let mut builder = ProgramBuilder::from_program(&program);
    let empty = builder.add_data("");
    for mut plan in program.methods().iter().cloned() {
        plan.delegates.iter_mut().for_each(|it| it.blob = empty);
        builder.add_method(plan);
    }
    builder
}

fn language_model() -> ProgramBuilder {
    let mut builder = ProgramBuilder::new();
    let blob = builder.add_data("blob");
    builder
        .add_method(decoder_method("kv_forward", 1, blob))
        .add_method(decoder_method("prefill_forward", 2, blob))
        .add_metadata("get_vocab_size", [4_i64])
        .add_metadata("get_eos_ids", [2_i64, 3])
        .add_named_data("note", "text");
    builder
}

fn decoder_method(name: &str, width: usize, blob: DataId) -> ExecutionPlan {
    const CONTEXT: usize = 8;
    let (mut plan, past) = (ExecutionPlan::new(name), CONTEXT - width);
    let mut add = |(ty, shape)| plan.add_value(Tensor::new(ty, shape, Storage::Unplanned));
    let inputs = [
        (I32, vec![1, width]),
        (U16, vec![1, 1, width, CONTEXT]),
        (I32, vec![1, width]),
        (U8, vec![1, 1, 3, past]),
        (U8, vec![1, 1, past, 3]),
    ];
    let outputs = [
        (U16, vec![1, width, 4]),
        (U8, vec![1, 1, 3, width]),
        (U8, vec![1, 1, width, 3]),
    ];
    (plan.inputs, plan.outputs) = (inputs.map(&mut add).into(), outputs.map(&mut add).into());
    plan.instructions.push(Instruction::DelegateCall {
        delegate: 0,
        args: (0..plan.values.len()).collect(),
    });
    plan.delegates.push(BackendDelegate {
        id: Idle.id().into(),
        blob,
        compile_specs: Vec::new(),
    });
    plan
}

/// Calls the operator beside values of every kind, which a mutation can make its arguments.
fn operator_call(operator: &str) -> ProgramBuilder {
    let (mut builder, mut plan) = (ProgramBuilder::new(), ExecutionPlan::new("forward"));
    let indices = builder.add_data([1_i64, 0].map(i64::to_le_bytes).concat());
    let planned = |offset| Storage::Planned(Allocation { arena: 0, offset });
    plan.arena_sizes = vec![64];
    plan.values = vec![
        Tensor::new(F32, [2, 2], Storage::Unplanned).into(),
        Tensor::new(F32, [2, 2], planned(0)).into(),
        Tensor::new(I64, [2], Storage::Constant(indices)).into(),
        Tensor::new(Bool, [2, 2], planned(16)).into(),
        Value::Int(0),
        Value::Int(1),
        Value::Double(0.5),
        Value::Bool(true),
        Value::Null,
        Value::IntList(vec![5, 4]),
        Value::TensorList(vec![0, 0]),
        Value::OptionalTensorList(vec![None, Some(2)]),
    ];
    (plan.inputs, plan.outputs) = (vec![0], vec![1]);
    let (name, overload) = operator.split_once('.').unwrap_or((operator, ""));
    plan.operators.push(Operator::new(name, overload));
    let call = |args: &[usize]| Instruction::KernelCall {
        operator: 0,
        args: [args, &[1, 1]].concat(),
    };
    plan.instructions = vec![
        Instruction::JumpFalse {
            condition: 7,
            destination: 2,
        },
        call(&[0, 0, 5]),
        call(&[0, 6, 4, 4, 5, 4]),
        Instruction::Move { from: 1, to: 3 },
        Instruction::Free { value: 3 },
    ];
    builder.add_method(plan);
    builder
}
