//! The code that the docs show compiles and runs: today's, and that of each release.

mod c;
mod kotlin;
mod python;
mod rust;
mod snippets;

use std::path::PathBuf;

use ptero_runtime::schema::{
    ExecutionPlan, Instruction, Operator, ProgramBuilder, ScalarType, Storage, Tensor,
};
use ptero_tests::{Family, Run, Sandbox, TinyModel};

use crate::support::prepare;

/// A sandbox with a tiny chat model under the names that the docs use.
fn sandbox_with_model() -> Sandbox {
    let sandbox = prepare(Sandbox::with_sdk(), &TinyModel::new(Family::Qwen3));
    let export = "export m --recipe 16a4w.toml --context 1024 --backend cpu -o model.cpu.pte";
    sandbox.ptero(export).succeeds();
    sandbox.write("model.pte", sandbox.read("model.cpu.pte"));
    sandbox.write("square.pte", square());
    crate::toys::write(&sandbox);
    sandbox
}

/// A program that squares an `f32[1, 4]`.
fn square() -> Vec<u8> {
    let mut plan = ExecutionPlan::new("forward");
    let tensor = Tensor::new(ScalarType::F32, [1, 4], Storage::Unplanned);
    let [x, y] = [(); 2].map(|()| plan.add_value(tensor.clone()));
    plan.inputs = vec![x];
    plan.outputs = vec![y];
    plan.operators.push(Operator::new("aten::mul", "out"));
    let args = vec![x, x, y, y];
    plan.instructions
        .push(Instruction::KernelCall { operator: 0, args });
    ProgramBuilder::new().add_method(plan).to_vec().unwrap()
}

/// Where cargo leaves the C and JNI libraries when it builds the whole workspace's tests.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("")
}
