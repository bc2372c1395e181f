//! Sliding layers keep only their window, and Gemma 4's layers share caches.

use ptero_runtime::Program;
use ptero_tests::{Gemma4, Run, Sandbox, Variant, edit_json, inputs};
use serde_json::{Value, json};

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
    let ids = joined(&prompt()[..19]);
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
        assert_eq!(report["warnings"], json!([]), "{index}");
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

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn gemma4_gathers_on_the_host_and_a_prompt_stops_after_the_last_cache() {
    let sandbox = Sandbox::with_sdk();
    Gemma4::default().write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    let options = "--recipe 16a8w.toml --context 24,48 --prefill 12 --emulator";
    let report = export(&sandbox, &format!("--soc SM8750 {options} -o x.pte"));
    assert!(number(&report, "/emulator_kl") < 0.01, "{report:#}");
    sandbox.ptero_run("selftest x.pte").succeeds();

    let program = Program::open(sandbox.path("x.pte")).unwrap();
    let plan = program.method("prefill_forward_ring").unwrap();
    // The embedding and a table for each layer, then the shards: up to the last cache, after it,
    // and the head.
    assert_eq!((plan.instructions.len(), plan.delegates.len()), (5 + 3, 3));
    let ids = joined(&prompt()[..36]);
    let run = format!("run x.pte --prompt-ids {ids} --max-new-tokens 1 --profile profile.json");
    sandbox.ptero_run(&run).succeeds();
    let profile = sandbox.read_json("profile.json");
    let events = profile["traceEvents"].as_array().unwrap().iter();
    let calls = events.filter(|event| event["name"].to_string().contains("QnnBackend at"));
    assert_eq!(calls.count(), 1 + 1 + 3, "{profile:#}");

    let plain = answer(&sandbox, "x.pte", "");
    assert_eq!(answer(&sandbox, "x.pte", "--draft x.cpu.pte"), plain);
}

/// ExecuTorch's runners fill whole caches from the left, and ours fills rings.
#[test]
#[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_PYTHON"]
fn executorch_gives_whole_caches_and_gets_the_logits_of_rings() {
    let sandbox = Sandbox::with_sdk();
    write_quick_recipe(&sandbox, "16a8w");
    let options = "--soc SM8650 --recipe 16a8w.toml --context 48 --prefill 8 --emulator";
    let files = [("gemma4.pte", vec![11, 47]), ("mistral.pte", vec![11, 11])];
    Gemma4::default().write(&sandbox.path("m"));
    export(&sandbox, &format!("{options} -o gemma4.pte"));
    Variant::Mistral.write(&sandbox.path("m"));
    export(&sandbox, &format!("{options} -o mistral.pte"));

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
    let arguments = [script, "prompt.u64", "gemma4.pte", "mistral.pte"];
    python.args(arguments).succeeds();

    for (file, ring_slots) in files {
        assert_eq!(slots(&sandbox, file, "kv_forward"), [47, 47]);
        assert_eq!(slots(&sandbox, file, "kv_forward_ring"), ring_slots);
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
#[ignore = "needs QNN_SDK_ROOT"]
fn a_sliding_layers_bytes_do_not_grow_past_its_window() {
    let sandbox = Sandbox::with_sdk();
    Variant::Mistral.write(&sandbox.path("m"));
    edit_json(
        &sandbox.path("m/config.json"),
        &json!({"sliding_window": 64}),
    );
    write_quick_recipe(&sandbox, "16a8w");
    let options = "--soc SM8750 --recipe 16a8w.toml --context 128,1024 --prefill 32 -o x.pte";
    let report = export(&sandbox, options);
    for method in ["prefill_forward", "verify_forward"] {
        let long = number(&report, &format!("/ddr_read_bytes/{method}"));
        let short = number(&report, &format!("/ddr_read_bytes/{method}_128"));
        assert_eq!(long, short, "{method}");
    }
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
