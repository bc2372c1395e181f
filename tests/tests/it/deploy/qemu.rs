//! The aarch64 runner under `qemu-aarch64`. `cargo xtask test-device` runs these.

use std::env;
use std::process::Command;

use ptero_tests::{Family, Run, Sandbox, TinyModel};

use crate::support::{EXPORT, joined, prepare, prompt};

fn variable(name: &str) -> String {
    env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; `cargo xtask test-device` sets it"))
}

fn aarch64_runner(sandbox: &Sandbox, cpu: &str, arguments: &str) -> Command {
    let mut command = sandbox.command("qemu-aarch64");
    command
        .args(["-L", &variable("QEMU_LD_PREFIX"), "-cpu", cpu])
        .arg(variable("PTERO_TEST_AARCH64_RUNNER"))
        .args(arguments.split(' '))
        .env_remove("QNN_SDK_ROOT");
    command
}

#[test]
#[ignore = "needs QEMU and PTERO_TEST_AARCH64_RUNNER"]
fn every_cpu_gives_the_tokens_and_logits_of_x86() {
    // Random weights have no margin between their best tokens, so any difference shows.
    let sandbox = prepare(Sandbox::new(), &TinyModel::new(Family::Qwen3).random());
    sandbox
        .ptero(&format!("{EXPORT} --backend cpu --max-kl 100 -o m.pte"))
        .succeeds();
    let ids = prompt()
        .into_iter()
        .flat_map(|id| u64::from(id).to_le_bytes());
    sandbox.write("prompt.u64", ids.collect::<Vec<_>>());

    let results = |runner: &dyn Fn(&str) -> Command| {
        let generate = format!(
            "run m.pte --prompt-ids {} --max-new-tokens 20 --json",
            joined(&prompt())
        );
        let dump = "--model_path m.pte --tokenized_prompt prompt.u64 --max_new_tokens 4 --dump_logits_path logits";
        sandbox.write("logits", "");
        runner(dump).succeeds();
        (
            runner(&generate).succeeds().token_ids(),
            sandbox.read("logits"),
        )
    };
    let (tokens, logits) = results(&|arguments| sandbox.ptero_run(arguments));
    assert!(
        tokens.iter().any(|&id| id != tokens[0]) && logits.len() > 10_000,
        "{tokens:?}"
    );
    for cpu in ["cortex-a53", "cortex-a76", "max"] {
        let on_arm = results(&|arguments| aarch64_runner(&sandbox, cpu, arguments));
        assert_eq!(on_arm.0, tokens, "{cpu}");
        assert!(on_arm.1 == logits, "the logits differ on {cpu}");
    }
}

#[test]
#[ignore = "needs QEMU, QNN_SDK_ROOT, PTERO_TEST_AARCH64_RUNNER and PTERO_TEST_AARCH64_SDK"]
fn qualcomms_aarch64_libraries_load_and_the_missing_dsp_is_explained() {
    let sandbox = prepare(Sandbox::with_sdk(), &TinyModel::new(Family::SmolLm2));
    sandbox
        .ptero(&format!("{EXPORT} --soc SM8650 -o m.pte"))
        .succeeds();
    let fails = |arguments| {
        let mut command = aarch64_runner(&sandbox, "max", arguments);
        command
            .env("QNN_SDK_ROOT", variable("PTERO_TEST_AARCH64_SDK"))
            .exits_with(1)
    };
    // Only the library itself can have answered a call with a code.
    let outcome = fails("run m.pte --prompt Hi");
    outcome.says(&[
        "the NPU (Hexagon DSP) cannot be opened",
        "has no DSP",
        "m.cpu.pte",
    ]);
    assert!(
        outcome.stdout.is_empty() && !outcome.stderr.contains("crashed"),
        "{outcome}"
    );
    let outcome = fails("doctor m.pte");
    assert!(outcome.stdout.contains("has no DSP"), "{outcome}");
}
