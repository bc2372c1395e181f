//! Sliding layers keep only their window, and Gemma 4's layers share caches.

use ptero_runtime::Program;
use ptero_tests::{Gemma4, Run, Sandbox, Variant, inputs};
use serde_json::Value;

use crate::support::{joined, number, prompt, write_quick_recipe};

fn export(sandbox: &Sandbox, options: &str) -> Value {
    let arguments = format!("export m --json {options}");
    sandbox.ptero(&arguments).succeeds().json()
}

/// The slots of each layer's keys, as `method` takes them. Every head here has 16 or 32 channels.
fn slots(sandbox: &Sandbox, file: &str, method: &str) -> Vec<usize> {
    let program = Program::open(sandbox.path(file)).unwrap();
    let plan = program.method(method).unwrap();
    let caches = &plan.inputs[4..];
    let keys = caches[..caches.len() / 2].iter();
    keys.map(|&it| plan.tensor(it).unwrap().shape[3]).collect()
}

fn answer(sandbox: &Sandbox, file: &str, options: &str) -> Vec<u32> {
    let ids = joined(&prompt()[..9]);
    let run = format!("run {file} --prompt-ids {ids} --max-new-tokens 20 --json {options}");
    sandbox.ptero_run(&run).succeeds().token_ids()
}

/// The twin runs with rings and shared caches, and the float model keeps every position.
#[test]
fn gemma4_keeps_its_logits_on_the_twin_in_every_shape() {
    for (index, model) in Gemma4::other_shapes().iter().enumerate() {
        let sandbox = Sandbox::new();
        model.write(&sandbox.path("m"));
        write_quick_recipe(&sandbox, "16a16w");
        let options = "--backend cpu --recipe 16a16w.toml --context 80 --prefill 16 -o x.pte";
        let report = export(&sandbox, options);
        assert!(number(&report, "/kl") < 1e-3, "{index}: {report:#}");
        assert!(!report["warnings"].to_string().contains("matched nothing"));
    }
}

#[test]
fn gemma4_is_as_good_at_position_4000_as_at_500() {
    let sandbox = Sandbox::new();
    Gemma4::default().write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    let report = export(&sandbox, "--backend cpu --recipe 16a8w.toml -o x.pte");
    let by_position = report["kl_by_position"].as_object().unwrap();
    let first = number(&report, "/kl_by_position/0");
    println!("{by_position:?}");
    assert!(by_position.len() > 2 && first < 0.01, "{report:#}");
    assert!(
        by_position
            .values()
            .all(|kl| kl.as_f64() < Some(2.0 * first))
    );
    assert_eq!(slots(&sandbox, "x.pte", "kv_forward"), [11, 4095]);
}

fn assert_gathers_on_the_host_and_stops_early(sandbox: &Sandbox, file: &str) {
    let program = Program::open(sandbox.path(file)).unwrap();
    let plan = program.method("prefill_forward_ring").unwrap();
    // The embedding and a table for each layer, then the shards: up to the last cache, after it,
    // and the head.
    assert_eq!((plan.instructions.len(), plan.delegates.len()), (5 + 3, 3));
    let ids = joined(&prompt()[..36]);
    let run = format!("run {file} --prompt-ids {ids} --max-new-tokens 1 --profile profile.json");
    sandbox.ptero_run(&run).succeeds();
    let profile = sandbox.read_json("profile.json");
    let events = profile["traceEvents"].as_array().unwrap().iter();
    let calls = events.filter(|event| event["name"].to_string().contains("QnnBackend at"));
    assert_eq!(calls.count(), 1 + 1 + 3, "{profile:#}");
}

/// ExecuTorch's runners fill whole caches from the left, and ours fills rings.
fn assert_executorch_gets_our_logits(sandbox: &Sandbox, files: &[&str]) {
    let ids = prompt().into_iter().take(32).map(u64::from);
    sandbox.write("prompt.u64", Vec::from_iter(ids.flat_map(u64::to_le_bytes)));
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/run_static_llm.py"
    );
    let mut python = sandbox.command(inputs::python());
    python.env(
        "LD_LIBRARY_PATH",
        inputs::sdk().join("lib/x86_64-linux-clang"),
    );
    python.args([script, "prompt.u64"]).args(files).succeeds();
    for file in files {
        assert_eq!(slots(sandbox, file, "kv_forward"), [47, 47]);
        for (eval_mode, method) in [(0, "kv_forward"), (1, "prefill_forward")] {
            let arguments = format!(
                "--model_path {file} --tokenized_prompt prompt.u64 --max_new_tokens 1 \
                 --eval_mode {eval_mode} --dump_logits_path logits.u16"
            );
            sandbox.ptero_run(&arguments).succeeds();
            let theirs = sandbox.read(&file.replace("pte", method));
            assert!(sandbox.read("logits.u16") == theirs, "{file}: {method}");
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_PYTHON"]
fn rings_and_shared_caches_hold_on_the_emulator_under_both_runners() {
    let sandbox = Sandbox::with_sdk();
    write_quick_recipe(&sandbox, "16a8w");
    let options = "--soc SM8750 --recipe 16a8w.toml --prefill 16 --emulator";
    Gemma4::default().write(&sandbox.path("m"));
    let report = export(&sandbox, &format!("{options} --context 48 -o gemma4.pte"));
    assert!(number(&report, "/emulator_kl") < 1e-3, "{report:#}");
    assert_eq!(slots(&sandbox, "gemma4.pte", "kv_forward_ring"), [11, 47]);
    assert_gathers_on_the_host_and_stops_early(&sandbox, "gemma4.pte");

    // Every layer slides, and the short prefill method has fewer slots than the window.
    Variant::Mistral.write(&sandbox.path("m"));
    let report = export(&sandbox, &format!("{options} --context 24,48 -o all.pte"));
    assert_eq!(slots(&sandbox, "all.pte", "kv_forward_ring"), [11, 11]);
    assert_eq!(slots(&sandbox, "all.pte", "prefill_forward_24"), [8, 8]);
    let bytes = &report["ddr_read_bytes"];
    assert_eq!(bytes["verify_forward"], bytes["verify_forward_24"]);
    sandbox.ptero_run("selftest all.pte").succeeds();
    let plain = answer(&sandbox, "all.pte", "");
    assert_eq!(answer(&sandbox, "all.pte", "--draft all.cpu.pte"), plain);

    assert_executorch_gets_our_logits(&sandbox, &["gemma4.pte", "all.pte"]);
}

/// Without a twin, the float model's whole caches are laid out as rings for the emulator.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn gemma4_holds_in_fp16() {
    let sandbox = Sandbox::with_sdk();
    Gemma4::default().write(&sandbox.path("m"));
    let options = "--soc SM8650 --recipe fp16 --context 48 --prefill 16 -o x.pte";
    let report = export(&sandbox, options);
    assert!(number(&report, "/emulator_float_kl") < 2e-3, "{report:#}");
}
