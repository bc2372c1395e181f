//! Files from several generations of ExecuTorch.

use ptero_runtime::{Method, MethodMeta, OwnedTensor, Program, ScalarType, TensorInfo};

use crate::bad_programs::try_mutants;
use crate::{assert_fails, required_path};

fn read(name: &str) -> Vec<u8> {
    std::fs::read(required_path("PTERO_TEST_DATA").join("pte").join(name)).unwrap()
}

fn run(name: &str, inputs: &[Vec<u8>]) -> Vec<f32> {
    let mut method =
        Method::load(&Program::from_bytes(read(name)).unwrap(), "forward", &[]).unwrap();
    let inputs: Vec<_> = (method.meta().inputs.iter().zip(inputs))
        .map(|(info, bytes)| OwnedTensor::from_bytes(info.clone(), bytes).unwrap())
        .collect();
    method.run(&inputs).unwrap()[0].as_slice().unwrap().to_vec()
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn the_small_programs_compute_what_their_models_do() {
    assert_eq!(run("add.pte", &[bytes(&[1.5]), bytes(&[2.25])]), [3.75]);
    // 3 * x + 2
    assert_eq!(
        run(
            "linear-inline-constants.pte",
            &[bytes(&[0.0, 1.0, -2.0, 0.5])]
        ),
        [2.0, 5.0, -4.0, 3.5]
    );
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn linear_add_gives_the_outputs_of_executorch() {
    let inputs = ["linear-add/x_f32_4x64.raw", "linear-add/y_f32_4x32.raw"].map(read);
    let (ours, theirs) = (
        run("linear-add/portable.pte", &inputs),
        read("linear-add/out_runtime_portable.raw"),
    );
    assert_eq!(ours.len() * 4, theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs.as_chunks().0) {
        // The order of a sum of 64 products differs.
        assert!(
            (ours - f32::from_le_bytes(*theirs)).abs() < 2e-6,
            "{ours} against {theirs:?}"
        );
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_delegated_method_is_described_without_its_backend() {
    let program = Program::from_bytes(read("stories260k-2025-07.pte")).unwrap();
    let meta = MethodMeta::new(&program, "prefill_forward").unwrap();
    assert_eq!(meta.inputs[0], TensorInfo::new(ScalarType::I32, [1, 32]));
    assert_eq!(
        meta.outputs[0],
        TensorInfo::new(ScalarType::F32, [1, 32, 512])
    );
    assert_eq!(meta.backends, ["QnnBackend"]);
    assert_fails(
        Method::load(&program, "prefill_forward", &[]),
        "needs the backend QnnBackend",
    );

    let outputs = Method::load(&program, "get_n_layers", &[])
        .unwrap()
        .run(&[])
        .unwrap();
    assert_eq!(outputs[0].as_slice::<i64>().unwrap(), [5]);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn mutants_run_or_are_refused() {
    for name in ["add.pte", "linear-inline-constants.pte"] {
        try_mutants(&read(name), 1000);
    }
}
