//! The float graph against `transformers`, and the readers against what it and PyTorch write.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_export_llama::FloatModel;
use ptero_export_llama::checkpoint::ModelSource;
use ptero_tests::{Dtype, Family, Run, Sandbox, TinyModel, Weight, inputs, write_safetensors};
use serde_json::json;

use crate::guides;
use crate::support::{edit, offline, open, quiet};

const TOLERANCE: f32 = 1e-3;

/// A model in `folder/model`, on which `tokens` are run from each of `starts`.
struct Case {
    folder: PathBuf,
    tokens: Vec<u32>,
    starts: [usize; 2],
    /// The forms that Python saves the model in, which must all give the same logits.
    forms: &'static [&'static str],
}

fn check(sandbox: &Sandbox, cases: &[Case]) {
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/reference_models.py"
    ));
    for case in cases {
        let request = json!({"tokens": case.tokens, "starts": case.starts, "forms": case.forms});
        fs::write(case.folder.join("request.json"), request.to_string()).unwrap();
        python.arg(&case.folder);
    }
    python.succeeds();

    for case in cases {
        let bytes = fs::read(case.folder.join("logits.f32")).unwrap();
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
        for form in ["model"].iter().chain(case.forms) {
            let path = case.folder.join(form);
            let actual = logits(&path, case);
            assert_eq!(actual.len(), expected.len());
            let errors = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs());
            let worst = errors.max_by(f32::total_cmp).unwrap();
            println!("{}: {worst:e}", path.display());
            assert!(worst <= TOLERANCE, "{} is off by {worst}", path.display());
        }
    }
}

fn logits(model: &Path, case: &Case) -> Vec<f32> {
    let mut options = offline();
    options.config = Some(case.folder.join("as_llama.json")).filter(|path| path.exists());
    let source = ModelSource::resolve(model, &options, &quiet).unwrap();
    let model = FloatModel::new(&source.open(&quiet).unwrap());
    case.starts
        .map(|start| model.logits(&case.tokens, start).unwrap())
        .concat()
}

fn tiny_case(sandbox: &Sandbox, name: &str, model: &TinyModel) -> Case {
    model.write_hugging_face(&sandbox.path(name).join("model"));
    Case {
        folder: sandbox.path(name),
        // RoPE sees only distances, so it is the length that brings out its slow frequencies.
        tokens: (0..200).map(|it| it * it % 317).collect(),
        starts: [0, 3800],
        forms: &["current"],
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_family_has_the_logits_of_transformers() {
    let (sandbox, mut cases) = (Sandbox::new(), Vec::new());
    for family in Family::ALL {
        let mut case = tiny_case(
            &sandbox,
            &format!("{family:?}"),
            &TinyModel::new(family).random(),
        );
        case.forms = match family {
            Family::Qwen3 | Family::Qwen25 => &["current", "pickled"],
            _ => &["current", "meta"],
        };
        cases.push(case);
    }

    let model = TinyModel::new(Family::Llama2).random();
    let case = tiny_case(&sandbox, "biased", &model);
    let mut weights = model.weights();
    for (name, weight) in model
        .weights()
        .iter()
        .filter(|it| it.0.ends_with("proj.weight"))
    {
        let (shape, values) = (
            vec![weight.shape[0]],
            weight.values[..weight.shape[0]].into(),
        );
        weights.insert(name.replace("weight", "bias"), Weight { shape, values });
    }
    write_safetensors(
        &case.folder.join("model/model.safetensors"),
        &weights,
        Dtype::F32,
    );
    let linear = json!({"type": "linear", "factor": 2.0});
    let changes = json!({"attention_bias": true, "mlp_bias": true, "rope_scaling": linear});
    edit(&case.folder.join("model/config.json"), &changes);
    cases.push(case);

    let mut case = tiny_case(&sandbox, "mistral", &model);
    case.forms = &[];
    guides::make_mistral(&case.folder.join("model"));
    let translated = guides::mistral_as_llama(sandbox.read_json("mistral/model/config.json"));
    sandbox.write("mistral/as_llama.json", translated.to_string());
    cases.push(case);

    check(&sandbox, &cases);
}

/// Without this, the comparison above might pass with any scaling.
#[test]
fn the_wrong_rope_factor_would_show() {
    let sandbox = Sandbox::new();
    let case = tiny_case(&sandbox, "llama", &TinyModel::new(Family::Llama32).random());
    let model = case.folder.join("model");
    let right = logits(&model, &case);
    let mut scaling = sandbox.read_json("llama/model/config.json")["rope_scaling"].take();
    scaling["factor"] = 8.into();
    edit(
        &model.join("config.json"),
        &json!({"rope_scaling": scaling}),
    );
    let wrong = logits(&model, &case);
    assert!(
        right
            .iter()
            .zip(wrong)
            .any(|(a, b)| (a - b).abs() > 2.0 * TOLERANCE)
    );
}

#[test]
fn the_wired_models_follow_their_rule_in_float() {
    for (family, layers) in Family::ALL.into_iter().zip([1, 8, 2, 3, 4]) {
        let (sandbox, model) = (Sandbox::new(), TinyModel::new(family).layers(layers));
        model.write_meta(&sandbox.path(""));
        let tokens: Vec<u32> = (0..64).map(|it| it * it % 317).collect();
        let logits = FloatModel::new(&open(&sandbox.path("")).unwrap())
            .logits(&tokens, 0)
            .unwrap();
        for (position, row) in logits.chunks(model.vocab_size()).enumerate() {
            let next = model.continuation(&tokens[..=position], 1)[0] as usize;
            let rivals = row.iter().filter(|&&it| it > row[next] - 5.0).count();
            assert_eq!(rivals, 1, "{family:?} at {position}");
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_MODEL"]
fn smollm2_has_the_logits_of_transformers_in_both_layouts() {
    let sandbox = Sandbox::new();
    let real = inputs::real_model().canonicalize().unwrap();
    std::os::unix::fs::symlink(&real, sandbox.path("model")).unwrap();
    let tokenizer = ptero_tokenizer::Tokenizer::from_file(real.join("tokenizer.json")).unwrap();
    let text =
        "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\nIt is";
    let case = Case {
        folder: sandbox.path(""),
        tokens: tokenizer
            .encode(text, ptero_tokenizer::SpecialTokens::Recognize)
            .unwrap(),
        starts: [0, 4000],
        forms: &["meta"],
    };
    check(&sandbox, &[case]);
}
