//! The server, while the DSP restarts.

use std::fs;
use std::process::Command;
use std::time::Duration;

use ptero_backend_qnn::Sdk;
use serde_json::json;

use super::story;
use crate::support::sandbox::Sandbox;
use crate::support::server::Server;
use crate::support::{assert_contains, required_path, tokenizer_of_512};

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn health_is_bad_while_the_dsp_is_down_and_good_again_without_a_request() {
    let sandbox = Sandbox::new();
    sandbox.write("toy.pte", story("2026-07"));
    sandbox.write("tokenizer.json", tokenizer_of_512());
    sandbox.write("restart.c", include_str!("restart.c"));
    let sdk = Sdk::find(Some(&required_path("QNN_SDK_ROOT"))).unwrap();
    let real = |name| sdk.library_dir().join(name).canonicalize().unwrap();
    let system = sandbox.path().join("libQnnSystem.so");
    std::os::unix::fs::symlink(real("libQnnSystem.so"), system).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args([
        "-shared",
        "-fPIC",
        "restart.c",
        "-ldl",
        "-o",
        "libQnnHtp.so",
    ]);
    compiler.arg(format!("-DREAL={:?}", real("libQnnHtp.so")));
    compiler.arg("-DFLAG=\"down\"").current_dir(sandbox.path());
    assert!(compiler.status().unwrap().success());
    let flag = sandbox.path().join("down");

    let server = Server::start(sandbox, "--tokenizer tokenizer.json --qnn-sdk .");
    let health = || server.ask("GET /health", "", "");
    let request = json!({"prompt": [1], "max_tokens": 4, "temperature": 0});
    let complete = || server.post("completions", &request);
    let before = complete().json(200);

    fs::write(&flag, "").unwrap();
    let refused = complete();
    assert_contains(&refused.body, &["the DSP restarted", "1007"]);
    assert_eq!([refused.status, health().status], [503; 2]);
    fs::remove_file(&flag).unwrap();
    let is_healthy = |_| {
        std::thread::sleep(Duration::from_millis(100));
        health().status == 200
    };
    assert!((0..1200).any(is_healthy));
    assert_eq!(complete().json(200)["choices"], before["choices"]);
}
