//! Blobs that are damaged, or that need what the backend lacks.

use ptero_backend_xnnpack::describe;
use ptero_runtime::schema::{Operator, ProgramBuilder};
use ptero_runtime::{Method, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::samples;
use crate::backend;
use crate::models::logits;

/// The program with one delegate's blob replaced.
fn with_blob(
    program: &Program,
    delegate: usize,
    blob: Vec<u8>,
    operator: Option<Operator>,
) -> Program {
    let mut builder = ProgramBuilder::from_program(program);
    let mut plan = program.method("forward").unwrap().clone();
    plan.delegates[delegate].blob = builder.add_data(blob);
    plan.operators.extend(operator);
    Program::from_bytes(builder.add_method(plan).to_vec().unwrap()).unwrap()
}

fn blobs(program: &Program) -> Vec<Vec<u8>> {
    let delegates = &program.method("forward").unwrap().delegates;
    delegates
        .iter()
        .map(|it| program.data(it.blob).to_vec())
        .collect()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_changed_blob_runs_or_is_refused() {
    const ROUNDS: usize = 300;
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let backend = backend(1).with_memory_limit(16 << 20);
    for name in ["llama_spinquant_et05.pte", "qwen3_optimum.pte"] {
        let program = Program::open(samples().join(name)).unwrap();
        let blobs = blobs(&program);
        let mut refused = 0;
        for round in 0..ROUNDS {
            let delegate = round % blobs.len();
            let mut blob = blobs[delegate].clone();
            for _ in 0..random.random_range(1..4) {
                let at = random.random_range(0..blob.len().min(2048)) & !3;
                blob[at] = [0, 1, 2, 0xFF, random.random()][random.random_range(0..5)];
            }
            let changed = with_blob(&program, delegate, blob, None);
            let method = Method::load(&changed, "forward", &[&backend]);
            refused += usize::from(method.and_then(|mut it| logits(&mut it, &[2])).is_err());
        }
        assert!((ROUNDS / 10..ROUNDS).contains(&refused), "{refused}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_blob_that_is_cut_short_is_called_damaged() {
    let program = Program::open(samples().join("llama_spinquant_et05.pte")).unwrap();
    let blob = blobs(&program).into_iter().max_by_key(Vec::len).unwrap();
    for len in (0..blob.len()).step_by(97) {
        let message = describe(&blob[..len]).unwrap_err().to_string();
        assert!(message.contains("is damaged"), "{message}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn all_that_is_missing_is_named_at_once() {
    const CONV_2D: u8 = 7;
    const FP16: u8 = 2;
    let mut program = Program::open(samples().join("llama_f32.pte")).unwrap();
    let wanted = [
        (CONV_2D, "XNNPACK's Conv2d"),
        (FP16, "XNNPACK's fp16 tensors"),
    ];
    for (delegate, (blob, (tag, name))) in blobs(&program).into_iter().zip(wanted).enumerate() {
        let mut changes = (0..blob.len()).map(|at| [&blob[..at], &[tag], &blob[at + 1..]].concat());
        let changed =
            changes.find(|blob| describe(blob).is_ok_and(|it| it.missing_operators == [name]));
        let operator = Operator::new("aten::topk", "values");
        program = with_blob(&program, delegate, changed.unwrap(), Some(operator));
    }
    let error = Method::load(&program, "forward", &[&backend(1)])
        .unwrap_err()
        .to_string();
    let expected = "XNNPACK's Conv2d, XNNPACK's fp16 tensors, aten::topk.values;";
    assert!(error.contains(expected), "{error}");
}
