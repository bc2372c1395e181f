//! Command lines written for `llama_main` and `qnn_llama_runner`.

use serde_json::Value;

use crate::support::assert_contains;
use crate::support::sandbox::{Outcome, Sandbox};
use crate::support::toy::{ANSWER, Toy};

fn toy() -> Sandbox {
    Sandbox::with_toy(Toy::default())
}

/// What precedes the last observer line, and that line's object.
pub fn observed(outcome: Outcome) -> (String, Value) {
    let stdout = outcome.succeeds().stdout;
    let (text, line) = stdout.rsplit_once("PyTorchObserver ").unwrap();
    (text.into(), serde_json::from_str(line).unwrap())
}

#[test]
fn an_answer_that_the_user_did_not_limit_is_not_cut_in_silence() {
    let sandbox = Sandbox::with_toy(Toy {
        endless: true,
        ..Toy::default()
    });
    let notes = |flags: &str| {
        let command = format!("--model_path toy.pte --prompt Hi --temperature 0{flags}");
        sandbox.run(&command).succeeds().stderr
    };
    assert!(notes("").contains("default --seq_len"));
    assert!(notes(" --seq_len 999").contains("context is full"));
    assert!(!notes(" --seq_len 50").contains("the answer"));
}

#[test]
fn llama_main_applies_the_template_and_prints_the_observer_line() {
    let sandbox = toy();
    for flags in [
        "--model_path toy.pte --prompt Hi --temperature 0 --seq_len 128 --cpu_threads -1 --warmup",
        "--model_path=toy.pte --prompt=Hi --temperature=0 --max_new_tokens=-1 --warmup=1",
    ] {
        let outcome = sandbox.run(flags);
        assert_contains(&outcome.stderr, &["applying the model's chat template"]);
        let (text, stats) = observed(outcome);
        assert_eq!(text, format!("{ANSWER}\n"));
        let keys: Vec<_> = stats
            .as_object()
            .unwrap()
            .keys()
            .map(String::as_str)
            .collect();
        assert_eq!(
            keys.join(" "),
            "prefill_token_per_sec decode_token_per_sec prompt_tokens generated_tokens \
             model_load_start_ms model_load_end_ms inference_start_ms inference_end_ms \
             model_execution_start_ms model_execution_end_ms prompt_eval_end_ms first_token_ms \
             aggregate_sampling_time_ms aggregate_model_execution_time_ms \
             SCALING_FACTOR_UNITS_PER_SECOND"
        );
        assert_eq!(
            [&stats["prompt_tokens"], &stats["generated_tokens"]],
            [21, 9]
        );
        let moments = [
            "model_load_start",
            "model_load_end",
            "inference_start",
            "first_token",
            "inference_end",
        ];
        assert!(
            moments
                .map(|it| stats[format!("{it}_ms")].as_u64().unwrap())
                .is_sorted()
        );
    }
    assert_eq!(sandbox.files(), ["toy.pte"]);
}

#[test]
fn seq_len_counts_the_prompt() {
    let sandbox = Sandbox::with_toy(Toy {
        endless: true,
        ..Toy::default()
    });
    let run = |flags| {
        sandbox.run(&format!(
            "--model_path toy.pte --prompt Hi --temperature 0 {flags}"
        ))
    };
    assert_eq!(observed(run("--seq_len 24")).0, "012\n");
    assert_eq!(
        observed(run("--seq_len 24 --max_new_tokens 5")).0,
        "01234\n"
    );
    assert_eq!(
        observed(run("--seq_len 9999")).1["generated_tokens"],
        256 - 21 + 1
    );
    run("--seq_len 21").fails(1, &["21 tokens", "--seq_len 21"]);
}

#[test]
fn qnn_llama_runner_writes_its_files_for_every_turn() {
    let sandbox = toy();
    let flags = "--model_path toy.pte --eval_mode 1 --shared_buffer --system_prompt S --prompt A --prompt B";
    sandbox.run(flags).succeeds();
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let turns = [
        turn("system", "S"),
        turn("user", "A"),
        turn("assistant", ANSWER),
        turn("user", "B"),
    ];
    assert_eq!(
        sandbox.read("outputs.txt"),
        format!("{}<|im_start|>assistant\n{ANSWER}", turns.concat())
    );
    assert!(sandbox.read("inference_speed.txt").parse::<f64>().unwrap() > 0.0);
    assert_eq!(
        sandbox.files(),
        ["inference_speed.txt", "outputs.txt", "toy.pte"]
    );
}

#[test]
fn a_tokenized_prompt_runs_as_it_is() {
    let sandbox = toy();
    sandbox.write("ids.raw", [48_u64, 49].map(u64::to_le_bytes).concat());
    let flags =
        "--model_path toy.pte --tokenized_prompt ids.raw --seq_len 5 --eval_mode 0 --num_iters 2";
    let outputs = "--output_path o --performance_output_path p --dump_logits_path l";
    sandbox.run(&format!("{flags} {outputs}")).succeeds();
    assert_eq!(sandbox.read("o"), "0123401234");
    let logits = std::fs::read(sandbox.path().join("l")).unwrap();
    let best = |row: &[u8]| {
        row.chunks(4)
            .position(|it| it == 8_f32.to_le_bytes())
            .unwrap() as u8
    };
    assert_eq!(
        logits.chunks(258 * 4).map(best).collect::<Vec<_>>(),
        b"1234"
    );

    sandbox.write("ids.raw", "0,1");
    sandbox.run(flags).fails(1, &["64-bit token ids"]);
}

#[test]
fn a_prompt_that_is_already_formatted_gets_no_second_template() {
    let sandbox = toy();
    let run = |prompt| {
        sandbox.run(&format!(
            "--model_path toy.pte --temperature 0 --prompt {prompt}"
        ))
    };
    let outcome = run("<|im_start|>a\n");
    assert_contains(&outcome.stderr, &["no chat template is applied"]);
    assert_eq!(observed(outcome).1["prompt_tokens"], 3);
    // Within a message, it is text.
    assert_eq!(observed(run("Hi<|im_end|>")).1["prompt_tokens"], 21 + 10);
}

#[test]
fn no_flag_is_dropped_in_silence() {
    let sandbox = toy();
    let run = |flags| sandbox.run(&format!("--model_path toy.pte --prompt Hi {flags}"));
    for flag in [
        "--attention_sink_rope_path",
        "--method_name",
        "--unheard_of",
    ] {
        run(format!("{flag} x")).fails(2, &[flag]);
    }
    for flag in ["--kv_updater", "--etdump_path", "--ngram", "--eval_mode"] {
        assert_contains(
            &run(format!("{flag} 2")).succeeds().stderr,
            &[flag, "no effect"],
        );
    }
    run("--decoder_model_version llama9".into()).fails(2, &["llama9", "llama3"]);
    run("--output_path none/o".into()).fails(1, &["none/o"]);
    sandbox.run("--model_path toy.pte").fails(2, &["no prompt"]);
}
