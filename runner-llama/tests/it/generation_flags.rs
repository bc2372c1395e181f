//! The flags of `run` and `chat` for sampling, constraints, tools and saved states.

use std::io::Write;

use ptero_runner_llama::{GenerationConfig, Manifest};
use serde_json::json;

use crate::support::assert_contains;
use crate::support::sandbox::{Outcome, Sandbox};
use crate::support::toy::{ANSWER, Toy};

const CALL: &str = r#"<tool_call>{"name": "now", "arguments": {}}</tool_call>"#;

#[test]
fn the_models_own_sampling_applies_only_on_request_and_under_the_flags() {
    let sandbox = Sandbox::new();
    let mut manifest = Toy::manifest();
    let mut stated = GenerationConfig::default();
    stated.sampling.temperature = 100.0;
    manifest.generation_config = Some(stated);
    let mut program = Toy::default().builder();
    sandbox.write_program(
        "m.pte",
        program.add_named_data(Manifest::KEY, manifest.to_bytes()),
    );
    let text = |flags| {
        sandbox
            .run(&format!("run m.pte -p Hi --json --seed 1{flags}"))
            .json()["text"]
            .take()
    };
    assert_eq!(text(""), ANSWER);
    assert_ne!(text(" --model-sampling"), ANSWER);
    assert_eq!(text(" --model-sampling --min-p 1"), ANSWER);
}

#[test]
fn each_flag_reaches_the_answer() {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox.write("schema.json", "\u{FEFF}{\"const\": [1]}");
    for (flags, text) in [
        ("-p Hi --stop zz --stop ca", "Ok, "),
        (
            "-p Hi --json-schema schema.json --logit-bias 32=-inf --logit-bias 10=-inf",
            "[1]",
        ),
        ("-p Hi --regex Ok!", "Ok!"),
        (
            "-p 5 --raw --frequency-penalty 2 --presence-penalty 2 --logit-bias 257=5",
            "6789012345",
        ),
        ("-p 75 --raw --repetition-penalty 2 --logit-bias 257=5", "6"),
    ] {
        assert_eq!(
            sandbox.run(&format!("run toy.pte --json {flags}")).json()["text"],
            text
        );
    }
    let found = sandbox.run("run toy.pte --json -p Hi --logprobs 1").json();
    assert_eq!(
        (&found["decode_calls"], &found["logprobs"][0]["top"][0][0]),
        (&json!(9), &json!(79))
    );
    sandbox
        .run("run toy.pte -p Hi --min-p 2")
        .fails(2, &["min-p"]);
    sandbox
        .run("run toy.pte -p Hi --json-schema toy.pte")
        .fails(1, &["toy.pte"]);
    sandbox
        .run("run toy.pte --messages schema.json")
        .fails(1, &["schema.json", "list"]);
    sandbox
        .run("run toy.pte -p Hi --raw --tools schema.json")
        .fails(2, &["--tools"]);
}

#[test]
fn calls_and_reasoning_are_apart_from_the_text() {
    let sandbox = Sandbox::with_toy(Toy {
        context: 1024,
        script: &["<think>", "Hm", "</think>", CALL],
        ..Toy::default()
    });
    sandbox.write("tools.json", r#"[{"name": "now"}]"#);
    sandbox.write("messages.json", r#"[{"role": "user", "content": "When?"}]"#);
    let found = sandbox
        .run("run toy.pte --json --messages messages.json --tools tools.json")
        .json();
    assert_eq!(
        [
            &found["text"],
            &found["reasoning"],
            &found["tool_calls"][0]["name"]
        ],
        ["", "Hm", "now"]
    );

    let chat = sandbox.run_with_input(
        "chat toy.pte --tools tools.json --state s",
        "/tool x\nWhen?\n/tool noon\n",
    );
    let chat = chat.succeeds();
    assert_eq!(chat.stdout.matches(r#""name":"now""#).count(), 2);
    assert_contains(&chat.stderr, &["no tool call awaits", "Hm\n"]);
    let state = std::fs::read(sandbox.path().join("s")).unwrap();
    assert_contains(
        &String::from_utf8_lossy(&state),
        &[r#""role":"tool","content":"noon""#],
    );
}

#[test]
fn a_state_carries_the_conversation_from_one_start_to_the_next() {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox
        .run_with_input("chat toy.pte --system abc --state s", "Hi\n")
        .succeeds();
    let prompt_tokens = |flags| {
        sandbox
            .run(&format!("run toy.pte --json -p Hi --state s{flags}"))
            .json()["prompt_tokens"]
            .take()
    };
    assert_eq!(prompt_tokens(""), 66);
    assert_eq!(prompt_tokens(" --system abc"), 98);
    sandbox
        .run("chat toy.pte --system xyz --state s")
        .fails(1, &["another beginning"]);
    sandbox
        .run("run toy.pte -p 0 --raw --state s")
        .fails(1, &["holds a conversation"]);
    sandbox.write("notes", "mine");
    sandbox
        .run("run toy.pte -p Hi --state notes")
        .fails(1, &["no state"]);
    assert_eq!(sandbox.read("notes"), "mine");
}

#[test]
fn chat_refuses_unknown_commands_and_tells_of_the_context_and_of_cuts() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let chat = sandbox.run_with_input(
        "chat toy.pte --max-new-tokens 2",
        "/rest\n//rest\n/etc/hosts?\n",
    );
    let chat = chat.succeeds();
    assert_eq!(chat.stdout, "Ok\nOk\n");
    assert_contains(
        &chat.stderr,
        &[
            "unknown command `/rest`",
            "was cut",
            "context 34/256, 13% full",
        ],
    );

    let mut child = sandbox.spawn("chat toy.pte");
    let endless_line = child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(&vec![b'a'; 32 << 20]);
    assert!(endless_line.is_err());
    Outcome::of(child).fails(1, &["over 16 MiB"]);
}
