//! `embed` and `rerank`, and the other commands on an encoder's file.

use serde_json::json;

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::toy::Toy;
use crate::support::toy_encoder::ToyEncoder;

const EMBED: &str = "embed letters.pte --dimensions 2";

/// Holds `toy.pte`, `letters.pte` and `scorer.pte`.
pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_toy(Toy::default());
    ToyEncoder::embedder().write(sandbox.path());
    ToyEncoder::reranker().write(sandbox.path());
    sandbox
}

#[test]
fn texts_come_from_arguments_stdin_or_a_file_as_people_save_it() {
    let sandbox = sandbox();
    let expected = sandbox
        .run(&format!("{EMBED} --text aab é --text b --json"))
        .json();
    assert_eq!(
        expected["embeddings"],
        json!([[2.0, 1.0], [0.0, 0.0], [0.0, 1.0]])
    );
    assert_eq!(expected["backend"], "cpu");
    let piped = sandbox.run_with_input(EMBED, "aab\né\nb\n").succeeds();
    assert_eq!(piped.stdout, "[2.0,1.0]\n[0.0,0.0]\n[0.0,1.0]\n");

    let utf16 = "\u{FEFF}aab\r\né\r\nb\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes);
    for (name, content) in [
        ("marked.txt", "\u{FEFF}aab\r\né\r\nb\r\n\r\n".into()),
        ("wide.txt", Vec::from_iter(utf16)),
        ("gaps.txt", "aab\n \né\rb".into()),
        (
            "list.jsonl",
            "\"aab\"\n{\"text\": \"\\u00e9\"}\n\"b\"\n".into(),
        ),
    ] {
        sandbox.write(name, content);
        let outcome = sandbox.run(&format!("{EMBED} --text-file {name} --json"));
        assert_eq!(outcome.stderr.contains("blank lines"), name == "gaps.txt");
        assert_eq!(outcome.json(), expected, "{name}");
    }
    (sandbox.run_with_input(EMBED, "\n")).fails(1, &["stdin", "empty"]);
}

#[test]
fn a_long_line_is_named_or_cut_and_an_array_replaces_only_an_array() {
    let sandbox = sandbox();
    sandbox.write("notes.txt", format!("a\n\n{}\n", "b".repeat(50)));
    let embed = |flags: &str| sandbox.run(&format!("{EMBED} --text-file notes.txt {flags}"));
    embed("--json").fails(1, &["notes.txt, line 3", "52 tokens", "--truncate"]);
    embed("--prompt-name passage").fails(1, &["--prompt-name", "query"]);
    embed("--truncate -o toy.pte").fails(2, &["holds something else"]);
    let cut = embed("--truncate -o notes.npy --json");
    assert_contains(&cut.stderr, &["1 of 2 texts were cut"]);
    assert_eq!(cut.json()["truncated"], json!([0, 4]));
    let array = std::fs::read(sandbox.path().join("notes.npy")).unwrap();
    assert!(array.ends_with(bytemuck::cast_slice(&[1_f32, 0.0, 0.0, 46.0])));
}

#[test]
fn rerank_prints_the_best_first() {
    let outcome = sandbox().run("rerank scorer.pte --query x --text b aa a --top-n 2");
    assert_eq!(
        outcome.succeeds().stdout,
        "197.0000\t1\taa\n98.0000\t2\ta\n"
    );
}

#[test]
fn the_other_commands_know_what_the_file_is() {
    let sandbox = sandbox();
    (sandbox.run("run letters.pte --prompt a")).fails(1, &["an embedding model", "`embed`"]);
    (sandbox.run("chat scorer.pte")).fails(1, &["a reranker", "`rerank`"]);
    (sandbox.run("embed toy.pte --text a")).fails(1, &["a language model", "`run`"]);
    assert_contains(
        &sandbox.run("inspect letters.pte").succeeds().stdout,
        &[
            "28 dimensions, not normalized",
            "48 tokens",
            "mean",
            "query: \"q: \"",
        ],
    );
    let diagnosis = sandbox.run("doctor scorer.pte --json").json();
    assert_eq!(diagnosis["findings"], json!([]));
    let speed = sandbox
        .run("bench letters.pte --prompt-tokens 20 --repeat 1 --json")
        .json();
    assert!(speed["passages_per_s"].as_f64() > Some(0.0) && speed["prompt_tokens"] == 20);
    (sandbox.run("bench letters.pte --new-tokens 2")).fails(2, &["--new-tokens"]);
}
