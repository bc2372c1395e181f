//! A program that uses every part of the format.

use ptero_program_schema::{
    Allocation, BackendDelegate, CompileSpec, DataId, ExecutionPlan, Instruction, Operator,
    ProgramBuilder, ScalarType, Storage, Tensor, Value,
};

pub const BLOB: &[u8] = b"the compiled graph";
pub const CONSTANT: &[u8] = b"twelve bytes";
pub const WEIGHTS: &[u8] = b"packed weights";

pub fn delegating(name: &str, blob: DataId) -> ExecutionPlan {
    let mut plan = ExecutionPlan::new(name);
    let x = plan.add_value(Tensor::new(ScalarType::I32, [1, 4], Storage::Unplanned));
    let y = plan.add_value(Tensor::new(ScalarType::U16, [1, 4, 8], Storage::Unplanned));
    (plan.inputs, plan.outputs) = (vec![x], vec![y]);
    let spec = |key: &str, len| CompileSpec {
        key: key.into(),
        value: (0..len).collect(),
    };
    let compile_specs = vec![spec("odd", 13), spec("empty", 0), spec("even", 16)];
    plan.delegates.push(BackendDelegate {
        id: "TestBackend".into(),
        blob,
        compile_specs,
    });
    plan.instructions.push(Instruction::DelegateCall {
        delegate: 0,
        args: vec![x, y],
    });
    plan
}

/// Returns the builder, and the method `every_kind` as it was given to it.
pub fn sample() -> (ProgramBuilder, ExecutionPlan) {
    let mut builder = ProgramBuilder::new();
    let constant = builder.add_data(CONSTANT);
    let initial = builder.add_data(vec![7; 8]);
    let blob = builder.add_data(BLOB);

    let far = Allocation {
        arena: 1,
        offset: 5 << 32 | 64,
    };
    let mut transposed = Tensor::new(ScalarType::F16, [2, 3], Storage::Planned(far));
    (transposed.dim_order, transposed.dynamic) = (vec![1, 0], true);
    let allocation = Allocation {
        arena: 0,
        offset: 16,
    };
    let mut plan = delegating("every_kind", blob);
    plan.arena_sizes = vec![24, 6 << 32];
    plan.values.extend([
        Value::Int(i64::MIN),
        Value::Null,
        Value::Bool(true),
        Value::Double(-0.5),
        "héllo".into(),
        Value::IntList(vec![2, 2]),
        Value::DoubleList(vec![1.5, f64::INFINITY]),
        Value::BoolList(vec![false, true]),
        Value::TensorList(vec![1, 0]),
        Value::OptionalTensorList(vec![None, Some(0), Some(3)]),
        transposed.into(),
        Tensor::new(ScalarType::F32, [3], Storage::Constant(constant)).into(),
        Tensor::new(
            ScalarType::I64,
            [],
            Storage::Mutable {
                allocation,
                initial,
            },
        )
        .into(),
        Tensor::new(ScalarType::U8, [14], Storage::External("weights".into())).into(),
    ]);
    plan.operators = vec![
        Operator::new("aten::add", "out"),
        Operator::new("aten::copy_", ""),
    ];
    plan.instructions.extend([
        Instruction::KernelCall {
            operator: 1,
            args: vec![14, 13, 4, 14],
        },
        Instruction::JumpFalse {
            condition: 4,
            destination: 5,
        },
        Instruction::Move { from: 0, to: 1 },
        Instruction::Free { value: 12 },
    ]);
    builder
        .add_method(plan.clone())
        .add_method(delegating("decode", blob))
        .add_metadata("get_eos_ids", [2_i64, 7])
        .add_named_data("empty", Vec::new())
        .add_named_data("weights", WEIGHTS);
    (builder, plan)
}
