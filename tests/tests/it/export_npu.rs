//! Exports through Qualcomm's compiler, run on its emulator.

use ptero_tests::{Family, Run, Sandbox, TinyModel, inputs};
use serde_json::Value;

use crate::support::{EXPORT, assert_answers, prepare, prompt, write_quick_recipe};

fn export(sandbox: &Sandbox, options: &str) -> Value {
    sandbox
        .ptero(&format!("{EXPORT} --json {options}"))
        .succeeds()
        .json()
}

/// The codes that `ptero-run` gets at each position of `prompt.u64`.
fn logits(sandbox: &Sandbox, file: &str, eval_mode: u8) -> Vec<u8> {
    let arguments = format!(
        "--model_path {file} --tokenized_prompt prompt.u64 --max_new_tokens 1 \
         --eval_mode {eval_mode} --dump_logits_path logits.u16"
    );
    sandbox.ptero_run(&arguments).succeeds();
    sandbox.read("logits.u16")
}

fn write_prompt(sandbox: &Sandbox) {
    let ids = prompt()
        .into_iter()
        .take(32)
        .flat_map(|id| u64::from(id).to_le_bytes());
    sandbox.write("prompt.u64", ids.collect::<Vec<_>>());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn an_export_reports_and_a_second_chip_only_compiles() {
    let model = TinyModel::new(Family::SmolLm2);
    let sandbox = prepare(Sandbox::with_sdk(), &model);
    let report = export(&sandbox, "--soc SM8650 -o x.pte");
    let files = [
        "16a4w.toml",
        "m",
        "x.cpu.pte",
        "x.pte",
        "x.report.html",
        "x.report.json",
    ];
    assert_eq!(sandbox.names(), files);
    assert_eq!(report, sandbox.read_json("x.report.json"));
    for (pointer, range) in [
        ("/kl", 0.0..=0.05),
        ("/top1", 0.99..=1.0),
        ("/emulator_top1", 0.99..=1.0),
        ("/bits_per_weight", 4.0..=4.5),
        ("/stages/calibrate", 1e-3..=f64::MAX),
        ("/ddr_read_bytes/kv_forward", 1e4..=1e7),
        ("/ddr_read_bytes/prefill_forward", 1e4..=1e7),
    ] {
        let value = report.pointer(pointer).and_then(Value::as_f64);
        assert!(
            value.is_some_and(|it| range.contains(&it)),
            "{pointer} in {report:#}"
        );
    }
    assert!(report["sample"] != "" && report["sample"] == report["float_sample"]);
    assert_answers(&sandbox, "x.cpu.pte", &model);
    let outcome = sandbox.ptero("run x.pte --prompt Hi").exits_with(1);
    outcome.has_one_error(&["--emulator", "x.cpu.pte"]);

    let second = export(&sandbox, "--soc SM8750 --emulator -o y.pte");
    assert_eq!(
        (&second["cached"], &second["kl"]),
        (&true.into(), &report["kl"])
    );
    assert!(second["stages"]["compile"].is_number() && second["stages"]["calibrate"].is_null());
    assert_answers(&sandbox, "y.pte", &model);

    export(
        &sandbox,
        "--soc SM8750 --emulator --optimization-level 2 -o z.pte",
    );
    let shards = |name| sandbox.read_json(name)["shards"].clone();
    assert_ne!(shards("y.report.json"), shards("z.report.json"));
    assert_answers(&sandbox, "z.pte", &model);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_other_recipe_compiles_and_answers() {
    for (recipe, family, mode) in [
        ("16a8w", Family::Llama2, "kv"),
        ("16a16w", Family::Qwen25, "hybrid"),
        ("8a8w", Family::Llama32, "kv"),
        ("fp16", Family::Qwen3, "hybrid"),
    ] {
        let (sandbox, model) = (Sandbox::with_sdk(), TinyModel::new(family).layers(1));
        model.write_hugging_face(&sandbox.path("m"));
        write_quick_recipe(&sandbox, recipe);
        let options = format!("--recipe {recipe}.toml --mode {mode} --context 64 --emulator");
        sandbox
            .ptero(&format!("export m --soc SM8650 {options} -o x.pte"))
            .succeeds();
        assert_answers(&sandbox, "x.pte", &model);
        match recipe {
            "fp16" => assert!(!sandbox.path("x.cpu.pte").exists()),
            _ => assert_answers(&sandbox, "x.cpu.pte", &model),
        }
    }
}

/// With random weights, every code of the logits depends on every layer.
#[test]
#[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_PYTHON"]
fn executorch_gets_our_logits_and_shards_do_not_change_them() {
    let model = TinyModel::new(Family::Llama32).random();
    let sandbox = prepare(Sandbox::with_sdk(), &model);
    write_prompt(&sandbox);
    // So few bytes leave most rows of the table four bits, which the file then packs.
    let options = "--soc SM8650 --emulator --prefill 16 --max-kl 9 --target-read 100kB";
    let report = export(&sandbox, &format!("{options} -o whole.pte"));
    let program = ptero_runtime::Program::open(sandbox.path("whole.pte")).unwrap();
    let mut operators = program.method("kv_forward").unwrap().operators.iter();
    assert!(operators.any(|it| it.name == "aten::bitwise_and"));
    assert!(report["emulator_kl"].as_f64().unwrap() < 0.01, "{report:#}");
    export(&sandbox, &format!("{options} -o sharded.pte --shards 2"));

    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/run_static_llm.py"
    ));
    python.env(
        "LD_LIBRARY_PATH",
        inputs::sdk().join("lib/x86_64-linux-clang"),
    );
    python
        .args(["prompt.u64", "whole.pte", "sharded.pte"])
        .succeeds();
    for (eval_mode, method) in [(0, "kv_forward"), (1, "prefill_forward")] {
        let ours = logits(&sandbox, "whole.pte", eval_mode);
        assert_eq!(ours.len(), 32 * model.vocab_size() * 2);
        assert!(
            ours == logits(&sandbox, "sharded.pte", eval_mode),
            "{method}"
        );
        for file in ["whole", "sharded"] {
            assert!(
                ours == sandbox.read(&format!("{file}.{method}")),
                "{file}.{method}"
            );
        }
    }
}
