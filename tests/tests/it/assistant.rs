//! What an app needs from the runner, on exported models: saved states, the server and Python.

use ptero_tests::{Family, Run, Sandbox, TinyModel, inputs, real_twin};
use serde_json::{Value, json};

use crate::support::{EXPORT, Server, install_wheel, joined, prepare, prompt, write_quick_recipe};

/// Saves the cache of a prompt, and checks that a new process goes on from it as if it had not.
fn assert_restores(sandbox: &Sandbox, file: &str) {
    let run = |ids: &[u32], flags: &str| {
        let ids = joined(ids);
        let flags = format!("--prompt-ids {ids} --max-new-tokens 3 --logprobs 3 --json {flags}");
        sandbox
            .ptero_run(&format!("run {file} {flags}"))
            .succeeds()
            .json()
    };
    let state = format!("--state {file}.state");
    run(&prompt()[..37], &state);
    let (restored, computed) = (run(&prompt(), &state), run(&prompt(), ""));
    assert!(restored["reused_tokens"].as_u64() >= Some(37), "{restored}");
    assert_eq!(restored["logprobs"], computed["logprobs"]);
    assert_eq!(restored["logprobs"].as_array().unwrap().len(), 3);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_restored_cache_gives_the_same_logits_on_both_backends() {
    let sandbox = prepare(Sandbox::with_sdk(), &TinyModel::new(Family::Qwen3));
    let export = format!("{EXPORT} --soc SM8650 --emulator -o m.pte");
    sandbox.ptero(&export).succeeds();
    assert_restores(&sandbox, "m.cpu.pte");
    assert_restores(&sandbox, "m.pte");

    let run = |state| sandbox.ptero_run(&format!("run m.cpu.pte --prompt-ids 1 --state {state}"));
    run("m.pte.state")
        .succeeds()
        .says(&["another model file", "computed again"]);
    let mut state = sandbox.read("m.cpu.pte.state");
    let in_the_cache = state.len() - 100;
    state[in_the_cache] ^= 1;
    sandbox.write("changed", &state);
    run("changed")
        .exits_with(1)
        .has_one_error(&["damaged", "checksum"]);
    sandbox.write("cut", &state[..in_the_cache]);
    run("cut").exits_with(1).has_one_error(&["cut short"]);
}

#[test]
fn a_file_keeps_its_checkpoints_sampling_and_tokenizes() {
    let sandbox = prepare(Sandbox::new(), &TinyModel::new(Family::Qwen3));
    let mut config = sandbox.read_json("m/generation_config.json");
    (config["do_sample"], config["temperature"], config["top_k"]) =
        (json!(true), json!(99), json!(0));
    sandbox.write("m/generation_config.json", config.to_string());
    (sandbox.ptero(&format!("{EXPORT} --backend cpu -o m.cpu.pte"))).succeeds();
    let answer = |flags: &str| -> Value {
        let run =
            format!("run m.cpu.pte --prompt-ids 1,2 --max-new-tokens 8 --seed 1 --json {flags}");
        sandbox.ptero_run(&run).succeeds().json()["token_ids"].take()
    };
    assert_eq!(answer("--model-sampling"), answer("--temperature 99"));
    assert_ne!(answer("--model-sampling"), answer(""));

    let tokenize = |file| crate::support::tokenize(&sandbox, file, "the cat");
    assert_eq!(tokenize("m.cpu.pte"), tokenize("m/tokenizer.json"));
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_MODEL"]
fn openais_client_streams_fits_a_schema_and_uses_a_tool() {
    let sandbox = Sandbox::new();
    std::fs::copy(real_twin(), sandbox.path("m.cpu.pte")).unwrap();
    run_client(&sandbox, "openai_client.py");
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_TOOL_MODEL"]
fn agent_libraries_finish_a_tool_loop_and_a_structured_answer() {
    let sandbox = Sandbox::new();
    write_quick_recipe(&sandbox, "16a8w");
    let mut export =
        sandbox.ptero("export --recipe 16a8w.toml --backend cpu --context 512 -o m.cpu.pte");
    export.arg(inputs::tool_model()).succeeds();
    run_client(&sandbox, "agent_clients.py");
}

/// Runs a script of `tests/oracle` against a server of `m.cpu.pte`.
fn run_client(sandbox: &Sandbox, script: &str) {
    let server = Server::start(sandbox, "m.cpu.pte --api-key secret");
    let mut client = sandbox.command(inputs::python());
    client.arg(format!(
        "{}/tests/oracle/{script}",
        env!("CARGO_MANIFEST_DIR")
    ));
    client
        .env("OPENAI_BASE_URL", &server.url)
        .env("OPENAI_API_KEY", "secret");
    client
        .env("OPENAI_AGENTS_DISABLE_TRACING", "1")
        .env("LANGSMITH_TRACING", "false");
    client.succeeds();
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_WHEEL"]
fn the_wheel_exports_and_answers_in_a_fresh_environment() {
    let model = TinyModel::new(Family::Qwen3);
    let sandbox = prepare(Sandbox::new(), &model);
    install_wheel(&sandbox);

    let mut command = sandbox.command(sandbox.path("fresh/bin/ptero"));
    assert!(
        command
            .arg("--version")
            .succeeds()
            .stdout
            .starts_with("ptero ")
    );
    sandbox.write(
        "check.py",
        include_str!("../../../python/tests/check_package.py"),
    );
    let mut check = sandbox.command(sandbox.path("fresh/bin/python"));
    let printed = check.args(["-W", "error", "check.py"]).succeeds().json();
    let ids = |key: &str| -> Vec<u32> { serde_json::from_value(printed[key].clone()).unwrap() };
    let prompt =
        crate::support::tokenize(&sandbox, "m.cpu.pte", printed["prompt"].as_str().unwrap());
    assert_eq!(ids("token_ids"), model.continuation(&prompt, 8));
}
