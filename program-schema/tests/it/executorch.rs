//! ExecuTorch's own runtime runs what we write.

use std::process::Command;

use ptero_program_schema::{
    Allocation, ExecutionPlan, Instruction, Operator, ProgramBuilder, ScalarType, Storage, Tensor,
};

use crate::required_path;
use crate::sample::delegating;

/// `state += x * weights; return state + bias`
fn accumulator(builder: &mut ProgramBuilder) -> ExecutionPlan {
    let mut data = |values: [f32; 2]| builder.add_data(values.map(f32::to_le_bytes).concat());
    let at = |offset| Allocation { arena: 0, offset };
    let mut plan = ExecutionPlan::new("forward");
    let [x, weights, bias, state, product, sum, y] = [
        Storage::Unplanned,
        Storage::Constant(data([2.0, 3.0])),
        Storage::Constant(data([0.5, 0.25])),
        Storage::Mutable {
            allocation: at(0),
            initial: data([100.0, 200.0]),
        },
        Storage::Planned(at(16)),
        Storage::Planned(at(32)),
        Storage::Unplanned,
    ]
    .map(|storage| plan.add_value(Tensor::new(ScalarType::F32, [2], storage)));
    let (one, no) = (plan.add_value(1_i64), plan.add_value(false));
    (plan.inputs, plan.outputs, plan.arena_sizes) = (vec![x], vec![y], vec![48]);
    plan.operators = vec![
        Operator::new("aten::mul", "out"),
        Operator::new("aten::add", "out"),
        Operator::new("aten::copy_", ""),
    ];
    plan.instructions = [
        (0, vec![x, weights, product, product]),
        (1, vec![state, product, one, sum, sum]),
        (2, vec![state, sum, no, state]),
        (1, vec![state, bias, one, y, y]),
    ]
    .map(|(operator, args)| Instruction::KernelCall { operator, args })
    .into();
    plan
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn executorch_runs_our_file() {
    let mut builder = ProgramBuilder::new();
    let (forward, blob) = (accumulator(&mut builder), builder.add_data("compiled"));
    builder
        .add_method(forward)
        .add_method(delegating("delegated", blob))
        .add_metadata("get_ids", [1_i64 << 40, -2])
        .add_metadata("get_flag", [true])
        .add_metadata("get_scale", [0.125])
        .add_metadata("get_name", ["tiny"])
        .add_named_data("notes", "ignored");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ours.pte");
    builder.write_to_path(&path).unwrap();

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/run_program.py");
    let output = Command::new(required_path("PTERO_TEST_PYTHON"))
        .arg(script)
        .arg(path)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert_eq!(
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .collect::<Vec<_>>(),
        [
            "forward [102.5, 230.25]",
            "forward [104.5, 260.25]",
            "get_flag [True]",
            "get_ids [1099511627776, -2]",
            "get_name ['tiny']",
            "get_scale [0.125]",
            "delegated (1, 4, 8)",
        ]
    );
}
