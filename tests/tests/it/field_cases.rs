//! Commands that failed for people with ExecuTorch, as they typed them.

use ptero_tests::{Family, LocalHub, Outcome, Run, Sandbox, TinyModel};
use serde_json::Value;

use crate::support::{assert_answers, tokenize};

const LLAMA_METADATA: &str =
    r#"--metadata '{"get_bos_id":128000, "get_eos_ids":[128009, 128001]}'"#;
const CALIBRATION: &str = r"--calibration_tasks wikitext --calibration_limit 1 --calibration_seq_length 128
    --calibration_data '<|start_header_id|>user<|end_header_id|>\n\nTell me a story.<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n'";

fn llama(layers: usize) -> (Sandbox, TinyModel) {
    as_meta_writes(TinyModel::new(Family::Llama32).layers(layers))
}

fn as_meta_writes(model: TinyModel) -> (Sandbox, TinyModel) {
    let sandbox = Sandbox::with_sdk();
    model.write_meta(&sandbox.path("M"));
    (sandbox, model)
}

fn compat(sandbox: &Sandbox, arguments: &str) -> Outcome {
    sandbox.ptero(&format!("compat {arguments}")).succeeds()
}

/// Checks the file's chip, and the number of shards in each of its methods.
fn inspect(sandbox: &Sandbox, file: &str, soc: &str, shards: &[usize]) -> Value {
    let found = sandbox
        .ptero(&format!("inspect {file} --json"))
        .succeeds()
        .json();
    assert_eq!(found["soc"], soc);
    let methods = found["methods"].as_array().unwrap().iter();
    let counts: Vec<_> = methods
        .map(|it| it["delegates"].as_array().unwrap().len())
        .collect();
    assert_eq!(counts, shards);
    found
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn llama_with_no_calibration_flags_is_calibrated() {
    let (sandbox, model) = llama(2);
    let arguments = format!(
        "export_llama --checkpoint M/consolidated.00.pth -p M/params.json -kv --disable_dynamic_shape
         --qnn --pt2e_quantize qnn_16a4w -d fp32 {LLAMA_METADATA} --soc_model SM8550 --output_name=a.pte"
    );
    compat(&sandbox, &arguments).says(&["128009 is left out"]);
    let found = inspect(&sandbox, "a.pte", "SM8550", &[1]);
    assert!(found["manifest"]["chat_template"].is_object());
    assert!(sandbox.read_json("a.report.json")["calibration"]["tokens"].as_u64() > Some(1000));
    assert_answers(&sandbox, "a.pte", &model);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn llama_in_eight_shards_answers_as_it_does_in_one() {
    let (sandbox, model) = llama(8);
    let arguments = format!(
        "export_llama -t M/tokenizer.model -p M/params.json -c M/consolidated.00.pth --use_kv_cache
         --qnn --pt2e_quantize qnn_16a4w -d fp32 {LLAMA_METADATA} --output_name=b.pte
         --disable_dynamic_shape --num_sharding 8 {CALIBRATION}"
    );
    compat(&sandbox, &arguments).says(&["SM8650", "built-in text"]);
    inspect(&sandbox, "b.pte", "SM8650", &[8]);
    assert_answers(&sandbox, "b.pte", &model);

    compat(
        &sandbox,
        &format!("{arguments} --num_sharding 0 --output_name=whole.pte"),
    );
    inspect(&sandbox, "whole.pte", "SM8650", &[1]);
    assert_answers(&sandbox, "whole.pte", &model);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn qwen3_by_name_answers_llama_mains_command() {
    let (sandbox, model) = (Sandbox::with_sdk(), TinyModel::new(Family::Qwen3));
    let hub = LocalHub::start();
    model.write_hugging_face(&sandbox.path("published"));
    hub.publish("Qwen/Qwen3-0.6B", &sandbox.path("published"));
    sandbox.write("0_6b_config.json", model.params_json().to_string());
    sandbox.write("tokenizer.json", sandbox.read("published/tokenizer.json"));

    let mut export = sandbox.ptero(&format!(
        r#"compat export_llama --model qwen3-0_6b --params 0_6b_config.json --use_kv_cache --qnn
           --pt2e_quantize qnn_16a4w --metadata '{{"get_bos_id": 151644, "get_eos_ids":[151645]}}'
           --output_name=d.pte --disable_dynamic_shape {CALIBRATION} --verbose"#
    ));
    let outcome = export.envs(hub.variables()).succeeds();
    outcome.says(&["<|eot_id|>", "another model's special tokens"]);
    inspect(&sandbox, "d.pte", "SM8650", &[1]);

    let arguments =
        "--model_path d.pte --tokenizer_path tokenizer.json --prompt 'Who are you?' --seq_len 128";
    let outcome = sandbox.ptero_run(arguments).succeeds();
    let templated = "<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\n";
    let prompt = tokenize(&sandbox, "tokenizer.json", templated);
    // The temperature is 0.8, but the best token holds more than the top-p of 0.9.
    let answer = model.text(&model.continuation(&prompt, 128 - prompt.len()));
    outcome.says(&["chat template"]);
    assert!(
        outcome
            .stdout
            .contains(&format!("{answer}\nPyTorchObserver {{")),
        "{answer}\n{outcome}"
    );
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn llama_in_four_hybrid_shards_suits_an_old_chip() {
    let model = TinyModel::new(Family::Llama32).layers(4);
    let (sandbox, model) = as_meta_writes(model.rope_theta(1e3));
    let arguments = "llama.py -b build-android/ -m SA8295 --ptq 16a4w --checkpoint M/consolidated.00.pth
         --params M/params.json --tokenizer_model M/tokenizer.model --prefill_ar_len 64 --max_seq_len 1024
         --prompt 'Once upon a time' --compile_only --llama_model llama3_2 --model_mode hybrid
         --kv_updater smart_mask --num_sharding 4";
    compat(&sandbox, arguments).says(&["no LPBQ"]);
    let file = "llama_qnn/hybrid_llama_qnn.pte";
    let found = inspect(&sandbox, file, "SA8295", &[4, 4]);
    assert_eq!(found["language_model"]["context"], 1024);
    assert_eq!(found["language_model"]["prefill"], 64);
    assert_answers(&sandbox, "llama_qnn/hybrid_llama_qnn.cpu.pte", &model);

    compat(&sandbox, &format!("{arguments} --emulator"));
    inspect(&sandbox, file, "SA8295", &[4, 4]);
    assert_answers(&sandbox, file, &model);
}
