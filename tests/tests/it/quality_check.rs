//! The quality check covers what ships, and a file proves itself.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ptero_runtime::Program;
use ptero_tests::{Binary, Dtype, Family, Run, Sandbox, TinyModel, Weights, write_safetensors};
use serde_json::Value;

use crate::support::{EXPORT, number, prepare, write_quick_recipe};

const WEIGHTS: &str = "m/model.safetensors";

fn random(layers: usize) -> TinyModel {
    TinyModel::new(Family::Llama2).layers(layers).random()
}

fn export(sandbox: &Sandbox, options: &str, status: i32) -> Value {
    let mut command = sandbox.ptero(&format!("export m --json -o x.pte {options}"));
    command.exits_with(status).json()
}

fn keys(map: &Value) -> Vec<&str> {
    let mut keys: Vec<_> = map
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect();
    keys.sort_unstable();
    keys
}

/// Every seventh row of each projection is zero, and the next two are far smaller than the others.
fn with_degenerate_rows(model: &TinyModel) -> Weights {
    let mut weights = model.weights();
    for (_, weight) in weights
        .iter_mut()
        .filter(|it| it.0.contains("proj") || it.0.contains("head"))
    {
        let factors = [0.0, 1e-6, 1e-7, 1.0, 1.0, 1.0, 1.0].into_iter().cycle();
        for (row, factor) in weight.values.chunks_mut(weight.shape[1]).zip(factors) {
            row.iter_mut().for_each(|value| *value *= factor);
        }
    }
    weights
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn degenerate_rows_pass_in_every_method_and_the_file_passes_its_selftest() {
    for (seed, soc) in [(1, "SA8295"), (2, "SM8650")] {
        let model = random(1).seed(seed);
        let sandbox = prepare(Sandbox::with_sdk(), &model);
        write_safetensors(
            &sandbox.path(WEIGHTS),
            &with_degenerate_rows(&model),
            Dtype::F32,
        );
        let options =
            format!("--recipe 16a4w.toml --context 64 --prefill 16 --emulator --soc {soc}");
        let report = export(&sandbox, &options, 0);
        assert_eq!(
            keys(&report["checked_methods"]),
            ["kv_forward", "prefill_forward"]
        );
        for method in keys(&report["checked_methods"]) {
            assert!(
                number(&report, &format!("/checked_methods/{method}")) < 0.01,
                "{report:#}"
            );
        }
        let checked = report["checked"].to_string();
        assert!(
            checked.contains("kv_forward on Qualcomm's emulator, after 48 cached"),
            "{checked}"
        );

        let result = sandbox.ptero_run("selftest x.pte --json").succeeds().json();
        assert_eq!(
            (&result["backend"], &result["soc"]),
            (&"qnn-emulator".into(), &soc.into())
        );
        assert_eq!(result["methods"].as_array().unwrap().len(), 2);
        assert!(number(&result, "/kl") < 0.01, "{result:#}");
    }
}

/// Qualcomm's compiler gets a single KV head wrong at level 3.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_miscompile_is_rejected_by_each_limit_and_its_layer_is_named() {
    let sandbox = prepare(
        Sandbox::with_sdk(),
        &TinyModel::new(Family::SmolLm2).layers(1).random(),
    );
    write_quick_recipe(&sandbox, "16a8w");
    let options =
        "export m --recipe 16a8w.toml --context 64 --soc SA8295 --optimization-level 3 -o x.pte";
    let outcome = sandbox
        .ptero(&format!("{options} --max-kl 99 --dump-layers out"))
        .exits_with(3);
    outcome.has_one_error(&[
        "apart, above 0.05",
        "layers.0.attended",
        "--max-emulator-kl",
    ]);
    for source in ["twin", "emulator"] {
        let dump = sandbox.read(&format!("out/layers.0.attended.{source}.npy"));
        assert!(dump.starts_with(b"\x93NUMPY") && dump.len() > 128);
    }
    let outcome = sandbox
        .ptero(&format!("{options} --max-kl 0.03 --max-emulator-kl 99"))
        .exits_with(3);
    outcome.has_one_error(&["the emulator's KL from the float model", "--max-kl"]);
    assert!(!sandbox.path("x.pte").exists());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn max_kl_does_not_lift_the_emulators_limit() {
    let sandbox = prepare(Sandbox::with_sdk(), &random(1));
    let options = "--recipe 16a4w.toml --context 64 --soc SM8650 --max-kl 0.26";
    assert_eq!(export(&sandbox, options, 0)["max_emulator_kl"], 0.03);
    let report = export(&sandbox, &format!("{options} --max-emulator-kl 0"), 3);
    assert_eq!(keys(&report["needed_limits"]), ["max_emulator_kl"]);
}

/// Probabilities of 8 bits vanish once attention is spread over many tokens.
#[test]
fn the_limit_applies_to_the_worst_range_of_positions() {
    let sandbox = prepare(Sandbox::new(), &random(1));
    write_quick_recipe(&sandbox, "8a8w");
    let options = "--recipe 8a8w.toml --context 2048 --backend cpu";
    let report = export(&sandbox, &format!("{options} --max-kl 9"), 0);
    assert_eq!(keys(&report["kl_by_position"]), ["0", "1024", "512"]);
    let [first, last, mean] =
        ["/kl_by_position/0", "/kl_by_position/1024", "/kl"].map(|it| number(&report, it));
    assert!(first < mean && mean < last, "{report:#}");

    let report = export(
        &sandbox,
        &format!("{options} --max-kl {}", f64::midpoint(mean, last)),
        3,
    );
    assert!(
        report["failures"][0]
            .as_str()
            .unwrap()
            .contains("in the range from position")
    );
}

#[test]
fn weights_edited_in_place_are_quantized_again() {
    let sandbox = prepare(Sandbox::new(), &random(1));
    let options = "--recipe 16a4w.toml --context 16 --backend cpu --max-kl 9";
    export(&sandbox, options, 0);
    let (path, mut bytes) = (sandbox.path(WEIGHTS), sandbox.read(WEIGHTS));
    let time = path.metadata().unwrap().modified().unwrap();
    // The sign of the first weight of the first tensor, far from any sample of its middle.
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    bytes[8 + header + 1] ^= 0x80;
    fs::write(&path, bytes).unwrap();
    File::open(&path).unwrap().set_modified(time).unwrap();
    assert_eq!(export(&sandbox, options, 0)["cached"], false);
}

#[test]
fn the_twin_passes_its_selftest_until_its_weights_are_damaged() {
    let sandbox = prepare(Sandbox::new(), &random(1));
    let outcome = sandbox
        .ptero(&format!("{EXPORT} --backend cpu --max-kl 9 -o x.pte"))
        .succeeds();
    assert!(outcome.stdout.ends_with("x.report.html\n"), "{outcome}");
    assert_eq!(
        sandbox.read_json("x.report.json")["samples"]
            .as_array()
            .unwrap()
            .len(),
        4
    );

    let result = sandbox.ptero("selftest x.pte --json").succeeds().json();
    assert_eq!(
        (&result["ok"], &result["backend"], &result["top1"]),
        (&true.into(), &"cpu".into(), &1.0.into())
    );
    let program = Program::open(sandbox.path("x.pte")).unwrap();
    assert!(program.named_data("ptero.probe").unwrap().len() < 200_000);

    let blob = program.data(program.method("kv_forward").unwrap().delegates[0].blob);
    let (mut bytes, weights) = (sandbox.read("x.pte"), &blob[blob.len() - 6000..][..2000]);
    let at = bytes
        .windows(weights.len())
        .position(|it| it == weights)
        .unwrap();
    bytes[at..at + weights.len()]
        .iter_mut()
        .for_each(|it| *it ^= 0x55);
    sandbox.write("damaged.pte", bytes);
    let result = sandbox
        .ptero_run("selftest damaged.pte --json")
        .exits_with(3)
        .json();
    assert!(
        result["ok"] == false && result["failures"].to_string().contains("checksums"),
        "{result:#}"
    );
}

#[test]
fn a_killed_export_resumes_and_gives_the_same_file() {
    let sandbox = prepare(Sandbox::new(), &TinyModel::new(Family::Qwen25).layers(4));
    let arguments = "export m --recipe 16a8w --context 64 --backend cpu -o x.pte";
    let mut child = sandbox
        .ptero(arguments)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("calibrating")));
    let cache = sandbox.home().join(".cache/ptero/quantized");
    let is_solved = |entry: fs::DirEntry| {
        entry
            .path()
            .join("layers.0.mlp.down.weight.tensor")
            .exists()
    };
    while !cache.read_dir().unwrap().flatten().any(is_solved) {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().unwrap();
    // The pipe closes once the supervised process has ended too.
    lines.for_each(drop);
    child.wait().unwrap();

    sandbox.ptero(arguments).succeeds().says(&["resumes"]);
    let resumed = sandbox.read("x.pte");
    sandbox.ptero(&format!("{arguments} --no-cache")).succeeds();
    assert!(resumed == sandbox.read("x.pte"));
}

#[test]
fn plans_count_the_context_and_a_lack_of_memory_is_named() {
    let sandbox = prepare(Sandbox::new(), &random(1));
    let mut config = sandbox.read_json("m/config.json");
    config["max_position_embeddings"] = 131_072.into();
    sandbox.write("m/config.json", config.to_string());
    let start = "export m --recipe 16a4w.toml --backend cpu -o x.pte";
    let outcome = sandbox
        .ptero(&format!("{start} --context 65536"))
        .exits_with(2);
    assert!(
        !outcome
            .has_one_error(&["--context", "64000"])
            .stderr
            .contains("calibrat")
    );

    let mut shell = sandbox.command("sh");
    shell.arg("-c").arg(format!(
        r#"ulimit -v 400000; exec "$0" {start} --context 60000 --prefill 4096"#
    ));
    let outcome = shell
        .arg(Binary::Ptero.path())
        .env("RAYON_NUM_THREADS", "1")
        .exits_with(1);
    outcome
        .says(&["GB of memory"])
        .has_one_error(&["close other programs"]);
    assert!(!outcome.stderr.contains("bug"), "{outcome}");
}
