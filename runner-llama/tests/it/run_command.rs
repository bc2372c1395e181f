//! `run`, `bench`, and the manners of every command.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::{Outcome, Sandbox, signal};
use crate::support::toy::{ANSWER, Toy};

fn toy() -> Sandbox {
    Sandbox::with_toy(Toy::default())
}

#[test]
fn the_answer_goes_to_stdout_and_the_speed_to_stderr() {
    let outcome = toy().run("run toy.pte --prompt Hi").succeeds();
    assert_eq!(outcome.stdout, format!("{ANSWER}\n"));
    assert_contains(&outcome.stderr, &["[cpu: 21 prompt tokens", "9 new"]);
}

#[test]
fn json_has_the_text_the_new_ids_and_the_backend() {
    let answer = toy()
        .run("run toy.pte --prompt-ids 7,48 --max-new-tokens 3 --json")
        .json();
    assert_eq!(answer["text"], "123");
    assert_eq!(answer["token_ids"], json!([49, 50, 51]));
    assert_eq!(answer["backend"], "cpu");
    assert_eq!(answer["stop"], "max_new_tokens");
}

#[test]
fn options_reach_the_template() {
    let sandbox = toy();
    let length = |options| {
        sandbox
            .run(&format!("run toy.pte -p Hi --json {options}"))
            .json()["prompt_tokens"]
            .clone()
    };
    assert_eq!(length("--thinking off"), 21);
    assert_eq!(length("--thinking on"), 23);
    assert_eq!(length("--system abc"), 21 + 13);
    assert_eq!(length("--raw"), 2);
}

#[test]
fn a_seed_repeats_a_sampled_answer() {
    let sandbox = toy();
    let ids = |seed| {
        let options = "--temperature 3 --top-k 200 --top-p 0.9 --max-new-tokens 20 --json";
        sandbox
            .run(&format!("run toy.pte -p Hi {options} --seed {seed}"))
            .json()["token_ids"]
            .clone()
    };
    assert_eq!(ids(1), ids(1));
    assert_ne!(ids(1), ids(2));
}

#[test]
fn a_file_with_no_tokenizer_takes_and_gives_ids() {
    let sandbox = Sandbox::with_toy(Toy {
        described: false,
        ..Toy::default()
    });
    let outcome = sandbox.run("run toy.pte --prompt-ids 48 --max-new-tokens 3");
    assert_eq!(outcome.succeeds().stdout, "49,50,51\n");
    sandbox
        .run("run toy.pte -p Hi")
        .fails(1, &["--tokenizer", "--prompt-ids"]);
}

#[test]
fn bad_input_gets_one_message_and_its_status() {
    let sandbox = toy();
    sandbox.write("long.txt", "a".repeat(300));
    sandbox.write("latin1.txt", b"caf\xE9");
    for (arguments, status, message) in [
        (
            "run toy.pte --prompt-file long.txt",
            1,
            "319 tokens and the file's context holds 256",
        ),
        (
            "run toy.pte --prompt-file latin1.txt",
            1,
            "save it as UTF-8",
        ),
        ("run toy.pte --prompt-file /dev/zero", 1, "over 16 MiB"),
        ("run toy.pte --prompt-file none.txt", 1, "none.txt"),
        ("run toy.pte --prompt-ids 258", 1, "below 258"),
        ("run toy.pte -p Hi --tokenizer long.txt", 1, "long.txt"),
        (
            "run toy.pte -p Hi --profile none/trace.json",
            1,
            "folder does not exist",
        ),
        ("run none.pte -p Hi", 1, "none.pte"),
        ("run . -p Hi", 1, "folder"),
        (
            "bench toy.pte --prompt-tokens 200 --new-tokens 57",
            1,
            "context of 256",
        ),
        ("run toy.pte", 2, "--prompt"),
        ("run toy.pte --prompt-ids 1,x", 2, "whole numbers"),
        ("run toy.pte -p Hi --temperature -1", 2, "0 or more"),
        ("run toy.pte -p Hi --top-p 0", 2, "above 0"),
        ("run toy.pte -p Hi --threads 0", 2, "--threads"),
        ("run toy.pte -p Hi --performance fast", 2, "burst"),
        ("run toy.pte -p Hi --profile toy.pte", 2, "over toy.pte"),
    ] {
        let outcome = sandbox.run(arguments);
        assert_eq!(outcome.stderr.matches("error:").count(), 1, "{outcome:?}");
        outcome.fails(status, &[message]);
    }
}

#[test]
fn an_option_that_changes_nothing_is_reported() {
    let outcome =
        toy().run("run toy.pte -p Hi --raw --thinking on --seed 1 --performance burst --qnn-sdk x");
    let notes = [
        "--thinking has no",
        "--seed has no",
        "performance mode has no",
        "SDK has no",
    ];
    assert_contains(&outcome.succeeds().stderr, &notes);
}

#[test]
fn a_prompt_file_reads_the_same_however_it_was_saved() {
    let sandbox = toy();
    let utf16: Vec<_> = "\u{FEFF}é\r\n0\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for saved in [
        "é\n0".as_bytes(),
        "é\n0\n".as_bytes(),
        "\u{FEFF}é\r\n0\r\n".as_bytes(),
        &utf16,
    ] {
        sandbox.write("prompt.txt", saved);
        let answer = sandbox
            .run("run toy.pte --raw --prompt-file prompt.txt --max-new-tokens 1 --json")
            .json();
        assert_eq!(
            (&answer["prompt_tokens"], &answer["text"]),
            (&json!(4), &json!("1"))
        );
    }
    let piped = sandbox.run_with_input(
        "run toy.pte --raw --prompt-file - --max-new-tokens 2",
        "5\n",
    );
    assert_eq!(piped.succeeds().stdout, "67\n");
}

#[test]
fn a_profile_is_a_table_and_a_chrome_trace() {
    let sandbox = toy();
    let outcome = sandbox.run("run toy.pte --prompt-ids 48,48 --max-new-tokens 4 --json --profile");
    assert_contains(
        &outcome.stderr,
        &["total ms", "forward", "aten::embedding.out"],
    );
    assert_eq!(outcome.json()["text"], "1234");
    let trace: Value = serde_json::from_str(&sandbox.read("ptero-trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(
        events
            .iter()
            .filter(|event| event["name"] == "forward")
            .count(),
        5
    );
    assert!(
        events
            .iter()
            .all(|it| it["ph"] == "X" && it["ts"].is_number() && it["dur"].is_number())
    );
    assert_eq!(sandbox.files(), ["ptero-trace.json", "toy.pte"]);
}

#[test]
fn bench_goes_on_past_stop_tokens() {
    let speeds = toy()
        .run("bench toy.pte --prompt-tokens 16 --new-tokens 8 --threads 1 --json")
        .json();
    assert!(speeds["prefill_tokens_per_s"].as_f64() > Some(0.0));
    assert!(speeds["decode_tokens_per_s"].as_f64() > Some(0.0));
    assert_eq!(speeds["new_tokens"], 8);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let sandbox = Sandbox::with_endless_toy();
    let mut child = sandbox.spawn("run toy.pte -p Hi --ignore-eos");
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 4])
        .unwrap();
    assert_eq!(Outcome::of(child).succeeds().stderr, "");

    for arguments in [
        "inspect toy.pte",
        "doctor toy.pte",
        "completions bash",
        "--help",
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let child = sandbox.command(arguments).stdout(closed).spawn().unwrap();
        assert_eq!(Outcome::of(child).succeeds().stderr, "");
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let (sandbox, full) = (toy(), std::fs::File::create("/dev/full").unwrap());
    let child = sandbox
        .command("run toy.pte -p Hi")
        .stdout(full)
        .spawn()
        .unwrap();
    Outcome::of(child).fails(1, &["cannot write to stdout", "No space left"]);
}

#[test]
fn a_signal_gives_one_message() {
    let sandbox = Sandbox::with_endless_toy();
    for number in [libc::SIGINT, libc::SIGTERM] {
        let mut child = sandbox.spawn("run toy.pte -p Hi --ignore-eos");
        child
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0; 4])
            .unwrap();
        signal(&child, number);
        let outcome = Outcome::of(child);
        assert_eq!(outcome.status, 128 + number);
        assert_eq!(outcome.stderr.trim(), "interrupted while running the model");
    }
}

#[test]
fn colours_follow_the_usual_variables() {
    let sandbox = Sandbox::new();
    let coloured = |variables: &[&str]| {
        let mut command = sandbox.command("inspect none.pte");
        let child = command
            .envs(variables.iter().map(|name| (name, "1")))
            .spawn();
        Outcome::of(child.unwrap()).stderr.contains('\x1B')
    };
    assert!(!coloured(&[]));
    assert!(coloured(&["CLICOLOR_FORCE"]));
    assert!(!coloured(&["CLICOLOR_FORCE", "NO_COLOR"]));
}

#[test]
fn every_command_has_an_example_and_completions() {
    let sandbox = Sandbox::new();
    for command in ["run", "chat", "inspect", "doctor", "bench", "completions"] {
        let help = sandbox.run(&format!("{command} --help")).succeeds().stdout;
        assert_contains(&help, &[&format!("Example:\n  ptero-run {command} ")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = sandbox
            .run(&format!("completions {shell}"))
            .succeeds()
            .stdout;
        assert_contains(&script, &["max-new-tokens", "decoder_model_version"]);
    }
}
