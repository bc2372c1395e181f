//! `inspect` and `doctor`, and what is said about a file that cannot run.

use ptero_backend_qnn::{Soc, Spec};
use ptero_runner_llama::Manifest;
use ptero_runtime::Program;
use ptero_runtime::schema::{Operator, ProgramBuilder};
use serde_json::{Value, json};

use crate::support::sandbox::Sandbox;
use crate::support::toy::{Toy, byte_tokenizer};
use crate::support::{SMALL, assert_contains, hollow_qnn_program, qnn_program};

fn spec(soc: &str) -> Spec {
    Spec::new(Soc::named(soc).unwrap())
}

/// The errors that `doctor` finds, each as `check: cause; mend`.
#[track_caller]
fn errors(sandbox: &Sandbox, arguments: &str) -> String {
    let outcome = sandbox.run(&format!("doctor {arguments} --json"));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let mut errors = String::new();
    for finding in report["findings"].as_array().unwrap() {
        let [check, cause, mend] =
            ["check", "cause", "mend"].map(|key| finding[key].as_str().unwrap());
        assert!(!cause.is_empty() && !mend.is_empty(), "{finding}");
        if finding["severity"] == "error" {
            errors += &format!("{check}: {cause}; {mend}\n");
        }
    }
    assert_eq!(report["ok"], errors.is_empty());
    assert_eq!(outcome.status, i32::from(!errors.is_empty()));
    errors
}

/// A folder that passes for an SDK of this release until it is loaded.
fn write_sdk(sandbox: &Sandbox, release: &str) {
    std::fs::create_dir_all(sandbox.path().join("sdk")).unwrap();
    for library in ["sdk/libQnnHtp.so", "sdk/libQnnSystem.so"] {
        sandbox.write(library, format!("\0v{release}.250724175447\0"));
    }
}

#[test]
fn inspect_shows_the_chip_the_contract_and_the_verdict() {
    let (sandbox, mut manifest) = (Sandbox::new(), Manifest::new("tiny\x1B[2J", 8));
    (manifest.recipe, manifest.bits_per_weight) = (Some("16a4w".into()), Some(4.6));
    (manifest.quality.kl, manifest.quality.top1) = (Some(0.0912), Some(0.85));
    let mut program = hollow_qnn_program(&spec("SM8750"), "2.37.0");
    sandbox.write_program(
        "m.pte",
        program.add_named_data(Manifest::KEY, manifest.to_bytes()),
    );

    let text = sandbox.run("inspect m.pte").succeeds().stdout;
    assert_contains(
        &text,
        &[
            "SM8750 (Hexagon v79)",
            "2.37.0",
            "hybrid, context 20, prefill 6",
        ],
    );
    assert_contains(
        &text,
        &[
            "16a4w, 4.60 bits",
            "KL 0.0912, top-1 85.0%",
            "2 x u8[1, 2, 3, 19]",
        ],
    );
    assert!(!text.contains('\x1B'));

    let report = sandbox.run("inspect m.pte --json").json();
    assert_eq!(
        [&report["soc"], &report["sdk_version"]],
        ["SM8750", "2.37.0"]
    );
    assert_eq!(report["backends"], json!(["QnnBackend"]));
    assert_eq!(
        [0, 1].map(|it| &report["methods"][it]["name"]),
        ["kv_forward", "prefill_forward"]
    );
}

#[test]
fn doctor_holds_a_file_against_a_chip_that_is_not_attached() {
    let sandbox = Sandbox::new();
    let against = |file, device| {
        sandbox.write_program("m.pte", &hollow_qnn_program(&spec(file), "2.37.0"));
        errors(&sandbox, &format!("m.pte --soc {device}"))
    };
    assert_eq!(against("SM8650", "SM8650"), "");
    assert_eq!(against("SM8550", "SM8750"), "");
    assert_contains(
        &against("SM8750", "SM8650"),
        &["chip:", "v79", "--soc SM8650"],
    );
    assert_contains(&against("SA8295", "SM8650"), &["chip:", "v68"]);
    assert_contains(&against("SA8295", "QCM6490"), &["chip:", "VTCM"]);
    sandbox
        .run("doctor m.pte --soc SM865")
        .fails(2, &["SM8650"]);
}

#[test]
fn older_libraries_are_refused_before_they_are_loaded() {
    let sandbox = Sandbox::new();
    sandbox.write_program("m.pte", &hollow_qnn_program(&spec("SM8650"), "2.37.0"));
    write_sdk(&sandbox, "2.28.0");
    assert_contains(
        &errors(&sandbox, "m.pte --qnn-sdk sdk"),
        &["runtime:", "2.37.0", "2.28.0"],
    );
    sandbox
        .run("run m.pte --prompt-ids 1 --qnn-sdk sdk")
        .fails(1, &["2.37.0", "2.28.0"]);
    write_sdk(&sandbox, "2.37.0");
    assert_eq!(errors(&sandbox, "m.pte --qnn-sdk sdk --soc SM8650"), "");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn shared_weights_never_reach_the_emulator() {
    let (sandbox, mut spec) = (Sandbox::new(), spec("SM8650"));
    spec.weight_sharing = true;
    sandbox.write_program("m.pte", &hollow_qnn_program(&spec, "2.37.0"));
    write_sdk(&sandbox, "2.37.0");
    assert_contains(
        &errors(&sandbox, "m.pte --qnn-sdk sdk"),
        &["emulator:", "--emulator"],
    );
    assert_eq!(errors(&sandbox, "m.pte --soc SM8650"), "");
    sandbox
        .run("run m.pte --prompt-ids 1 --qnn-sdk sdk")
        .fails(1, &["share their weights", "twin"]);
}

#[test]
fn without_the_libraries_the_message_points_to_the_twin() {
    let (sandbox, mut manifest) = (Sandbox::new(), Toy::manifest());
    manifest.twin = Some("toy.pte".into());
    let mut program = hollow_qnn_program(&spec("SM8650"), "2.37.0");
    sandbox.write_program(
        "m.pte",
        program.add_named_data(Manifest::KEY, manifest.to_bytes()),
    );
    assert_contains(&errors(&sandbox, "m.pte"), &["libraries:", "not found"]);
    sandbox
        .run("run m.pte --prompt-ids 1")
        .fails(1, &["not found", "CPU from toy.pte", "copy it here"]);

    // The twin is there now, and still does not run in the file's place.
    Toy::default().write(sandbox.path());
    write_sdk(&sandbox, "2.37.0");
    sandbox
        .run("run m.pte --prompt-ids 1 --qnn-sdk sdk")
        .fails(1, &["cannot load", "CPU from toy.pte\n"]);
}

#[test]
fn what_cannot_run_is_named_with_the_way_forward() {
    let toy = Program::from_bytes(Toy::default().builder().to_vec().unwrap()).unwrap();
    let mut plan = toy.method("forward").unwrap().clone();
    plan.operators[0] = Operator::new("aten::topk", "values");
    let mut unknown_operator = ProgramBuilder::from_program(&toy);
    unknown_operator.add_method(plan);
    let mut too_new = Toy::default().builder();
    too_new.add_named_data(Manifest::KEY, r#"{"format_version": 9}"#);
    let mut on_device = spec("SM8650");
    on_device.prepare_on_device = true;

    let sandbox = Sandbox::new();
    for (program, message) in [
        (
            SMALL.builder("VulkanBackend", vec![0], Vec::new()),
            ["VulkanBackend", "--backend cpu"],
        ),
        (unknown_operator, ["aten::topk.values", "ptero export"]),
        (
            qnn_program(&on_device, 0x1234_abcd_u32.to_le_bytes().into()),
            ["qcir", "--online_prepare"],
        ),
        (too_new, ["version 9", "update ptero"]),
    ] {
        sandbox.write_program("m.pte", &program);
        sandbox.run("run m.pte --prompt-ids 1").fails(1, &message);
        assert_contains(&errors(&sandbox, "m.pte"), &message);
        sandbox.run("inspect m.pte").succeeds();
    }
}

#[test]
fn doctor_tells_a_damaged_or_unfinished_download_from_a_good_file() {
    let sandbox = Sandbox::with_toy(Toy::default());
    assert_eq!(errors(&sandbox, "toy.pte"), "");
    let good = Toy::default().builder().to_vec().unwrap();

    let mut damaged = good.clone();
    damaged[good.len() / 2] ^= 1;
    sandbox.write("m.pte", damaged);
    assert_contains(
        &errors(&sandbox, "m.pte"),
        &["checksums:", "damaged", "again"],
    );
    sandbox
        .run("run m.pte -p Hi")
        .fails(1, &["m.pte", "damaged"]);

    // A downloader may reserve the whole length first.
    let mut reserved = good.clone();
    reserved[good.len() / 2..].fill(0);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for (bytes, cause) in [
        (&reserved[..], "damaged"),
        (&good[..good.len() - 1], "download"),
        (&good[..100], "download"),
        (b"", "empty"),
        (pointer.as_bytes(), "LFS"),
        (
            b"<!DOCTYPE html><html><body>Access to this model is restricted.</body></html>",
            "HTML",
        ),
    ] {
        sandbox.write("m.pte", bytes);
        assert_contains(&errors(&sandbox, "m.pte"), &[cause]);
        sandbox.run("run m.pte -p Hi").fails(1, &[cause]);
    }
}

#[test]
fn doctor_checks_a_tokenizer_against_the_vocabulary() {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox.write("t.json", byte_tokenizer(&["<a>", "<b>", "<c>"]));
    assert_contains(
        &errors(&sandbox, "toy.pte --tokenizer t.json"),
        &["tokenizer:", "259", "258"],
    );
}
