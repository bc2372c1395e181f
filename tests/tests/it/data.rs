//! What reaches the model from a user's calibration data and tokenizer files.

use std::fs;
use std::io::Write;
use std::process::Command;

use ptero_tests::{Family, LocalHub, Outcome, Run, Sandbox, TinyModel, inputs};
use serde_json::{Value, json};

use crate::support::{EXPORT, prepare, tokenize};

/// Shows all that a sample can hold, but for a message's `name`.
const TEMPLATE: &str = "{{ tools or '' }}{{ documents or '' }}{% for m in messages %}\
    {{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls }}{% endfor %}{{ mood }}";

fn tiny() -> Sandbox {
    let sandbox = prepare(Sandbox::new(), &TinyModel::new(Family::Qwen25).layers(1));
    sandbox.write("m/chat_template.jinja", TEMPLATE);
    sandbox
}

fn export(sandbox: &Sandbox, options: &str) -> Command {
    sandbox.ptero(&format!("{EXPORT} --backend cpu -o x.pte --json {options}"))
}

#[track_caller]
fn assert_calibrated_on(sandbox: &Sandbox, outcome: &Outcome, text: &str) {
    let expected = tokenize(sandbox, "m/tokenizer.json", text).len();
    assert_eq!(
        outcome.json()["calibration"]["supplied"],
        expected,
        "{outcome}"
    );
}

fn python(sandbox: &Sandbox, arguments: &[&str]) -> Command {
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/data_sets.py"
    ));
    python.args(arguments);
    python
}

#[test]
fn all_of_a_sample_reaches_the_template_or_is_named() {
    let sandbox = tiny();
    let messages = json!([
        {"role": "user", "content": "a", "name": "Ada"},
        {"role": "assistant", "content": null, "reasoning": "b", "tool_calls": [{"c": 1}]},
    ]);
    let samples = [
        json!({"messages": messages, "tools": r#"[{"d": 2}]"#, "documents": [{"e": 3}], "source": "x"}),
        json!({"instruction": "f", "context": "g", "reasoning": "h", "response": "i",
               "chat_template_kwargs": {"mood": "j"}}),
    ];
    sandbox.write("a.json", json!(samples).to_string());
    let outcome = export(&sandbox, "--calibration a.json").succeeds();
    let prompts = "[{'d': 2}][{'e': 3}]ab[{'c': 1}]<|im_end|>f\n\nghij";
    // The marker keeps the two prompts apart, and is one token too many.
    let expected = tokenize(&sandbox, "m/tokenizer.json", prompts).len() - 1;
    assert_eq!(outcome.json()["calibration"]["supplied"], expected);
    outcome.says(&[r#"are not used: "source""#, r#"leaves "name" out"#]);
}

#[test]
fn a_file_is_read_only_as_far_as_it_is_needed() {
    let sandbox = tiny();
    for (name, start, sample) in [
        ("a.txt", "", "the red boat\n"),
        ("a.json", "[", r#"{"text": "the red boat"},"#),
        ("a.csv", "text\n", "the red boat\n"),
    ] {
        // What follows is 2 GiB of zeros, which are no text, and take no room on the disk.
        let mut file = fs::File::create(sandbox.path(name)).unwrap();
        write!(file, "{start}{}", sample.repeat(100_000)).unwrap();
        file.set_len(2 << 30).unwrap();
        let outcome = export(
            &sandbox,
            &format!("--calibration {name} --calibration 16a4w.toml"),
        )
        .succeeds();
        outcome.says(&["uses the first 512 tokens", "16a4w.toml is not used"]);
    }
}

#[test]
fn a_data_set_is_chosen_by_its_card_or_by_its_file_names() {
    let (sandbox, hub) = (tiny(), LocalHub::start());
    for (name, text) in [
        ("en/my train.jsonl", "the red boat"),
        ("en/dev.jsonl", "hill"),
        ("de/rows.jsonl", "das rote Boot segelt"),
    ] {
        let path = sandbox.path("set").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, json!({"text": text}).to_string()).unwrap();
    }
    let card = json!({"configs": [
        {"config_name": "english", "data_dir": "en"},
        {"config_name": "german", "data_files": [{"split": "train_sft", "path": "de/*"}]},
    ]});
    hub.publish_data_set("a/card", &sandbox.path("set"), card);
    hub.publish_data_set("a/bare", &sandbox.path("set"), Value::Null);
    let calibrate = |id: &str| {
        let mut command = export(&sandbox, &format!("--calibration {id}"));
        command.envs(hub.variables());
        command
    };
    for (id, text) in [
        ("a/card:german", "das rote Boot segelt"),
        ("a/card:english:validation", "hill"),
        ("a/bare", "the red boat"),
    ] {
        assert_calibrated_on(&sandbox, &calibrate(id).succeeds(), text);
    }
    for (id, expected) in [
        ("a/card", "one of english, german"),
        ("a/bare:en:test", "one of train, validation"),
        ("a/none", "no such data set"),
        ("a/none.jsonl", "No such file"),
    ] {
        calibrate(id).exits_with(1).has_one_error(&[expected]);
    }
    let offline = export(&sandbox, "--calibration a/bare").succeeds();
    offline.says(&["a/bare:default:train", "comes from the cache"]);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn parquet_is_read_as_pyarrow_writes_it() {
    let sandbox = tiny();
    python(&sandbox, &["write", "."]).succeeds();
    let codecs = ["none", "snappy", "gzip", "zstd", "lz4"];
    let options = codecs.map(|codec| format!("--calibration {codec}.parquet"));
    let outcome = export(&sandbox, &options.join(" ")).succeeds();
    let prompt = "hihello[{'type': 'function', 'function': {'name': 'f', 'arguments': {'a': 1}}}]";
    let expected = codecs.len() * tokenize(&sandbox, "m/tokenizer.json", prompt).len();
    assert_eq!(outcome.json()["calibration"]["supplied"], expected);
    outcome.says(&[r#"not used: "id", "image""#]);

    sandbox.write("cut.parquet", &sandbox.read("zstd.parquet")[..200]);
    let outcome = export(&sandbox, "--calibration cut.parquet").exits_with(1);
    outcome.has_one_error(&["cut.parquet as Parquet"]);

    // The `parquet` crate panics when this byte of a page's header is cleared.
    let mut damaged = sandbox.read("none.parquet");
    let first_value = damaged.windows(8).position(|it| it == b"\x04\0\0\0user");
    damaged[first_value.unwrap() - 9] = 0;
    sandbox.write("damaged.parquet", damaged);
    let outcome = export(&sandbox, "--calibration damaged.parquet").exits_with(1);
    outcome.has_one_error(&["damaged.parquet as Parquet", "structure is inconsistent"]);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn wikitext_is_fetched_as_huggingface_hub_fetches_it() {
    let (sandbox, hub, id) = (tiny(), LocalHub::start(), "Salesforce/wikitext");
    python(&sandbox, &["write", "."]).succeeds();
    let files = ["test", "train"]
        .map(|split| json!({"split": split, "path": format!("wikitext-2-raw-v1/{split}-*")}));
    let card = json!({"configs": [{"config_name": "wikitext-2-raw-v1", "data_files": files}]});
    hub.publish_data_set(id, &sandbox.path("wikitext"), card);
    let asked_of_hub = || {
        let requests = hub
            .take_requests()
            .into_iter()
            .map(|it| (it.method, it.path));
        // Python goes straight to the host that the look-up named, and ptero by way of the hub.
        let is_shared = |(method, path): &(String, String)| {
            let is_for_the_data = path.contains(id) || path.starts_with("/storage/");
            is_for_the_data && (method == "HEAD" || !path.contains("/resolve/"))
        };
        // ptero asks for the description twice, the first time to refuse a wrong id early.
        let mut shared: Vec<_> = requests.filter(is_shared).collect();
        shared.dedup();
        shared
    };

    let mut command = export(&sandbox, "--calibration wikitext");
    let outcome = command.envs(hub.variables()).succeeds();
    outcome.says(&["first 512 tokens of Salesforce/wikitext:wikitext-2-raw-v1:train"]);
    let ours = asked_of_hub();
    let fetch = [
        "fetch",
        id,
        "wikitext-2-raw-v1/train-00000-of-00002.parquet",
    ];
    python(&sandbox, &fetch).envs(hub.variables()).succeeds();
    assert_eq!(asked_of_hub(), ours[..1], "the cache is shared");
    let mut elsewhere = python(&sandbox, &fetch);
    elsewhere
        .envs(hub.variables())
        .env("HF_HOME", sandbox.path("other"))
        .succeeds();
    assert_eq!(asked_of_hub(), ours);

    sandbox.write("test.txt", ["the blue river runs\n"; 50].join("\n\n"));
    let [from_hub, from_file] = ["wikitext", "test.txt"].map(|text| {
        let mut eval = sandbox.ptero(&format!("eval x.pte --against m --text {text} --json"));
        eval.envs(hub.variables()).succeeds().json()
    });
    assert_eq!(from_hub, from_file);
}

#[test]
fn only_a_file_with_added_tokens_needs_the_second_manifest_version() {
    let sandbox = tiny();
    let has_version = |version: u32| {
        let key = format!(r#"{{"format_version":{version},"model""#);
        sandbox
            .read("x.pte")
            .windows(key.len())
            .any(|it| it == key.as_bytes())
    };
    export(&sandbox, "").succeeds();
    assert!(has_version(1));

    // The last added token moves from the tokenizer's file to the config.
    let mut tokenizer = sandbox.read_json("m/tokenizer.json");
    let token = tokenizer["added_tokens"]
        .as_array_mut()
        .unwrap()
        .pop()
        .unwrap();
    sandbox.write("m/tokenizer.json", tokenizer.to_string());
    let config = json!({"added_tokens_decoder": {token["id"].to_string(): token}});
    sandbox.write("m/tokenizer_config.json", config.to_string());
    sandbox.write("m/chat_template.jinja", token["content"].as_str().unwrap());
    export(&sandbox, "").succeeds();
    assert!(has_version(2));
    sandbox.write("alone.json", tokenizer.to_string());
    for options in ["", "--tokenizer alone.json"] {
        let mut run = sandbox.ptero_run(&format!(
            "run x.pte --prompt a --max-new-tokens 1 --json {options}"
        ));
        assert_eq!(run.succeeds().json()["prompt_tokens"], 1);
    }
}

mod shared_data {
    use super::*;

    fn case(name: &str, options: &str) -> (Sandbox, Outcome) {
        let sandbox = Sandbox::new();
        let folder = inputs::shared_data().join("cases").join(name);
        std::os::unix::fs::symlink(&folder, sandbox.path("case")).unwrap();
        crate::support::write_quick_recipe(&sandbox, "16a8w");
        let start = "export case/model --backend cpu --recipe 16a8w.toml --context 256 -o k.pte";
        let outcome = sandbox
            .ptero(&format!("{start} --json {options}"))
            .succeeds();
        (sandbox, outcome)
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn fine_tunes_of_mlx_unsloth_and_trl_give_their_trainers_tokens() {
        let sandbox = Sandbox::new();
        crate::support::write_quick_recipe(&sandbox, "16a8w");
        let cases = inputs::shared_data().join("cases");
        for name in ["mlx-adapter", "unsloth-4bit-base", "trl-new-tokens"] {
            std::os::unix::fs::symlink(cases.join(name), sandbox.path(name)).unwrap();
        }
        let export = |model| {
            let options = "--backend cpu --recipe 16a8w.toml --context 64 -o k.pte";
            sandbox.ptero(&format!("export {model} {options}"))
        };
        let refusal = export("unsloth-4bit-base/lora").exits_with(1);
        refusal.has_one_error(&["unsloth-4bit-base/base --adapter "]);
        let hello = "39,68,75,75,78,220,86";
        for (model, ids, expected) in [
            (
                "mlx-adapter/base --adapter mlx-adapter/adapters",
                hello,
                [(116, -3.49), (134, -3.81), (241, -3.98)],
            ),
            (
                "unsloth-4bit-base/base --adapter unsloth-4bit-base/lora",
                hello,
                [(241, -3.28), (114, -3.32), (159, -4.08)],
            ),
            (
                "trl-new-tokens/lora",
                &format!("257,{hello},258"),
                [(118, -2.19), (224, -2.89), (56, -2.98)],
            ),
        ] {
            export(model).succeeds();
            let run =
                format!("run k.pte --prompt-ids {ids} --max-new-tokens 1 --logprobs 8 --json");
            let top = sandbox.ptero_run(&run).succeeds().json()["logprobs"][0]["top"].take();
            let top: Vec<(u32, f32)> = serde_json::from_value(top).unwrap();
            for (id, logprob) in expected {
                let is_close = |it: &(u32, f32)| it.0 == id && (it.1 - logprob).abs() < 0.1;
                assert!(top.iter().any(is_close), "{model}: {top:?}");
            }
        }
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn prompts_have_the_ids_that_transformers_gives() {
        for (name, ids) in [
            (
                "added-tokens-sentencepiece",
                "385,272,362,261,13,369,367,384,360,13,385,359,13",
            ),
            ("legacy-false", "271,2,13,264,358"),
        ] {
            let (sandbox, _) = case(name, "");
            let [from_text, from_ids] =
                ["--prompt hi", &format!("--prompt-ids {ids}")].map(|prompt| {
                    let mut run =
                        sandbox.ptero_run(&format!("run k.pte {prompt} --max-new-tokens 8 --json"));
                    let answer = run.succeeds();
                    (answer.json()["prompt_tokens"].take(), answer.token_ids())
                });
            assert_eq!(from_text, from_ids, "{name}");
        }
        let (_, outcome) = case("pad-token-past-vocab", "");
        outcome.says(&["<pad> (352) has no row"]);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn samples_have_as_many_tokens_as_transformers_gives() {
        for (file, tokens) in [("plain", 16), ("tools", 166), ("context", 97)] {
            let options = format!("--calibration case/{file}.jsonl");
            let (_, outcome) = case("calibration-dropped-fields", &options);
            assert_eq!(outcome.json()["calibration"]["supplied"], tokens, "{file}");
        }
    }
}
