//! ExecuTorch's files for XNNPACK, and its graphs that are prepared on the device.

use ptero_runner_llama::Model;

use super::data;
use crate::call::{floats, npy};
use crate::support::sandbox::Sandbox;
use crate::support::{assert_contains, tokenizer_of_512};

const SAMPLES: [&str; 3] = ["llama_8da4w_e4", "llama_spinquant_et05", "qwen3_optimum"];
const TOKENS: [u32; 11] = [1, 17, 230, 45, 511, 99, 3, 404, 77, 256, 8];
/// The tokens so far at each row of logits that ExecuTorch's runtime gave.
const RECORDED: [usize; 5] = [5, 6, 9, 10, 11];

fn assert_is_row(found: &[f32], name: &str, row: usize) {
    let expected = floats(data(&format!("xnnpack/{name}.logits.npy")));
    let expected = expected.chunks(512).nth(row).unwrap();
    assert_eq!(found.len(), expected.len());
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 2e-5),
        "{name}, row {row}"
    );
}

fn with_sample(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(
        "m.pte",
        std::fs::read(data(&format!("xnnpack/{name}.pte"))).unwrap(),
    );
    sandbox.write("tokenizer.json", tokenizer_of_512());
    sandbox
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn the_decoder_gives_upstreams_logits_however_it_is_fed() {
    for name in SAMPLES {
        let mut model = Model::open(data(&format!("xnnpack/{name}.pte"))).unwrap();
        let decoder = model.decoder_mut();
        assert_eq!(decoder.context_len(), 64);
        let mut each = Vec::new();
        decoder
            .feed_each(&TOKENS, |_, logits| each.push(logits.to_vec()))
            .unwrap();
        for (row, end) in RECORDED.into_iter().enumerate() {
            assert_is_row(&each[end - 1], name, row);
        }
        assert_eq!(decoder.rewind(3), 3);
        assert_eq!(decoder.feed(&TOKENS[3..9]).unwrap().to_vec(), each[8]);

        // The whole context is more than one call takes.
        let long: Vec<u32> = (0..64).map(|at| at * 37 % 512).collect();
        decoder.reset();
        let at_once = decoder.feed(&long).unwrap().to_vec();
        decoder.reset();
        decoder.set_decode_only(true);
        assert_eq!(decoder.feed(&long).unwrap().to_vec(), at_once);
        decoder.reset();
        assert_eq!(decoder.feed(&TOKENS).unwrap().to_vec(), each[10]);
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn every_command_takes_an_xnnpack_file() {
    for name in SAMPLES {
        let sandbox = with_sample(name);
        let run = "run m.pte --prompt-ids 1,17,230,45,511,1,17,230 --max-new-tokens 20 --temperature 0 --json";
        let plain = sandbox.run(run).json();
        assert_eq!(plain["token_ids"].as_array().unwrap().len(), 20);
        let drafted = sandbox.run(&format!("{run} --draft m.pte")).json();
        assert_eq!(drafted["token_ids"], plain["token_ids"]);

        sandbox
            .run("--model_path m.pte --tokenizer_path tokenizer.json --prompt hi --seq_len 9")
            .succeeds();
        sandbox.run("bench m.pte --repeat 1").succeeds();
        sandbox.run("doctor m.pte").succeeds();
        let summary = sandbox.run("inspect m.pte").succeeds().stdout;
        assert_contains(
            &summary,
            &["x XnnpackBackend", "int4 in groups of 32", "context 64"],
        );
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn call_takes_dynamic_shapes() {
    let sandbox = with_sample(SAMPLES[0]);
    sandbox.write("tokens.npy", npy("<u4", "(1, 5)", &TOKENS[..5]));
    sandbox.write("start.npy", npy("<i8", "(1,)", &[0_i64]));
    sandbox
        .run("call m.pte --input tokens.npy start.npy --output out")
        .succeeds();
    let logits = floats(sandbox.path().join("out/0.npy"));
    assert_is_row(&logits, SAMPLES[0], 0);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn call_prepares_a_dlc_and_doctor_says_what_a_device_needs() {
    let sandbox = Sandbox::with_sdk();
    let folder = data("pte/prepared-on-device");
    for name in ["mlp_online.pte", "mlp_multi_soc.pte", "mlp.input.npy"] {
        sandbox.write(name, std::fs::read(folder.join(name)).unwrap());
    }
    let mut call = sandbox.command("call mlp_online.pte --input mlp.input.npy --output out");
    assert!(call.env("PTERO_CACHE", "cache").status().unwrap().success());
    assert_eq!(
        floats(sandbox.path().join("out/0.npy")),
        floats(folder.join("mlp.output.npy"))
    );
    assert_eq!(
        sandbox
            .path()
            .join("cache/prepared")
            .read_dir()
            .unwrap()
            .count(),
        1
    );

    let advice = sandbox
        .run("doctor mlp_online.pte --soc SM8450")
        .succeeds()
        .stdout;
    assert_contains(&advice, &["libQnnHtpPrepare.so"]);
    sandbox
        .run("call mlp_multi_soc.pte --input mlp.input.npy --output out")
        .fails(1, &["several chips"]);
}
