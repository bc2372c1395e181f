//! `call`, on NumPy's files.

use std::path::Path;
use std::process::Command;

use ptero_runtime::ScalarType;
use ptero_runtime::schema::{
    ExecutionPlan, Instruction, Operator, ProgramBuilder, Storage, Tensor,
};

use crate::support::required_path;
use crate::support::sandbox::Sandbox;

/// Where the elements start in a file with a short header.
const DATA_START: usize = 128;

pub fn npy<T: bytemuck::Pod>(descr: &str, shape: &str, elements: &[T]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}");
    let header = format!("{header:117}\n");
    [
        b"\x93NUMPY\x01\x00\x76\x00",
        header.as_bytes(),
        bytemuck::cast_slice(elements),
    ]
    .concat()
}

pub fn floats(path: impl AsRef<Path>) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    let words = bytes[DATA_START..].as_chunks().0;
    words.iter().copied().map(f32::from_le_bytes).collect()
}

/// `m.pte` has one method, which multiplies two `f32[2, 1, 3]`, and `x.npy` is such an array.
fn sandbox() -> Sandbox {
    let mut plan = ExecutionPlan::new("product");
    let tensor = Tensor::new(ScalarType::F32, [2, 1, 3], Storage::Unplanned);
    let [a, b, product] = [(); 3].map(|()| plan.add_value(tensor.clone()));
    plan.inputs = vec![a, b];
    plan.outputs = vec![product];
    plan.operators.push(Operator::new("aten::mul", "out"));
    let args = vec![a, b, product, product];
    plan.instructions
        .push(Instruction::KernelCall { operator: 0, args });
    let sandbox = Sandbox::new();
    sandbox.write_program("m.pte", ProgramBuilder::new().add_method(plan));
    sandbox.write(
        "x.npy",
        npy("<f4", "(2, 1, 3)", &[0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0]),
    );
    sandbox
}

#[test]
fn floats_go_in_and_come_out() {
    let sandbox = sandbox();
    sandbox.write("y.npy", npy("<f8", "(2, 1, 3)", &[0.5_f64; 6]));
    let report = sandbox
        .run("call m.pte --input x.npy y.npy --output out/a --json")
        .json();
    assert_eq!(report["backend"], "cpu");
    assert_eq!(
        floats(sandbox.path().join("out/a/0.npy")),
        [0.0, 0.5, 1.0, 1.5, 2.0, 2.5]
    );
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn numpy_agrees_on_every_type_and_order() {
    const SCRIPT: &str = "
import numpy as np, subprocess, sys
x = np.load('x.npy')
for dtype in ['f2', '>f4', 'f8', 'i1', '>i2', 'i4', 'i8', 'u1', 'u2', 'u4', 'u8', 'bool']:
    for order in 'CF':
        y = x.astype(dtype, order=order)
        np.save('y.npy', y)
        subprocess.run([sys.argv[1], *'call m.pte --input x.npy y.npy -o out'.split()], check=True)
        found = np.load('out/0.npy')
        assert found.dtype == np.float32 and np.array_equal(found, x * y), (dtype, order)
";
    let sandbox = sandbox();
    let output = Command::new(required_path("PTERO_TEST_PYTHON"))
        .args(["-c", SCRIPT, env!("CARGO_BIN_EXE_ptero-run")])
        .current_dir(sandbox.path())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_wrong_input_is_named_and_nothing_is_written() {
    let sandbox = sandbox();
    let zeros = |descr, shape| npy(descr, shape, &[0.0_f32; 6]);
    for (file, status, message) in [
        (
            zeros("<f4", "(6,)"),
            2,
            "input 1 must be f32[2, 1, 3], not f32[6]",
        ),
        (zeros("<f4", "(7,)"), 1, "24 bytes are not those of f32[7]"),
        (
            zeros("<f4", "(99999999999, 99999999999)"),
            1,
            "24 bytes are not",
        ),
        (zeros("<f4", "(6,)")[..20].to_vec(), 1, "cut short"),
        (zeros("<c8", "(3,)"), 1, "no plain array"),
        (zeros("<U2", "(3,)"), 1, "no plain array"),
        (b"PK\x03\x04".to_vec(), 1, ".npz"),
    ] {
        sandbox.write("y.npy", file);
        sandbox
            .run("call m.pte --input x.npy --input y.npy --output out")
            .fails(status, &[message]);
    }
    sandbox
        .run("call m.pte --input x.npy --output out")
        .fails(2, &["takes 2 inputs", "f32[2, 1, 3]"]);
    sandbox
        .run("call m.pte --method sum --output out")
        .fails(2, &["`sum`", "product"]);
    assert_eq!(sandbox.files(), ["m.pte", "x.npy", "y.npy"]);
}

#[test]
fn an_output_replaces_no_input() {
    let sandbox = sandbox();
    sandbox
        .run("call m.pte --input x.npy x.npy --output .")
        .succeeds();
    sandbox
        .run("call m.pte --input x.npy 0.npy --output .")
        .fails(2, &["0.npy", "also uses"]);
    sandbox
        .run("call m.pte --input x.npy x.npy --output x.npy")
        .fails(2, &["is a file"]);
}
