//! Files that ExecuTorch wrote.

mod cpu_files;
mod restart;

use std::path::PathBuf;
use std::process::Command;

use ptero_backend_qnn::Sdk;
use ptero_runtime::Program;
use serde_json::{Value, json};

use crate::support::sandbox::Sandbox;
use crate::support::toy::byte_tokenizer;
use crate::support::{assert_contains, required_path};
use crate::upstream_flags::observed;

/// What ExecuTorch's runtime decodes from the token 1, in every story file.
const OPENING: [u32; 27] = [
    403, 407, 261, 378, 432, 383, 286, 261, 376, 298, 315, 421, 395, 317, 426, 338, 401, 396, 267,
    337, 410, 408, 419, 292, 411, 322, 265,
];

/// The date, the five tokens that follow, and the releases that write the layout.
const STORIES: [(&str, [u32; 5], &str); 4] = [
    ("2025-07", [282, 295, 433, 432, 269], "0.7 to 1.0"),
    ("2025-12", [262, 379, 419, 415, 271], "1.1"),
    ("2026-03", [262, 379, 419, 415, 271], "1.2 to 1.3"),
    ("2026-07", [262, 379, 416, 422, 328], "1.4 and later"),
];

fn data(path: &str) -> PathBuf {
    required_path("PTERO_TEST_DATA").join(path)
}

fn story(date: &str) -> Vec<u8> {
    std::fs::read(data(&format!("pte/stories260k-{date}.pte"))).unwrap()
}

fn commas(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn every_generation_of_the_story_file_gives_upstreams_tokens() {
    let sandbox = Sandbox::with_sdk();
    for (date, ending, _) in STORIES {
        sandbox.write("m.pte", story(date));
        let outcome =
            sandbox.run("run m.pte --prompt-ids 1 --temperature 0 --max-new-tokens 32 --json");
        assert_eq!(outcome.stderr, "", "the library's noise");
        let answer = outcome.json();
        assert_eq!(
            answer["token_ids"],
            json!([&OPENING[..], &ending].concat()),
            "{date}"
        );
        assert_eq!(answer["backend"], "qnn-emulator");

        let prompt = commas(&OPENING[..12]);
        let outcome = sandbox.run(&format!(
            "run m.pte --prompt-ids 1,{prompt} --max-new-tokens 8 --json --profile"
        ));
        assert_eq!(
            outcome.json()["token_ids"],
            json!(OPENING[12..20]),
            "{date}"
        );
        let trace: Value = serde_json::from_str(&sandbox.read("ptero-trace.json")).unwrap();
        let calls = |method| {
            trace["traceEvents"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["name"] == method)
                .count()
        };
        assert_eq!((calls("prefill_forward"), calls("kv_forward")), (1, 7));
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn inspect_dates_each_layout_with_no_sdk() {
    let sandbox = Sandbox::new();
    for (date, _, releases) in STORIES {
        sandbox.write("m.pte", story(date));
        let report = sandbox.run("inspect m.pte --json").json();
        assert_eq!(
            [&report["executorch_releases"], &report["soc"]],
            [releases, "SM8650"]
        );
        assert_eq!(
            report["sdk_version"],
            if date == "2025-07" {
                "2.28.0"
            } else {
                "2.37.0"
            }
        );
        let model = &report["language_model"];
        assert_eq!(
            [&model["context"], &model["prefill"], &model["cache_bits"]],
            [128, 32, 8]
        );
        assert_eq!(model["cache_per_head"], date == "2025-07");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn the_command_that_crashed_upstream_runs_as_typed() {
    let sandbox = Sandbox::with_sdk();
    sandbox.write("c.pte", story("2025-07"));
    let mut special = Vec::from(
        [
            "begin_of_text",
            "start_header_id",
            "end_header_id",
            "eot_id",
        ]
        .map(|it| format!("<|{it}|>")),
    );
    special.extend((4..256).map(|it| format!("<|reserved_{it}|>")));
    sandbox.write(
        "tokenizer.json",
        byte_tokenizer(&special.iter().map(String::as_str).collect::<Vec<_>>()),
    );

    let outcome = sandbox.run(
        "--model_path c.pte --tokenizer_path tokenizer.json --decoder_model_version llama3 --prompt hello --seq_len 128",
    );
    assert!(observed(outcome).1["prompt_tokens"].as_u64() > Some(20));
    let prompt =
        "user<|end_header_id|>\n\nhello<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n";
    assert_contains(&sandbox.read("outputs.txt"), &["<|begin_of_text|>", prompt]);
}

/// Makes a story file's blob `len` bytes long, without taking the space.
fn write_grown(sandbox: &Sandbox, date: &str, header: u64, len: u64) -> u64 {
    let mut bytes = story(date);
    let program = Program::from_bytes(&bytes).unwrap();
    let old = program.data(program.methods()[0].delegates[0].blob).len() as u64;
    let start = bytes.len() - old as usize;
    for at in 0..start - 8 {
        if bytes[at..at + 8] == old.to_le_bytes() {
            bytes[at..at + 8].copy_from_slice(&len.to_le_bytes());
        }
    }
    bytes[start + 12..start + 20].copy_from_slice(&(len - header).to_le_bytes());
    sandbox.write("m.pte", bytes);
    let file = std::fs::File::options()
        .write(true)
        .open(sandbox.path().join("m.pte"));
    file.unwrap().set_len(start as u64 + len).unwrap();
    start as u64 + len
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn blobs_over_two_and_four_gibibytes_have_their_true_sizes() {
    let sandbox = Sandbox::new();
    for (date, header, len) in [
        ("2026-07", 256, 2_453_370_424),
        ("2025-07", 20, 2_453_370_424),
        ("2026-07", 256, 5 << 30),
    ] {
        let file_len = write_grown(&sandbox, date, header, len);
        let report = sandbox.run("inspect m.pte --json").json();
        let delegate = &report["methods"][0]["delegates"][0];
        assert_eq!([&report["file_bytes"], &delegate["bytes"]], [file_len, len]);
        assert_eq!(delegate["qnn"]["binary_bytes"], len - header);
        assert_contains(
            &sandbox.run("inspect m.pte").stdout,
            &[&format!("{len} bytes")],
        );
    }
    let outcome = sandbox.run("doctor m.pte --soc SM8650");
    assert_eq!(outcome.status, 1);
    assert_contains(&outcome.stdout, &["5.37 GB", "--shards"]);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn a_damaged_context_binary_gets_the_call_and_the_librarys_log() {
    let (sandbox, good) = (Sandbox::with_sdk(), story("2026-07"));
    let binary = good.len() - 1_331_200;
    for damaged in [binary + 40..binary + 400, binary + 100_000..good.len()] {
        let mut bytes = good.clone();
        bytes[damaged].fill(0x55);
        sandbox.write("m.pte", bytes);
        sandbox
            .run("run m.pte --prompt-ids 1 --max-new-tokens 1")
            .fails(1, &["a context binary", "(Qnn"]);
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_program_that_is_no_language_model_is_described_and_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("m.pte", std::fs::read(data("pte/add.pte")).unwrap());
    assert_contains(
        &sandbox.run("inspect m.pte").succeeds().stdout,
        &["forward", "aten::add.out"],
    );
    sandbox
        .run("run m.pte --prompt-ids 1")
        .fails(1, &["not called like a language model"]);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA, PTERO_TEST_PYTHON and QNN_SDK_ROOT"]
fn files_of_export_llama_give_the_logits_of_upstreams_runtime() {
    let (sandbox, sdk) = (Sandbox::with_sdk(), Sdk::find(None).unwrap());
    let oracle = Command::new(required_path("PTERO_TEST_PYTHON"))
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/oracle/export_llama_qnn.py"
        ))
        .args([&data("checkpoints"), sandbox.path()])
        .current_dir(sandbox.path())
        .env("LD_LIBRARY_PATH", sdk.library_dir())
        .output()
        .unwrap();
    assert!(
        oracle.status.success(),
        "{}",
        String::from_utf8_lossy(&oracle.stderr)
    );
    let read = |name: String| std::fs::read(sandbox.path().join(name)).unwrap();

    for (case, shards) in [("whole", 1), ("sharded", 2)] {
        let report = sandbox.run(&format!("inspect {case}.pte --json")).json();
        assert_eq!(report["language_model"]["mode"], "stateful");
        assert_eq!(
            report["methods"][0]["delegates"].as_array().unwrap().len(),
            shards
        );

        let (ids, logits) = (read(format!("{case}.ids")), read(format!("{case}.logits")));
        let rows: Vec<_> = logits.chunks(512 * 4).collect();
        assert_ne!(
            rows[1], rows[2],
            "the cache must matter: these follow the same token"
        );
        sandbox.write("prompt.ids", &ids[..5 * 8]);
        // The dump comes from a second pass, so it also shows that a reset clears the cache.
        let flags = "--tokenized_prompt prompt.ids --seq_len 32 --dump_logits_path ours.logits";
        sandbox
            .run(&format!("--model_path {case}.pte {flags}"))
            .succeeds();
        let ids: Vec<_> = ids
            .as_chunks()
            .0
            .iter()
            .map(|&id| u64::from_le_bytes(id) as u32)
            .collect();
        assert_eq!(sandbox.read("outputs.txt"), commas(&ids), "{case}");
        assert!(read("ours.logits".into()) == logits, "{case}");
    }
}
