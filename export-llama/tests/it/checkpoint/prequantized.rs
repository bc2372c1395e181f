//! Meta's SpinQuant and QLoRA checkpoints, against ExecuTorch's loader.

use ptero_export_llama::FloatModel;
use ptero_export_llama::checkpoint::ModelSource;
use ptero_tests::{Family, Run, Sandbox, inputs};
use serde_json::json;

use super::meta;
use crate::support::{assert_fails, edit, offline, open, quiet};

const TOKENS: [u32; 8] = [1, 4093, 198, 1780, 314, 260, 3575, 282];
const LAYERS: &str = "2";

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
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_MODEL"]
fn both_kinds_have_the_logits_of_executorchs_loader() {
    let sandbox = Sandbox::new();
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/prequantized.py"
    ));
    python.env("PYTHONDONTWRITEBYTECODE", "1");
    python.arg(inputs::real_model()).args([LAYERS, "."]);
    python.args(TOKENS.map(|id| id.to_string())).succeeds();

    for (kind, is_spinquant) in [("spinquant", true), ("qlora", false)] {
        let logits = |spinquant| {
            let mut options = offline();
            options.spinquant = spinquant;
            let source = ModelSource::resolve(sandbox.path(kind), &options, &quiet).unwrap();
            FloatModel::new(&source.open(&quiet).unwrap())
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

    let params = sandbox.path("qlora/params.json");
    edit(&params, &json!({"quantization_args": {"group_size": 64}}));
    assert_fails(open(&sandbox.path("qlora")), &["wq.scales", "groups of 64"]);
    edit(
        &params,
        &json!({"quantization_args": {"group_size": 32}, "lora_args": null}),
    );
    assert_fails(
        open(&sandbox.path("qlora")),
        &["adaptor.A.weight", "no place"],
    );
    edit(&params, &json!({"quantization_args": null}));
    assert_fails(open(&sandbox.path("qlora")), &["I8", "quantized"]);
}

#[test]
fn spinquant_is_refused_where_it_cannot_be() {
    let (folder, mut options) = (meta(Family::Llama2), offline());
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
