//! Programs that ExecuTorch exports give the same bytes here as on its own runtime.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use ptero_runtime::{Hints, Method, Program, supported_operators};

use crate::bad_programs::try_mutants;
use crate::required_path;

/// Operators that the exporter turns into others or drops here; the other modules test them.
/// `ptero-backend-xnnpack` runs the language models that have the two kinds of attention.
const NOT_EXPORTED: &[&str] = &[
    "executorch_prim::ge.Scalar",
    "executorch_prim::gt.Scalar",
    "executorch_prim::le.Scalar",
    "executorch_prim::lt.Scalar",
    "executorch_prim::mul.Scalar",
    "llama::custom_quantized_sdpa.out",
    "llama::fallback.out",
    "llama::sdpa_with_kv_cache.out",
];

/// The files `PREFIX.0`, `PREFIX.1` and so on.
fn read_numbered(folder: &Path, prefix: &str) -> Vec<Vec<u8>> {
    (0..)
        .map_while(|index| fs::read(folder.join(format!("{prefix}.{index}"))).ok())
        .collect()
}

/// For floats that depend on the order of a sum, or on how a function is approximated.
fn assert_near(found: &[u8], expected: &[u8], place: &str) {
    let [found, expected] = [found, expected].map(bytemuck::pod_collect_to_vec::<u8, f32>);
    assert_eq!(found.len(), expected.len(), "{place}");
    for (found, expected) in found.into_iter().zip(expected) {
        let error = (found - expected).abs() / expected.abs().max(1.0);
        assert!(error < 1e-5, "{place}: {found}, not {expected}");
    }
}

fn check_case(folder: &Path, name: &str, program: &Program) {
    let mut method = Method::load(program, "forward", &[]).unwrap();
    for call in 0.. {
        let [inputs, expected] =
            ["in", "out"].map(|role| read_numbered(folder, &format!("{name}.{call}.{role}")));
        if inputs.is_empty() {
            return assert!(call > 0, "{name} has no calls");
        }
        let mut outputs: Vec<_> = method
            .meta()
            .outputs
            .iter()
            .map(|info| vec![0xAA; info.byte_len()])
            .collect();
        let used = allocation_counter::measure(|| {
            let buffers = outputs.iter_mut().map(Vec::as_mut_slice);
            method
                .execute(inputs.iter().map(Vec::as_slice), buffers, &Hints::default())
                .unwrap();
        });
        assert_eq!(used.count_total, 0, "{name} allocates");
        assert_eq!(outputs.len(), expected.len());
        for (index, (output, expected)) in outputs.iter().zip(&expected).enumerate() {
            let place = format!("{name}, call {call}, output {index}");
            match name.starts_with("near_") {
                true => assert_near(output, expected, &place),
                false => assert_eq!(output, expected, "{place}"),
            }
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn exported_programs_give_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/export_cases.py");
    let output = Command::new(required_path("PTERO_TEST_PYTHON"))
        .arg(script)
        .arg(folder.path())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let mut untested: BTreeSet<_> = supported_operators().collect();
    for path in fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let Some(name) = path
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .strip_suffix(".pte")
        else {
            continue;
        };
        let program = Program::open(&path).unwrap();
        check_case(folder.path(), name, &program);
        for operator in &program.method("forward").unwrap().operators {
            untested.remove(operator.to_string().as_str());
        }
        try_mutants(&fs::read(&path).unwrap(), 150);
    }
    assert_eq!(Vec::from_iter(untested), NOT_EXPORTED);
}
