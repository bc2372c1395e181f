//! The float networks of a vision-language model against `transformers`.

use std::fs;
use std::path::Path;

use ptero_export_llama::FloatModel;
use ptero_picture::Picture;
use ptero_tests::{Run, Sandbox, TinyVision, inputs};
use serde_json::json;

use crate::support::{assert_fails, edit, open, resolve};

/// The logits after each of `ids`, which hold the places of `picture`.
fn logits(model: &Path, picture: &Picture, ids: &[u32]) -> Vec<f32> {
    let checkpoint = open(model).unwrap();
    let encoder = checkpoint.image_encoder().unwrap();
    let processor = &encoder.config().processor;
    let plan = processor.plan(picture.size(), None);
    let tiles = processor.tiles(picture, &plan).unwrap();
    let rows = encoder.encode(&tiles).unwrap().concat();
    let mut row_ids = checkpoint.config.vocab_size as u32..;
    let place = |&id: &u32| match id == encoder.config().token_id {
        true => row_ids.next().unwrap(),
        false => id,
    };
    let tokens = Vec::from_iter(ids.iter().map(place));
    let float = FloatModel::new(&checkpoint.with_picture_rows(rows).unwrap());
    float.logits(&tokens, 0).unwrap()
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn each_shape_of_the_family_has_the_logits_of_transformers() {
    let usual = TinyVision::default();
    // As in SmolVLM2-2.2B, the patches leave some pixels over and the rows are odd in number.
    let uneven = TinyVision {
        model_type: "smolvlm",
        tile: 38,
        image_size: 38,
        scale_factor: 3,
        is_tied: true,
        ..usual
    };
    let smaller_tiles = TinyVision {
        image_size: 64,
        scale_factor: 2,
        ..usual
    };
    let sandbox = Sandbox::new();
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/picture_models.py"
    ));
    let folders = ["usual", "uneven", "smaller"].map(|name| sandbox.path(name));
    for (model, folder) in [usual, uneven, smaller_tiles].iter().zip(&folders) {
        model.write(&folder.join("model"));
        python.arg(folder);
    }
    python.env("PYTHONDONTWRITEBYTECODE", "1").succeeds();

    for folder in folders {
        let read = |name: &str| fs::read(folder.join(name)).unwrap();
        let ids: Vec<u32> = serde_json::from_slice(&read("ids.json")).unwrap();
        let picture = Picture::from_bytes(read("picture.png")).unwrap();
        for (form, answer) in [
            ("model", "logits.f32"),
            ("current", "logits.f32"),
            ("adapter", "adapter.f32"),
        ] {
            let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&read(answer));
            let actual = logits(&folder.join(form), &picture, &ids);
            assert_eq!(actual.len(), expected.len());
            let errors = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs());
            let worst = errors.max_by(f32::total_cmp).unwrap();
            println!("{form} in {folder:?}: {worst:e}");
            assert!(worst <= 1e-3, "{form} in {folder:?} is off by {worst}");
        }
    }
}

#[test]
fn settings_that_do_not_fit_the_model_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let model = sandbox.path("m");
    let preprocessor = "preprocessor_config.json";
    for (file, changes, expected) in [
        (
            "config.json",
            json!({"image_token_id": 9999}),
            "image_token_id",
        ),
        ("config.json", json!({"scale_factor": 3}), "scale_factor"),
        (
            "config.json",
            json!({"vision_config": {"num_channels": 1}}),
            "num_channels",
        ),
        (
            "config.json",
            json!({"vision_config": {"hidden_size": 33}}),
            "heads",
        ),
        (
            "processor_config.json",
            json!({"image_seq_len": 5}),
            "image_seq_len",
        ),
        (preprocessor, json!({"size": {"height": 8}}), "longest_edge"),
        (preprocessor, json!({"resample": 9}), "resample"),
        (preprocessor, json!({"image_std": 0}), "image_std"),
    ] {
        TinyVision::default().write(&model);
        edit(&model.join(file), &changes);
        assert_fails(resolve(&model), &[expected]);
    }
    fs::remove_file(model.join(preprocessor)).unwrap();
    assert_fails(resolve(&model), &[preprocessor, "copy it"]);
}
