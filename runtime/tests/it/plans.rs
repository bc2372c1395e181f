//! Shorthand for building methods.

use ptero_runtime::schema::{
    Allocation, BackendDelegate, DataId, ExecutionPlan, Instruction, Operator, ProgramBuilder,
    Storage, Tensor,
};
use ptero_runtime::{Program, ScalarType};

pub fn unplanned(plan: &mut ExecutionPlan, ty: ScalarType, shape: &[usize]) -> usize {
    plan.add_value(Tensor::new(ty, shape, Storage::Unplanned))
}

/// A tensor at `offset` in the only arena, which grows to hold it.
pub fn planned(plan: &mut ExecutionPlan, ty: ScalarType, shape: &[usize], offset: u64) -> usize {
    let tensor = Tensor::new(ty, shape, Storage::Planned(Allocation { arena: 0, offset }));
    plan.arena_sizes.resize(1, 0);
    plan.arena_sizes[0] = plan.arena_sizes[0].max(offset + tensor.byte_len());
    plan.add_value(tensor)
}

pub fn kernel(plan: &mut ExecutionPlan, name: &str, args: &[usize]) {
    let (name, overload) = name.split_once('.').unwrap_or((name, ""));
    plan.instructions.push(Instruction::KernelCall {
        operator: plan.operators.len(),
        args: args.into(),
    });
    plan.operators.push(Operator::new(name, overload));
}

pub fn delegate(plan: &mut ExecutionPlan, id: &str, blob: DataId, args: &[usize]) {
    plan.instructions.push(Instruction::DelegateCall {
        delegate: plan.delegates.len(),
        args: args.into(),
    });
    plan.delegates.push(BackendDelegate {
        id: id.into(),
        blob,
        compile_specs: Vec::new(),
    });
}

/// A program whose method `forward` is made by `build`, which also gets a blob to use.
pub fn program(build: impl FnOnce(&mut ExecutionPlan, DataId)) -> Program {
    let (mut builder, mut plan) = (ProgramBuilder::new(), ExecutionPlan::new("forward"));
    build(&mut plan, builder.add_data(vec![1, 2, 3, 4]));
    Program::from_bytes(builder.add_method(plan).to_vec().unwrap()).unwrap()
}
