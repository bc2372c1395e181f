use std::fs;

use ptero_checkpoint::{Family, ModelSource};
use ptero_tests::inputs;

use crate::support::{load, offline, quiet, resolve, try_values};

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn executorchs_demo_checkpoint_is_read() {
    let folder = inputs::shared_data().join("checkpoints");
    let mut options = offline();
    options.config = Some(folder.join("demo_config.json"));
    let source = ModelSource::resolve(folder.join("demo_rand_params.pth"), &options, &quiet);
    let model = load(&source.unwrap()).unwrap();
    assert_eq!(
        (model.config.layers.len(), model.config.hidden_dim),
        (5, 172)
    );
    assert_eq!(try_values(&model).unwrap().len(), 3 + 5 * 9);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn executorchs_params_for_qwen3_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let params = inputs::shared_data().join("checkpoints/qwen3-0_6b-params.json");
    fs::copy(params, folder.path().join("params.json")).unwrap();
    let config = resolve(folder.path()).unwrap().config().clone();
    assert_eq!((config.family, config.qk_norm), (Family::Qwen3, true));
    assert_eq!((config.dim, config.heads, config.head_dim), (1024, 16, 128));
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn prefixed_names_and_a_mistral_with_no_window_are_read() {
    for (case, family) in [
        ("prefixed-tensor-names", Family::Llama),
        ("mistral-no-window", Family::Mistral),
    ] {
        let folder = inputs::shared_data().join("cases").join(case).join("model");
        let model = load(&resolve(&folder).unwrap()).unwrap();
        assert_eq!(model.config.family, family);
        try_values(&model).unwrap();
    }
}
