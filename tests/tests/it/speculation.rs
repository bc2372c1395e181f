//! Drafts save calls and change no token.

use ptero_tests::{Family, Run, Sandbox, TinyModel};
use serde_json::Value;

use crate::support::{EXPORT, joined, prepare, prompt};

fn export(sandbox: &Sandbox, model: TinyModel, options: &str) {
    std::fs::remove_dir_all(sandbox.path("m")).unwrap();
    model.write_hugging_face(&sandbox.path("m"));
    let command = format!("{EXPORT} --backend cpu --max-kl 99 {options}");
    sandbox.ptero(&command).succeeds();
}

#[test]
fn drafts_change_no_token_and_back_off_when_they_fail() {
    let wired = TinyModel::new(Family::Qwen3).layers(1);
    let sandbox = prepare(Sandbox::new(), &wired);
    export(&sandbox, wired.clone(), "-o wired.pte");
    export(&sandbox, wired.clone(), "--mode kv -o kv.pte");
    export(&sandbox, wired.clone().random(), "-o random.pte");
    export(
        &sandbox,
        TinyModel::new(Family::Llama2).layers(1),
        "-o other.pte",
    );
    let start = &prompt()[..3];
    let command = |file: &str, ids: &[u32], options: &str| {
        sandbox.ptero_run(&format!(
            "run {file} --prompt-ids {} --json {options}",
            joined(ids)
        ))
    };
    let run = |file, ids: &[u32], options: &str| command(file, ids, options).succeeds().json();
    let count = |answer: &Value, key: &str| answer[key].as_u64().unwrap();

    for file in ["wired.pte", "random.pte"] {
        for sampling in [
            "",
            "--temperature 0.8 --seed 3 --repetition-penalty 1.1",
            "--max-new-tokens 7",
        ] {
            let plain = run(file, start, sampling);
            for drafts in [
                "--speculate lookup",
                "--draft wired.pte",
                "--draft random.pte",
            ] {
                let drafted = run(file, start, &format!("{sampling} {drafts}"));
                for key in ["token_ids", "stop"] {
                    assert_eq!(drafted[key], plain[key], "{file} {sampling} {drafts}");
                }
                let steps = count(&drafted, "decode_calls") + count(&drafted, "accepted_tokens");
                assert_eq!(steps, count(&plain, "decode_calls"));
            }
        }
    }

    let good = run("wired.pte", start, "--draft wired.pte --max-new-tokens 33");
    assert_eq!(count(&good, "decode_calls"), 4);
    let bad = run("wired.pte", start, "--draft random.pte");
    assert!(
        count(&bad, "draft_calls") < count(&bad, "decode_calls") / 4,
        "{bad}"
    );
    let repeated = [start, &wired.continuation(start, 16), start].concat();
    let copied = run(
        "wired.pte",
        &repeated,
        "--speculate lookup --max-new-tokens 16",
    );
    assert!(count(&copied, "decode_calls") <= 4, "{copied}");

    // On the NPU a wrong guess costs nothing, so a match of one token is enough.
    let echo = [&wired.continuation(start, 1), start].concat();
    let lookup = "--speculate lookup --max-new-tokens 3";
    let wary = run("wired.pte", &echo, lookup);
    let mut bold = command("wired.pte", &echo, lookup);
    let bold = bold.env("PTERO_DRAFT_AS_NPU", "1").succeeds().json();
    assert_eq!(bold["token_ids"], wary["token_ids"]);
    assert_eq!([&wary, &bold].map(|it| count(it, "drafted_tokens")), [0, 1]);

    // By default a draft is made only where it is free.
    assert_eq!(count(&run("wired.pte", &repeated, ""), "drafted_tokens"), 0);
    let drafted_as_npu = |options| {
        let mut command = command("wired.pte", &echo, options);
        let answer = command.env("PTERO_DRAFT_AS_NPU", "1").succeeds().json();
        count(&answer, "drafted_tokens")
    };
    let options = ["--max-new-tokens 3", "--max-new-tokens 3 --speculate off"];
    assert_eq!(options.map(drafted_as_npu), [1, 0]);
    let unasked = command("kv.pte", start, "").succeeds();
    assert!(!unasked.stderr.contains("speculation"), "{unasked}");

    let refused = command("wired.pte", start, "--draft other.pte").exits_with(2);
    refused.has_one_error(&["other.pte", "another tokenizer"]);
    let idle = command("kv.pte", start, "--speculate lookup").succeeds();
    assert!(idle.stderr.contains("no effect"), "{idle}");
}
