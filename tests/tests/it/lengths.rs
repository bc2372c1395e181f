//! Several lengths in one file, and where the table and the head go.

use ptero_tests::{Family, Run, Sandbox, TinyModel};
use serde_json::{Value, json};

use crate::support::{joined, prepare, prompt};

fn export(sandbox: &Sandbox, options: &str) -> Value {
    let command = format!("export m --recipe 16a4w.toml --json {options}");
    sandbox.ptero(&command).succeeds().json()
}

fn keys(map: &Value) -> Vec<&str> {
    map.as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect()
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_default_is_a_ladder_where_methods_share_their_weights() {
    let model = TinyModel::new(Family::Llama32).layers(1).random();
    let sandbox = prepare(Sandbox::with_sdk(), &model);
    let report = export(&sandbox, "--soc SM8650 --max-kl 9 -o x.pte");
    assert_eq!(report["contexts"], json!([512, 2048, 4096]));
    assert_eq!(report["prefill"], 128);
    let methods = keys(&report["ddr_read_bytes"]);
    assert_eq!(methods.len(), 7);
    assert_eq!(keys(&report["checked_methods"]), methods);
    let bytes = |key: &str, method: &str| report[key][method].as_u64().unwrap();
    assert!(bytes("ddr_read_bytes", "verify_forward_512") < bytes("ddr_read_bytes", "kv_forward"));
    assert!(bytes("head_bytes", "prefill_forward") > 128 * 2 * model.vocab_size() as u64);
    let speed = &report["estimated_speed"];
    assert!(speed["decode_tokens_per_s"].as_f64() > speed["full_context_tokens_per_s"].as_f64());
    assert!(speed["method"].as_str().unwrap().contains("estimate"));
    let program = ptero_runtime::Program::open(sandbox.path("x.pte")).unwrap();
    let operators = &program.method("kv_forward").unwrap().operators;
    assert_eq!(operators[0].name, "aten::embedding");

    let unshared = export(&sandbox, "--soc SM8450 --max-kl 9 -o y.pte");
    assert_eq!(
        keys(&unshared["checked_methods"]),
        ["kv_forward", "prefill_forward"]
    );
    assert_eq!(unshared["contexts"], json!([4096]));
}

/// With random weights, every token depends on every slot of the cache.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn an_answer_that_climbs_the_ladder_has_the_tokens_of_one_length() {
    let model = TinyModel::new(Family::Qwen3).random();
    let sandbox = prepare(Sandbox::with_sdk(), &model);
    let options = "--soc SM8650 --emulator --prefill 16 --max-kl 9";
    let ladder = export(
        &sandbox,
        &format!("{options} --context 48,96,24 -o ladder.pte"),
    );
    assert!(
        ladder["warnings"].to_string().contains("7 times"),
        "{ladder:#}"
    );
    let one = export(&sandbox, &format!("{options} --context 96 -o one.pte"));
    assert_eq!(one["cached"], true);
    // Seven methods have heads of three widths, and the two of one length have two.
    let [three, two] = [&ladder, &one].map(|it| it["shards"][1]["bytes"].as_u64().unwrap());
    assert!(two < three && three < 2 * two, "{three}, {two}");
    for prompt_tokens in [3, 41] {
        let ids = joined(&prompt()[..prompt_tokens]);
        let [ladder, one] = ["ladder", "one"].map(|file| {
            let command = format!("run {file}.pte --prompt-ids {ids} --max-new-tokens 50 --json");
            let plain = format!("{command} --speculate off");
            let [plain, default] = [plain, command].map(|it| sandbox.ptero_run(&it).succeeds());
            assert_eq!(plain.json()["drafted_tokens"], 0);
            // Only the ladder has a method in which a draft is free.
            let has_drafted = default.json()["drafted_tokens"] != 0;
            assert_eq!(has_drafted, file == "ladder");
            assert_eq!(default.token_ids(), plain.token_ids());
            plain.token_ids()
        });
        assert!(one.len() + prompt_tokens > 48, "{one:?}");
        assert_eq!(ladder, one);
        let command = format!(
            "run ladder.pte --prompt-ids {ids} --max-new-tokens 50 --json --draft one.cpu.pte"
        );
        let drafted = sandbox.ptero_run(&command).succeeds();
        assert_eq!(drafted.token_ids(), one);
        assert!(
            drafted.json()["decode_calls"].as_u64() < Some(35),
            "{drafted}"
        );
    }
    sandbox.ptero_run("selftest ladder.pte").succeeds();
}

#[test]
fn lengths_are_checked_and_the_cpu_says_that_it_needs_only_one() {
    let sandbox = prepare(Sandbox::new(), &TinyModel::new(Family::Llama2).layers(1));
    for (lengths, cause) in [
        ("2,64", "--context is 2"),
        ("8,9,10,11,12,13,14,15,64", "up to 7"),
    ] {
        let mut command = sandbox.ptero(&format!("export m --backend cpu --context {lengths}"));
        command.exits_with(2).has_one_error(&[cause]);
    }
    let report = export(&sandbox, "--backend cpu --context 32,64");
    assert_eq!(report["contexts"], json!([64]));
    assert!(report["warnings"].to_string().contains("no effect"));
}
