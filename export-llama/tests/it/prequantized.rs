//! Meta's SpinQuant and QLoRA checkpoints, against ExecuTorch's loader.

use ptero_export_llama::checkpoint::ModelSource;
use ptero_export_llama::{Checkpoint, FloatModel};
use ptero_tests::{Family, Run, Sandbox, TinyModel, inputs};
use serde_json::json;

use crate::support::{assert_fails, edit, offline, open, quiet};

const TOKENS: [u32; 8] = [1, 93, 198, 280, 314, 260, 75, 282];
/// From ExecuTorch's README, without the checkpoint and the backend, and with a short context.
const UPSTREAM_FLAGS: &str = r#"--use_sdpa_with_kv_cache --xnnpack-extended-ops
    --preq_mode 8da4w_output_8da8w --preq_group_size 32 --max_seq_length 32 --output_name a.pte
    -kv -d fp32 --preq_embedding_quantize 8,0
    --metadata '{"get_bos_id":128000, "get_eos_ids":[128009, 128001]}'"#;

/// The root mean square of the difference, over that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let square = |it: f32| f64::from(it).powi(2);
    let error: f64 = actual
        .iter()
        .zip(expected)
        .map(|(a, b)| square(a - b))
        .sum();
    (error / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON, PTERO_TEST_MODEL and QNN_SDK_ROOT"]
fn both_kinds_have_the_logits_of_executorchs_loader_and_export_with_its_flags() {
    let (sandbox, tiny) = (Sandbox::with_sdk(), TinyModel::new(Family::Llama32));
    tiny.write_hugging_face(&sandbox.path("tiny"));
    let ids = TOKENS.map(|id| id.to_string()).join(",");
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/prequantized.py"
    ));
    python.env("PYTHONDONTWRITEBYTECODE", "1");
    python
        .arg(&ids)
        .arg(inputs::real_model())
        .arg("tiny")
        .succeeds();

    for (kind, is_spinquant) in [("spinquant-0", true), ("qlora-0", false)] {
        let logits = |spinquant| {
            let mut options = offline();
            options.spinquant = spinquant;
            let source = ModelSource::resolve(sandbox.path(kind), &options, &quiet).unwrap();
            FloatModel::new(&Checkpoint::open(&source, &quiet).unwrap())
                .logits(&TOKENS, 0)
                .unwrap()
        };
        let read =
            |name| bytemuck::pod_collect_to_vec(&sandbox.read(&format!("{kind}/{name}.f32")));
        let (ours, exact) = (logits(None), read("exact"));
        let errors = [&exact, &read("upstream")].map(|it| relative_error(&ours, it));
        let wrong = relative_error(&logits(Some(!is_spinquant)), &exact);
        println!("{kind}: {errors:?}, and {wrong} if taken for the other kind");
        // ExecuTorch rounds each projection's input to 8 bits.
        assert!(
            errors[0] < 1e-4 && errors[1] < 0.05 && wrong > 0.2,
            "{kind}"
        );
    }

    for (kind, flags) in [
        ("spinquant-1", "-X --use_spin_quant native"),
        ("qlora-1", "--qnn -qat -lora 16 --emulator"),
    ] {
        sandbox.write(
            &format!("{kind}/tokenizer.json"),
            sandbox.read("tiny/tokenizer.json"),
        );
        let files = format!("--checkpoint {kind}/consolidated.00.pth --params {kind}/params.json");
        sandbox
            .ptero(&format!(
                "compat export_llama {files} {flags} {UPSTREAM_FLAGS}"
            ))
            .succeeds();
        let mut run = sandbox.ptero(&format!(
            "run a.pte --prompt-ids {ids} --max-new-tokens 6 --json"
        ));
        assert_eq!(
            run.succeeds().token_ids(),
            tiny.continuation(&TOKENS, 6),
            "{kind}"
        );
    }

    let params = sandbox.path("qlora-0/params.json");
    edit(&params, &json!({"quantization_args": {"group_size": 64}}));
    assert_fails(
        open(&sandbox.path("qlora-0")),
        &["wq.scales", "groups of 64"],
    );
    edit(
        &params,
        &json!({"quantization_args": {"group_size": 32}, "lora_args": null}),
    );
    assert_fails(
        open(&sandbox.path("qlora-0")),
        &["adaptor.A.weight", "no place"],
    );
    edit(&params, &json!({"quantization_args": null}));
    assert_fails(open(&sandbox.path("qlora-0")), &["I8", "quantized"]);
}

#[test]
fn spinquant_is_refused_where_it_cannot_be() {
    let folder = tempfile::tempdir().unwrap();
    TinyModel::new(Family::Llama2)
        .layers(1)
        .write_meta(folder.path());
    let mut options = offline();
    options.spinquant = Some(true);
    assert_fails(
        ModelSource::resolve(folder.path(), &options, &quiet),
        &["no SpinQuant checkpoint"],
    );
    edit(
        &folder.path().join("params.json"),
        &json!({"quantization_args": {"group_size": 32}}),
    );
    assert_fails(open(folder.path()), &["192", "no power of two"]);
}
