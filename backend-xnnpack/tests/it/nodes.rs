//! Every kind of node gives what XNNPACK gives.

use std::process::Command;

use ptero_backend_xnnpack::{Isa, Options, XnnpackBackend};
use ptero_runtime::{Method, OwnedTensor, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::graphs::{every_node, floats};
use crate::required;

fn input() -> OwnedTensor {
    OwnedTensor::new([2, 3, 64], &floats(384)).unwrap()
}

fn outputs(isa: Isa) -> Vec<Vec<f32>> {
    let backend = XnnpackBackend::new(Options::default().with_isa(isa).with_threads(2)).unwrap();
    let program = Program::from_bytes(every_node()).unwrap();
    let mut method = Method::load(&program, "forward", &[&backend]).unwrap();
    let outputs = method.run(&[input()]).unwrap();
    outputs
        .iter()
        .map(|it| it.as_slice().unwrap().to_vec())
        .collect()
}

/// The hash is that of the results which the next test holds against XNNPACK on x86.
#[test]
fn every_instruction_set_gives_the_same_bits() {
    if let Ok(expected) = std::env::var("PTERO_TEST_ISA") {
        assert_eq!(Isa::best().to_string(), expected);
    }
    for isa in Isa::available() {
        let bits = outputs(isa).concat().into_iter().map(f32::to_bits);
        let hash = bits.fold(0_u64, |hash, bits| {
            hash.wrapping_mul(31).wrapping_add(bits.into())
        });
        assert_eq!(hash, 1_259_653_214_094_001_809, "{isa}");
    }
}

#[test]
fn a_changed_graph_runs_or_is_refused() {
    const ROUNDS: usize = 1500;
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let backend = crate::backend(1).with_memory_limit(1 << 20);
    let whole = every_node();
    let blob = whole.windows(4).position(|it| it == b"XH00").unwrap();
    let len = u32::from_le_bytes(whole[blob + 10..].as_chunks().0[0]) as usize;
    let runs = |_: &usize| {
        let mut bytes = whole.clone();
        let at = blob + 4 * random.random_range(0..len / 4);
        let word = [0, u32::MAX, random.random_range(0..64), random.random()];
        bytes[at..at + 4].copy_from_slice(&word[random.random_range(0..4)].to_le_bytes());
        let program = Program::from_bytes_unverified(bytes).unwrap();
        let method = Method::load(&program, "forward", &[&backend]);
        method.and_then(|mut it| it.run(&[input()])).is_ok()
    };
    let accepted = (0..ROUNDS).filter(runs).count();
    assert!((1..ROUNDS / 2).contains(&accepted), "{accepted}");
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn the_results_are_xnnpacks() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("program.pte"), every_node()).unwrap();
    std::fs::write(folder.path().join("input"), input().bytes()).unwrap();
    let output = Command::new(required("PTERO_TEST_PYTHON"))
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/oracle/run_nodes.py"
        ))
        .arg(folder.path())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    for (index, found) in outputs(Isa::best()).into_iter().enumerate() {
        let bytes = std::fs::read(folder.path().join(format!("output.{index}"))).unwrap();
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
        assert_eq!(found.len(), expected.len(), "output {index}");
        for (found, expected) in found.into_iter().zip(expected) {
            let error = (found - expected).abs() / expected.abs().max(1.0);
            assert!(error < 2e-5, "output {index}: {found}, not {expected}");
        }
    }
}
