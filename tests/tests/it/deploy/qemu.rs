//! The aarch64 runner under `qemu-aarch64`. `cargo xtask test-device` runs these.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::{env, fs};

use ptero_tests::{Family, Outcome, Run, Sandbox, TinyModel};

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

fn android_runner(sandbox: &Sandbox, cpu: &str, arguments: &str) -> Command {
    let mut command = sandbox.command("qemu-aarch64");
    command
        .args(["-L", &variable("PTERO_TEST_BIONIC"), "-cpu", cpu])
        .arg(variable("PTERO_TEST_ANDROID_RUNNER"))
        .args(arguments.split(' '));
    command
}

#[test]
#[ignore = "needs QEMU and PTERO_TEST_AARCH64_RUNNER"]
fn every_cpu_gives_the_tokens_and_logits_of_x86() {
    compare_with_x86(aarch64_runner);
}

#[test]
#[ignore = "needs QEMU, PTERO_TEST_BIONIC and PTERO_TEST_ANDROID_RUNNER"]
fn on_bionic_the_logits_are_those_of_x86_and_the_supervisor_works() {
    let sandbox = compare_with_x86(android_runner);
    let mut chat = android_runner(&sandbox, "max", "chat m.pte --max-new-tokens 8");
    let chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut chat = chat.stderr(Stdio::piped()).spawn().unwrap();
    // The chat waits on this, so only a signal can end it.
    let mut stdin = chat.stdin.take().unwrap();
    stdin.write_all(b"Hi\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let worker = fs::read_to_string(format!("/proc/{0}/task/{0}/children", chat.id())).unwrap();
    sandbox
        .command("sh")
        .args(["-c", &format!("kill -KILL {worker}")])
        .succeeds();
    let output = chat.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    Outcome::from(output).has_one_error(&["killed"]);
}

/// Leaves the twin `m.pte` in the sandbox.
fn compare_with_x86(arm_runner: fn(&Sandbox, &str, &str) -> Command) -> Sandbox {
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
        let on_arm = results(&|arguments| arm_runner(&sandbox, cpu, arguments));
        assert_eq!(on_arm.0, tokens, "{cpu}");
        assert!(on_arm.1 == logits, "the logits differ on {cpu}");
    }
    sandbox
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
