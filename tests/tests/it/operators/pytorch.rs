//! The float executor against PyTorch, on seeded shapes and arguments.

use std::process::Command;

use ptero_exir::{execute, text};
use ptero_tests::inputs;
use serde_json::Value;

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn operators_give_pytorchs_shapes_and_values() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/operators.py");
    let output = Command::new(inputs::python()).arg(script).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let cases: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(cases.len(), 210);
    for case in cases {
        let source = case["graph"].as_str().unwrap();
        let graph = text::parse(source, &mut |_, _| unreachable!())
            .unwrap()
            .remove(0);
        let actual = execute(&graph, Vec::new()).unwrap().remove(0).into_real();
        let expected = case["result"].as_array().unwrap();
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.into_iter().zip(expected) {
            let expected = expected.as_f64().unwrap();
            let error = (f64::from(actual) - expected).abs() / expected.abs().max(1.0);
            assert!(error < 1e-5, "{actual} should be {expected} in\n{graph}");
        }
    }
}
