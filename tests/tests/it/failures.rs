//! Each failure gives one message, and leaves earlier files as they were.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use ptero_tests::{Binary, Family, LocalHub, Run, Sandbox, TinyModel};

use crate::support::{EXPORT, joined, prepare};

const EARLIER: &str = "an earlier file";

fn sandbox(layers: usize) -> Sandbox {
    let sandbox = prepare(
        Sandbox::new(),
        &TinyModel::new(Family::Qwen25).layers(layers),
    );
    sandbox.write("x.pte", EARLIER);
    sandbox
}

fn files_under(folder: &Path) -> usize {
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .map(|path| if path.is_dir() { files_under(&path) } else { 1 })
        .sum()
}

#[track_caller]
fn assert_untouched(sandbox: &Sandbox) {
    assert_eq!(sandbox.names(), ["16a4w.toml", "m", "x.pte"]);
    assert_eq!(sandbox.read("x.pte"), EARLIER.as_bytes());
}

#[test]
fn bad_arguments_are_refused_before_any_work() {
    let sandbox = sandbox(1);
    for (arguments, status, expected) in [
        ("m", 2, &["--soc", "no default"][..]),
        ("m --soc SM8560", 2, &["SM8560", "SM8650"]),
        (
            "m --soc SM8650",
            1,
            &["--accept-qnn-license", "QNN_SDK_ROOT"],
        ),
        (
            "m --soc SM8650 --qnn-sdk m",
            1,
            &["--qnn-sdk", "libQnnHtp.so"],
        ),
        (
            "nowhere --backend cpu",
            1,
            &["`nowhere` is no file or folder"],
        ),
        (
            "maker/tiny --backend cpu",
            1,
            &["maker/tiny", "HF_HUB_OFFLINE"],
        ),
        ("m --backend cpu --recipe 4a4w", 2, &["4a4w", "16a4w"]),
        ("m --soc SM8650 --optimization-level 4", 2, &["1, 2 or 3"]),
        ("m --backend cpu --recipe fp16", 2, &["fp16"]),
        (
            "m --soc SM8350 --recipe fp16",
            1,
            &["SM8350", "no fp16", "16a8w"],
        ),
        ("m --backend cpu --context 5000", 2, &["--context", "4096"]),
        (
            "m --backend cpu --context 64 --prefill 64",
            2,
            &["--prefill"],
        ),
        ("m --backend cpu --calibration lost.txt", 1, &["lost.txt"]),
    ] {
        let outcome = sandbox
            .ptero(&format!("export {arguments} -o x.pte --json"))
            .exits_with(status);
        assert_eq!(outcome.has_one_error(expected).stdout, "");
        assert_untouched(&sandbox);
    }
    for output in ["lost/x.pte", "m"] {
        let outcome = sandbox
            .ptero(&format!("export m --backend cpu -o {output}"))
            .exits_with(1);
        assert!(
            !outcome
                .has_one_error(&[&output[..1]])
                .stderr
                .contains("calibrat")
        );
        assert_untouched(&sandbox);
    }
    assert_eq!(files_under(&sandbox.home()), 0);
}

#[test]
fn a_tokenizer_of_another_model_is_refused() {
    let (sandbox, other) = (sandbox(1), Sandbox::new());
    TinyModel::new(Family::Llama32).write_meta(&other.path(""));
    let mut export = sandbox.ptero("export m --backend cpu -o x.pte --tokenizer");
    let outcome = export.arg(other.path("tokenizer.model")).exits_with(1);
    outcome.has_one_error(&["tokenizer", "576", "352"]);
    assert_untouched(&sandbox);
}

#[test]
fn a_missing_or_gated_model_is_explained() {
    let (sandbox, hub) = (sandbox(1), LocalHub::start());
    hub.publish("maker/gated", &sandbox.path("m"));
    hub.gate("maker/gated", "token");
    for (id, expected) in [
        ("maker/missing", "spelling"),
        ("maker/gated", "accept its terms"),
    ] {
        let mut export = sandbox.ptero(&format!("export {id} --backend cpu -o x.pte"));
        let outcome = export.envs(hub.variables()).exits_with(1);
        outcome.has_one_error(&[id, expected, "HF_TOKEN"]);
        assert_untouched(&sandbox);
    }
}

#[test]
fn a_prompt_longer_than_the_context_is_refused() {
    let sandbox = sandbox(1);
    sandbox
        .ptero(&format!("{EXPORT} --backend cpu -o x.pte"))
        .succeeds();
    let outcome = sandbox
        .ptero(&format!("run x.pte --prompt-ids {}", joined(&[7; 70])))
        .exits_with(1);
    assert_eq!(outcome.has_one_error(&["70", "64", "--context"]).stdout, "");
}

/// A limit on the size of files fails a write part-way, as a full disk does, and needs no mount.
#[test]
fn a_write_that_fails_leaves_no_partial_file() {
    let sandbox = sandbox(1);
    // The first limit stops the cached weights, and the second lets them pass and stops a program.
    for blocks in [8, 100] {
        let mut shell = sandbox.command("sh");
        shell.arg("-c").arg(format!(
            r#"ulimit -f {blocks}; exec "$0" {EXPORT} --backend cpu -o x.pte"#
        ));
        shell
            .arg(Binary::Ptero.path())
            .exits_with(1)
            .has_one_error(&["too large"]);
        assert_untouched(&sandbox);
        assert_eq!(files_under(&sandbox.home()) > 0, blocks == 100);
    }
}

#[test]
fn ctrl_c_leaves_no_partial_file() {
    let sandbox = sandbox(4);
    // Tests that run in the background inherit an ignored SIGINT.
    let mut export = sandbox.command("env");
    export.arg("--default-signal=INT").arg(Binary::Ptero.path());
    export.args("export m --backend cpu --recipe 16a8w -o x.pte".split(' '));
    let mut child = export
        .process_group(0)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("calibrating")));
    // A terminal signals the whole group.
    let signal = format!("kill -s INT -- -{}", child.id());
    Command::new("sh").args(["-c", &signal]).succeeds();

    let rest: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    assert_eq!(child.wait().unwrap().code(), Some(130), "{rest:?}");
    assert!(
        rest.last().unwrap().starts_with("interrupted while"),
        "{rest:?}"
    );
    assert_untouched(&sandbox);
}
