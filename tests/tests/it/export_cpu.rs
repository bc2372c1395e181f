//! Exports that need no SDK.

use ptero_tests::{Family, LocalHub, Run, Sandbox, TinyModel};
use serde_json::Value;

use crate::support::{EXPORT, assert_answers, joined, prepare, prompt, tokenize};

fn export(sandbox: &Sandbox, options: &str) -> Value {
    sandbox
        .ptero(&format!("{EXPORT} --backend cpu --json {options}"))
        .succeeds()
        .json()
}

fn smallest() -> TinyModel {
    TinyModel::new(Family::Qwen25).layers(1)
}

#[test]
fn every_family_exports_and_answers() {
    for family in Family::ALL {
        let model = TinyModel::new(family);
        let sandbox = prepare(Sandbox::new(), &model);
        export(&sandbox, "-o x.pte");
        assert_eq!(
            sandbox.names(),
            ["16a4w.toml", "m", "x.pte", "x.report.html", "x.report.json"]
        );
        assert_answers(&sandbox, "x.pte", &model);
    }
}

#[test]
fn a_file_from_the_hub_needs_nothing_else_to_chat() {
    let (model, hub) = (TinyModel::new(Family::SmolLm2).layers(1), LocalHub::start());
    let sandbox = prepare(Sandbox::new(), &model);
    hub.publish("maker/tiny", &sandbox.path("m"));
    let mut export =
        sandbox.ptero("export maker/tiny --recipe 16a4w.toml --context 64 --backend cpu");
    export
        .envs(hub.variables())
        .succeeds()
        .says(&["downloading model.safetensors", "of memory"]);

    let elsewhere = Sandbox::new();
    elsewhere.write("x.pte", sandbox.read("tiny-cpu.pte"));
    let answer = elsewhere
        .ptero("run x.pte --prompt Hi --max-new-tokens 9 --json")
        .succeeds();
    let templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    let expected = model.continuation(&tokenize(&sandbox, "m/tokenizer.json", templated), 9);
    assert_eq!(answer.token_ids(), expected);
    assert_eq!(answer.json()["text"], model.text(&expected));
}

#[test]
fn stop_ids_end_the_answer() {
    let (model, sandbox) = (smallest(), prepare(Sandbox::new(), &smallest()));
    let expected = model.continuation(&prompt(), 4);
    export(
        &sandbox,
        &format!("-o x.pte --mode kv --stop-ids {}", expected[3]),
    );
    let arguments = format!("run x.pte --prompt-ids {} --json", joined(&prompt()));
    assert_eq!(
        sandbox.ptero(&arguments).succeeds().token_ids(),
        expected[..3]
    );
}

#[test]
fn the_same_seed_gives_the_same_bytes_on_any_number_of_threads() {
    let sandbox = prepare(Sandbox::new(), &smallest());
    let bytes = |seed, threads| {
        let arguments = format!("{EXPORT} --backend cpu --no-cache -o x.pte --seed {seed}");
        sandbox
            .ptero(&arguments)
            .env("RAYON_NUM_THREADS", threads)
            .succeeds();
        sandbox.read("x.pte")
    };
    let first = bytes(1, "1");
    assert!(first == bytes(1, "3"));
    assert!(first != bytes(2, "1"));
    assert_eq!(sandbox.home().read_dir().unwrap().count(), 0);
}

#[test]
fn the_gate_refuses_with_status_3_and_a_second_try_resumes() {
    let sandbox = prepare(Sandbox::new(), &smallest().random());
    sandbox.write("x.pte", "an earlier file");
    let arguments = format!("{EXPORT} --backend cpu -o x.pte --max-kl 0.0001");
    let outcome = sandbox.ptero(&arguments).exits_with(3);
    outcome.has_one_error(&["rejected", "layers.0", "16a8w", "--max-kl"]);
    assert_eq!(sandbox.read("x.pte"), b"an earlier file");

    let rejected = sandbox.read_json("x.rejected.report.json");
    let (_, advice) = outcome.stderr.rsplit_once("--max-kl ").unwrap();
    let limit = advice.split(' ').next().unwrap();
    let report = export(&sandbox, &format!("-o x.pte --max-kl {limit}"));
    assert_eq!(report["cached"], true);
    assert_eq!(report["kl"], rejected["kl"]);
    assert!(sandbox.names().iter().all(|it| !it.contains("rejected")));
}

#[test]
fn other_weights_are_not_served_from_the_cache() {
    let sandbox = prepare(Sandbox::new(), &smallest());
    export(&sandbox, "");
    smallest().seed(1).write_hugging_face(&sandbox.path("m"));
    assert_eq!(export(&sandbox, "")["cached"], false);
}

#[test]
fn a_printed_recipe_is_edited_and_passed_back() {
    let sandbox = prepare(Sandbox::new(), &smallest());
    let printed = String::from_utf8(sandbox.read("16a4w.toml")).unwrap();
    assert_eq!(
        sandbox.ptero("recipe 16a4w.toml").succeeds().stdout,
        printed
    );

    let entry = "[[quantize.layers]]\nname = \"layers.0.mlp.up\"\nweights = \"int16\"\n";
    let as_notepad_saves = format!("\u{FEFF}{printed}{entry}").replace('\n', "\r\n");
    sandbox.write("16a4w.toml", &as_notepad_saves);
    let report = export(&sandbox, "");
    let formats = report["layers"][1]["formats"].as_object().unwrap();
    let wide: Vec<_> = formats
        .iter()
        .filter(|it| it.1 == "int16")
        .map(|it| it.0)
        .collect();
    assert_eq!(wide, ["layers.0.mlp.up"], "{formats:?}");

    sandbox.write("16a4w.toml", as_notepad_saves.replace("mlp.up", "mpl.up"));
    let outcome = sandbox
        .ptero(&format!("{EXPORT} --backend cpu"))
        .exits_with(1);
    outcome.has_one_error(&["layers.0.mpl.up"]);
}

#[test]
fn calibration_files_are_used_topped_up_and_checked() {
    let sandbox = prepare(Sandbox::new(), &smallest());
    let line = r#"{"messages":[{"role":"user","content":"Hi <|eot_id|>"},{"role":"assistant","content":"Hé"}]}"#;
    let utf16 = format!("\u{FEFF}{line}\r\n\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    sandbox.write("chat.jsonl", utf16);
    sandbox.write("notes.txt", "xyz");
    let arguments =
        format!("{EXPORT} --backend cpu --json --calibration chat.jsonl --calibration notes.txt");
    let outcome = sandbox.ptero(&arguments).succeeds();
    outcome.says(&["tops it up", "<|eot_id|>", "another model's"]);
    let text =
        "<|im_start|>user\nHi <|eot_id|><|im_end|>\n<|im_start|>assistant\nHé<|im_end|>\nxyz";
    let supplied = tokenize(&sandbox, "m/tokenizer.json", text).len();
    assert_eq!(outcome.json()["calibration"]["supplied"], supplied);

    sandbox.write("chat.jsonl", format!("{line}\n{{\n"));
    sandbox
        .ptero(&arguments)
        .exits_with(1)
        .has_one_error(&["chat.jsonl, line"]);
}

#[test]
fn text_from_the_model_stays_text_in_the_page() {
    let sandbox = prepare(Sandbox::new(), &smallest());
    let mut tokenizer = sandbox.read_json("m/tokenizer.json");
    // Every word now decodes to markup.
    let vocab = tokenizer["model"]["vocab"].as_object().unwrap().clone();
    let marked = vocab.into_iter().map(|(text, id)| match id.as_u64() {
        Some(256..) => (format!("<blink>&{text}"), id),
        _ => (text, id),
    });
    tokenizer["model"]["vocab"] = Value::Object(marked.collect());
    tokenizer["model"]["merges"] = Value::Array(Vec::new());
    sandbox.write("m/tokenizer.json", tokenizer.to_string());
    std::fs::rename(sandbox.path("m"), sandbox.path("<marquee>")).unwrap();

    let arguments =
        "export <marquee> --recipe 16a4w.toml --context 64 --backend cpu -o x.pte --json";
    let report = sandbox.ptero(arguments).succeeds().json();
    assert!(report["sample"].as_str().unwrap().starts_with("<blink>&"));
    let page = String::from_utf8(sandbox.read("x.report.html")).unwrap();
    assert!(page.contains("&lt;blink&gt;&amp;") && page.contains("&lt;marquee&gt;"));
    for markup in ["<blink", "<marquee", "<script", "<link", " src="] {
        assert!(!page.contains(markup), "{markup}");
    }
}

#[test]
fn eval_agrees_with_its_saved_logits() {
    let (model, sandbox) = (smallest(), prepare(Sandbox::new(), &smallest()));
    export(&sandbox, "-o x.pte --dump-ir ir");
    assert!(sandbox.path("ir").read_dir().unwrap().count() >= 4);
    let text =
        "The quick brown fox jumps over the lazy dog, and then takes a long rest. ".repeat(3);
    sandbox.write("text.txt", &text);
    let arguments =
        "eval x.pte --against m --text text.txt --window 48 --windows 2 --save-logits l.npy --json";
    let found = sandbox.ptero(arguments).succeeds().json();
    assert_eq!(
        (&found["tokens"], &found["top1"]),
        (&96.into(), &1.0.into())
    );
    assert!(found["kl"].as_f64().unwrap() < 0.01, "{found}");

    let (file, vocab) = (sandbox.read("l.npy"), model.vocab_size());
    let (header, data) = file.split_at(file.len() - 96 * vocab * 4);
    assert!(String::from_utf8_lossy(header).contains(&format!("(2, 48, {vocab})")));
    let logits: Vec<f64> = data
        .as_chunks()
        .0
        .iter()
        .map(|&it| f32::from_le_bytes(it).into())
        .collect();
    let (tokens, mut losses) = (tokenize(&sandbox, "m/tokenizer.json", &text), Vec::new());
    for (position, row) in logits.chunks(vocab).enumerate() {
        let best = (0..vocab)
            .max_by(|&a, &b| row[a].total_cmp(&row[b]))
            .unwrap() as u32;
        assert_eq!(
            [best],
            *model.continuation(&tokens[position / 48 * 48..=position], 1)
        );
        if position % 48 < 47 {
            let total: f64 = row.iter().map(|it| it.exp()).sum();
            losses.push(total.ln() - row[tokens[position + 1] as usize]);
        }
    }
    let loss = losses.iter().sum::<f64>() / losses.len() as f64;
    assert!(
        (found["perplexity"].as_f64().unwrap().ln() - loss).abs() < 1e-3,
        "{loss} {found}"
    );
}
