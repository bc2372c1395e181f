//! `ptero export`, and its files on the twin and on the emulator.

use std::fs;

use ptero_runner_llama::{Module, OwnedTensor, cosine, npy};
use ptero_tests::{Run, Sandbox};
use serde_json::Value;

use crate::{PROGRAMS, arrays, exported, failures};

/// Puts the archive and the samples of `program` into the sandbox, as `m.pt2` and `m.npz`.
fn with(program: &str, sandbox: Sandbox) -> Sandbox {
    for ending in ["pt2", "npz"] {
        let bytes = fs::read(exported(&format!("{program}.{ending}"))).unwrap();
        sandbox.write(&format!("m.{ending}"), bytes);
    }
    sandbox
}

fn call(sandbox: &Sandbox, file: &str, inputs: &[OwnedTensor]) -> Vec<Vec<f32>> {
    let mut module = Module::open(sandbox.path(file)).unwrap();
    module
        .call("forward", inputs)
        .unwrap()
        .iter()
        .map(npy::reals)
        .collect()
}

/// The length of the error, over that of the result.
fn relative_error(expected: &[f32], found: &[f32]) -> f64 {
    let errors = expected.iter().zip(found).map(|(a, b)| (a - b).powi(2));
    let size: f32 = expected.iter().map(|it| it * it).sum();
    (errors.sum::<f32>() / size).sqrt().into()
}

fn operators_on_cpu(report: &Value) -> Vec<&str> {
    let nodes = report["cpu_nodes"].as_array().into_iter().flatten();
    nodes
        .map(|node| node["operator"].as_str().unwrap())
        .collect()
}

#[test]
#[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_PYTHON"]
fn every_case_runs_on_the_twin_and_on_the_emulator() {
    let mut wrong = Vec::new();
    for program in PROGRAMS {
        let sandbox = with(program, Sandbox::with_sdk());
        let command = "export m.pt2 --soc SM8650 --calibration m.npz --json";
        let report = sandbox.ptero(command).succeeds().json();
        for file in ["m-SM8650.cpu.pte", "m-SM8650.pte"] {
            let results = call(&sandbox, file, &arrays(program, "input"));
            let far = failures(program, &results, 0.04, relative_error);
            wrong.extend(far.into_iter().map(|line| format!("{file}, {line}")));
        }
        let on_cpu = operators_on_cpu(&report);
        assert_eq!(
            on_cpu.contains(&"log"),
            matches!(program, "activations" | "arithmetic")
        );
        assert!(
            on_cpu.iter().all(|&it| it == "log"),
            "{:#}",
            report["cpu_nodes"]
        );
        let is_whole = report["shards"].as_array().unwrap().len() == 1;
        assert_eq!(is_whole, on_cpu.is_empty(), "{program}");
        sandbox.ptero("selftest m-SM8650.pte").succeeds();
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_PYTHON"]
fn a_convolutional_network_works_with_8_bits_and_in_fp16_without_samples() {
    let sandbox = with("classifier", Sandbox::with_sdk());
    let expected = npy::reals(&arrays("classifier", "output")[0]);
    for (options, warning) in [
        ("8a8w --calibration m.npz", "dynamic size"),
        ("fp16 --shape image=1,3,16,12", "random inputs"),
    ] {
        let command = format!("export m.pt2 --soc SM8650 --json --recipe {options}");
        let report = sandbox.ptero(&command).succeeds().json();
        assert!(
            report["warnings"].to_string().contains(warning),
            "{report:#}"
        );
        let found = call(&sandbox, "m-SM8650.pte", &arrays("classifier", "input"));
        assert!(cosine(&expected, &found[0]) > 0.999, "{options}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn a_mask_works_though_no_sample_had_padding() {
    let sandbox = with("text", Sandbox::new());
    let ids = Vec::from_iter((0..24 * 16).map(|at| 2 + at * 7 % 48));
    let mut zip = zip::ZipWriter::new(fs::File::create(sandbox.path("full.npz")).unwrap());
    for (name, values) in [("arr_0.npy", ids), ("arr_1.npy", vec![1_i64; 24 * 16])] {
        zip.start_file(name, zip::write::SimpleFileOptions::default())
            .unwrap();
        let array = npy::encode(&OwnedTensor::new([24, 2, 8], &values).unwrap());
        std::io::Write::write_all(&mut zip, &array.unwrap()).unwrap();
    }
    zip.finish().unwrap();
    sandbox
        .ptero("export m.pt2 --backend cpu --calibration full.npz -o m.pte")
        .succeeds();
    let results = call(&sandbox, "m.pte", &arrays("text", "input"));
    let far = failures("text", &results, 0.04, relative_error);
    assert!(!far.iter().any(|line| line.contains("mask")), "{far:?}");
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn samples_that_are_absent_or_unfit_are_refused_with_what_is_needed() {
    let sandbox = with("text", Sandbox::new());
    sandbox.write("other.npz", fs::read(exported("images.npz")).unwrap());
    sandbox.write("ids.npy", fs::read(exported("text/input0.npy")).unwrap());
    sandbox.write("words.txt", "Some text.");
    for (options, status, expected) in [
        ("", 2, "[samples, 2, 8]"),
        ("--calibration other.npz", 1, "numpy.stack"),
        ("--calibration ids.npy", 1, "numpy.stack"),
        ("--calibration words.txt", 1, "numpy.savez"),
        (
            "--calibration m.npz --tokenizer words.txt",
            2,
            "--tokenizer",
        ),
    ] {
        let command = format!("export m.pt2 --backend cpu {options}");
        sandbox
            .ptero(command.trim())
            .exits_with(status)
            .says(&[expected]);
    }
    assert_eq!(sandbox.names().len(), 5);
}
