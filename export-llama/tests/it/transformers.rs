//! The float graph against `transformers`, and the readers against what it and PyTorch write.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_export_llama::{FloatModel, checkpoint};
use ptero_tests::Hybrid;
use ptero_tests::{
    Dtype, Family, Gemma4, Run, Sandbox, TinyModel, Variant, Weight, inputs, write_safetensors,
};
use serde_json::{Value, json};

use crate::support::{edit, open};

const TOLERANCE: f32 = 1e-3;

/// A model in `folder/model`, on which `tokens` are run from each of `starts`.
struct Case {
    folder: PathBuf,
    tokens: Vec<u32>,
    starts: &'static [usize],
    /// The forms that Python saves the model in, which must all give the same logits.
    forms: &'static [&'static str],
    /// The settings of each LoRA adapter that Python puts on the model, in `folder/adapter-N`.
    adapters: Vec<Value>,
}

fn check(sandbox: &Sandbox, cases: &[Case]) {
    let mut python = sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/reference_models.py"
    ));
    for case in cases {
        let request = json!({"tokens": case.tokens, "starts": case.starts, "forms": case.forms, "adapters": case.adapters});
        fs::write(case.folder.join("request.json"), request.to_string()).unwrap();
        python.arg(&case.folder);
    }
    python.succeeds();

    for case in cases {
        let forms = ["model"]
            .iter()
            .chain(case.forms)
            .map(|&it| (it.into(), "logits".into()));
        let adapters = (0..case.adapters.len()).map(|it| format!("adapter-{it}"));
        for (form, answer) in forms.chain(adapters.map(|it| (it.clone(), it))) {
            let bytes = fs::read(case.folder.join(answer + ".f32")).unwrap();
            let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
            let path = case.folder.join::<String>(form);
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
    let model = FloatModel::new(&open(model).unwrap());
    let from = |&start: &usize| model.logits(&case.tokens, start).unwrap();
    case.starts.iter().flat_map(from).collect()
}

fn tiny_case(sandbox: &Sandbox, name: &str, model: &TinyModel) -> Case {
    model.write_hugging_face(&sandbox.path(name).join("model"));
    case_in(sandbox, name)
}

fn variant_case(sandbox: &Sandbox, variant: Variant) -> Case {
    let name = format!("{variant:?}");
    variant.write(&sandbox.path(&name).join("model"));
    case_in(sandbox, &name)
}

/// Fixed state does not see positions, so these run a long text.
fn hybrid_cases(sandbox: &Sandbox) -> Vec<Case> {
    let planted = [Hybrid::lfm2(), Hybrid::qwen3_5()].map(Hybrid::planted);
    let mut cases = Vec::new();
    for (index, model) in planted
        .into_iter()
        .chain(Hybrid::other_shapes())
        .enumerate()
    {
        let name = format!("hybrid-{index}");
        model.write(&sandbox.path(&name).join("model"));
        let mut case = case_in(sandbox, &name);
        case.tokens = (0..4010).map(|it| it * it % 1009 % 317).collect();
        case.starts = &[0];
        case.forms = &[];
        cases.push(case);
    }
    for (name, model) in [("lfm2", Hybrid::lfm2()), ("qwen3_5", Hybrid::qwen3_5())] {
        model.write(&sandbox.path(name).join("model"));
        let mut case = case_in(sandbox, name);
        case.forms = &["current", "with_vision"];
        case.adapters = vec![json!({"target_modules": "all-linear"})];
        cases.push(case);
    }
    cases
}

fn case_in(sandbox: &Sandbox, name: &str) -> Case {
    Case {
        folder: sandbox.path(name),
        // RoPE sees only distances, so it is the length that brings out its slow frequencies.
        tokens: (0..200).map(|it| it * it % 317).collect(),
        starts: &[0, 3800],
        forms: &["current"],
        adapters: Vec::new(),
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

    cases.extend(hybrid_cases(&sandbox));
    for variant in Variant::ALL {
        let mut case = variant_case(&sandbox, variant);
        if matches!(variant, Variant::Gemma3 | Variant::Ministral3) {
            case.forms = &["current", "with_vision"];
        }
        cases.push(case);
    }

    let shapes = [Gemma4::default()]
        .into_iter()
        .chain(Gemma4::other_shapes());
    for (index, model) in shapes.enumerate() {
        let name = format!("Gemma4-{index}");
        model.write(&sandbox.path(&name).join("model"));
        let mut case = case_in(&sandbox, &name);
        if index == 0 {
            case.forms = &["current", "with_encoders"];
            case.adapters = vec![json!({"target_modules": "all-linear"})];
        }
        cases.push(case);
    }
    check(&sandbox, &cases);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn adapters_give_the_logits_of_peft() {
    let sandbox = Sandbox::new();
    let all = json!({"target_modules": "all-linear"});
    let tied = TinyModel::new(Family::Qwen25).random();
    let mut cases = [
        tiny_case(&sandbox, "tied", &tied),
        variant_case(&sandbox, Variant::Phi4Mini),
        variant_case(&sandbox, Variant::Granite4),
        variant_case(&sandbox, Variant::Gemma3),
    ];
    cases[0].adapters = vec![
        json!({"r": 4, "lora_alpha": 12, "pickled": true}),
        json!({"use_rslora": true, "target_modules": "all-linear"}),
        json!({
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\..*": 3},
            "alpha_pattern": {"layers.0.mlp.down_proj": 20, "proj": 99},
        }),
        json!({"use_dora": true, "target_modules": "all-linear"}),
        json!({"bias": "all", "modules_to_save": ["input_layernorm", "lm_head"]}),
        json!({"modules_to_save": ["embed_tokens"]}),
        json!({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": true}),
        json!({"modules_to_save": ["embed_tokens", "lm_head"], "new_tokens": 3}),
        json!({"target_modules": ["embed_tokens", "lm_head"]}),
        json!({"target_modules": ["embed_tokens"]}),
        json!({"target_modules": ["embed_tokens"], "ensure_weight_tying": true}),
    ];
    cases[1].adapters = vec![json!({"use_dora": true, "target_modules": "all-linear"})];
    cases[2].adapters = vec![all];
    cases[3].adapters =
        vec![json!({"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["q_norm"]})];
    for case in &mut cases {
        case.tokens.truncate(24);
        case.forms = &[];
    }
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
        starts: &[0, 4000],
        // Any other family's folder can be checked in its own layout.
        forms: match open(&real).unwrap().config.family {
            checkpoint::Family::Llama => &["meta"],
            _ => &[],
        },
        adapters: Vec::new(),
    };
    check(&sandbox, &[case]);
}
