//! Outliers of real models, planted in tiny ones: Gemma's channels, a massive first token, and a
//! neuron for one script.

use ptero_export_llama::{Calibration, Error, Export, ExportOptions, Recipe};
use ptero_tests::{Dtype, Family, Gemma4, Sandbox, TinyModel, Variant, Weights, write_safetensors};
use ptero_tokenizer::{SpecialTokens, Tokenizer};
use serde_json::json;

use crate::support::{edit, offline};

const LAYERS: usize = 8;
/// The channels of the stream that every output norm makes this many times as large as the rest.
const MASSIVE_CHANNELS: [usize; 4] = [3, 17, 40, 58];
const MASSIVE_GAIN: f32 = 2000.0;
/// The channels that every norm before a projection makes large, and that the weights make small.
const LOUD_CHANNELS: [usize; 3] = [5, 22, 47];
const LOUD_GAIN: f32 = 30.0;

fn planted() -> Weights {
    let mut weights = Variant::Gemma3.weights();
    for (name, weight) in weights.clone() {
        for layer in 2..LAYERS {
            let mut copy = weight.clone();
            copy.values.rotate_left(layer);
            let name = name.replace(&format!(".{}.", layer % 2), &format!(".{layer}."));
            weights.entry(name).or_insert(copy);
        }
    }
    for (name, weight) in &mut weights {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        for (index, value) in weight.values.iter_mut().enumerate() {
            let is_massive = MASSIVE_CHANNELS.contains(&(index % 64));
            let loud = if LOUD_CHANNELS.contains(&(index % 64)) {
                LOUD_GAIN
            } else {
                1.0
            };
            // The massive channels set the stream's mean square, and the norms that read it make
            // up for that.
            let made_up = if is_massive { 0.25 } else { MASSIVE_GAIN / 4.0 };
            let mut scale_gain = |factor: f32| *value = (*value + 1.0) * factor - 1.0;
            if has(&["post_attention", "post_feedforward"]) && is_massive {
                scale_gain(MASSIVE_GAIN);
            } else if has(&["layers.0.input_layernorm"]) {
                scale_gain(loud);
            } else if has(&["input_layernorm", "pre_feedforward"]) {
                scale_gain(made_up * loud);
            } else if has(&["model.norm"]) {
                scale_gain(made_up);
            } else if has(&["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]) {
                *value /= loud;
            }
        }
    }
    weights
}

fn options(sandbox: &Sandbox, recipe: &str, equalize: bool) -> ExportOptions {
    let text = Recipe::named(recipe).unwrap().to_toml();
    let change = |line: &str| match line.split(' ').next() {
        Some("calibration_tokens") => "calibration_tokens = 512\n".into(),
        Some("equalize") => format!("equalize = {equalize}\n"),
        _ => format!("{line}\n"),
    };
    let mut options = ExportOptions::for_cpu();
    options.recipe = Recipe::from_toml(&text.lines().map(change).collect::<String>()).unwrap();
    options.contexts = vec![32];
    options.max_kl = 99.0;
    options.output = Some(sandbox.path("x.pte"));
    (options.cache, options.source) = (None, offline());
    options
}

fn kl(sandbox: &Sandbox, recipe: &str, equalize: bool) -> f64 {
    let options = options(sandbox, recipe, equalize);
    let export = Export::plan(sandbox.path("m"), options, &|_| {}).unwrap();
    export.run().unwrap().kl
}

#[test]
fn equalizing_keeps_the_quality_that_gemmas_outliers_would_cost() {
    let sandbox = Sandbox::new();
    Variant::Gemma3.write(&sandbox.path("m"));
    edit(
        &sandbox.path("m/config.json"),
        &json!({"num_hidden_layers": LAYERS}),
    );
    write_safetensors(&sandbox.path("m/model.safetensors"), &planted(), Dtype::F32);
    let [plain, equalized] = [false, true].map(|it| kl(&sandbox, "16a8w", it));
    println!("KL {plain} as it is, {equalized} equalized");
    assert!(equalized < plain / 4.0, "{equalized} against {plain}");
}

/// The same channels in Gemma 4, whose per-layer gate reads them with no norm before it.
fn planted_in_gemma4(model: &Gemma4) -> Weights {
    // With more, this model is all noise without equalizing, and its KL stops rising.
    let gain = MASSIVE_GAIN / 4.0;
    let mut weights = model.weights();
    for (name, weight) in &mut weights {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        for (index, value) in weight.values.iter_mut().enumerate() {
            let is_massive = MASSIVE_CHANNELS.contains(&(index % 64));
            if has(&["post_attention", "post_feedforward", "post_per_layer"]) && is_massive {
                *value *= gain;
            } else if has(&["per_layer_input_gate"]) && is_massive {
                *value /= gain;
            } else if has(&["input_layernorm", "pre_feedforward", "model.norm"])
                && !has(&["layers.0.input_layernorm"])
            {
                *value *= if is_massive { 0.25 } else { gain / 4.0 };
            }
        }
    }
    weights
}

#[test]
fn equalizing_passes_gemma4s_layer_scalars_and_gates() {
    let sandbox = Sandbox::new();
    let types = ["sliding_attention", "full_attention"].repeat(LAYERS / 2);
    let changes =
        json!({"num_hidden_layers": LAYERS, "layer_types": types, "num_kv_shared_layers": 4});
    let model = Gemma4::default().with(&changes);
    model.write(&sandbox.path("m"));
    let weights = planted_in_gemma4(&model);
    write_safetensors(&sandbox.path("m/model.safetensors"), &weights, Dtype::F32);
    let [plain, equalized] = [false, true].map(|it| kl(&sandbox, "16a8w", it));
    println!("KL {plain} as it is, {equalized} equalized");
    assert!(equalized < plain / 4.0, "{equalized} against {plain}");
}

/// One neuron of the first layer sees only `token`, and makes its stream `size` times as large.
fn with_neuron_for(model: &TinyModel, token: u32, size: f32) -> Weights {
    let mut weights = model.weights();
    let mut values = |name: &str, edit: &dyn Fn(&mut [f32])| {
        edit(
            &mut weights
                .get_mut(&format!("model.{name}.weight"))
                .unwrap()
                .values,
        );
    };
    values("embed_tokens", &|table| {
        table.iter_mut().step_by(64).for_each(|mark| *mark = 0.0);
        table[64 * token as usize] = 3.0;
    });
    values("layers.0.self_attn.o_proj", &|weight| {
        weight[..64].fill(0.0)
    });
    for name in ["gate_proj", "up_proj"] {
        values(&format!("layers.0.mlp.{name}"), &|weight| {
            weight[..64].fill(0.0);
            weight[0] = size.sqrt() / 2.0;
        });
    }
    weights
}

#[test]
fn a_massive_first_token_costs_the_others_nothing() {
    let (sandbox, model) = (
        Sandbox::new(),
        TinyModel::new(Family::Llama32).layers(3).random(),
    );
    model.write_hugging_face(&sandbox.path("m"));
    let kl_at = |size, equalize| {
        let weights = with_neuron_for(&model, model.token_id("<|begin_of_text|>"), size);
        write_safetensors(&sandbox.path("m/model.safetensors"), &weights, Dtype::F32);
        kl(&sandbox, "16a8w", equalize)
    };
    let (usual, plain, shrunk) = (
        kl_at(1.0, true),
        kl_at(20_000.0, false),
        kl_at(20_000.0, true),
    );
    println!("KL {usual} with no such token; with it {plain} as it is, and {shrunk} scaled down");
    assert!(plain > 5.0 * usual && shrunk < 2.0 * usual);

    // One more such token, far from any start, must not hide the others.
    let export =
        Export::plan(sandbox.path("m"), options(&sandbox, "16a8w", true), &|_| {}).unwrap();
    let tokenizer = Tokenizer::from_file(sandbox.path("m/tokenizer.json")).unwrap();
    let english = ptero_export_llama::text::builtin_samples()[0].plain_text();
    let mut text = (tokenizer.encode(&english[..1000], SpecialTokens::Recognize)).unwrap();
    for position in [0, 9] {
        text[position] = model.token_id("<|begin_of_text|>");
    }
    let quantized = export.quantize(&Calibration::from_tokens(vec![text]));
    let report = export.finish(&quantized.unwrap()).unwrap();
    assert!(report.pass_matches.contains_key("shrink_first_token"));
}

#[test]
fn a_script_with_its_own_neuron_is_calibrated_for_or_fails_the_check() {
    let sandbox = Sandbox::new();
    let model = TinyModel::new(Family::Llama32).random();
    model.write_hugging_face(&sandbox.path("m"));
    let tokenizer = Tokenizer::from_file(sandbox.path("m/tokenizer.json")).unwrap();
    let encode = |text: &str| tokenizer.encode(text, SpecialTokens::Recognize).unwrap();
    // Most letters of the Indian scripts and of Thai start with this byte.
    let weights = with_neuron_for(&model, encode("ก")[0], 20.0);
    write_safetensors(&sandbox.path("m/model.safetensors"), &weights, Dtype::F32);
    let english = ptero_export_llama::text::builtin_samples()[0].plain_text();
    std::fs::write(sandbox.path("english.txt"), &english).unwrap();
    let mut options = options(&sandbox, "16a8w", true);
    options.calibration = vec![sandbox.path("english.txt")];
    let plan = |options| Export::plan(sandbox.path("m"), options, &|_| {}).unwrap();

    let covered = plan(options.clone()).run().unwrap();
    println!("{:?}", covered.kl_by_text);
    let usual = covered.kl_by_text["english"];
    assert!(covered.kl_by_text["other_scripts"] < 3.0 * usual);
    assert!(covered.kl_by_text["supplied"] < 3.0 * usual);

    options.max_kl = 5.0 * usual;
    let export = plan(options);
    let alone = Calibration::from_tokens(vec![encode(&english[..1000])]);
    let quantized = export.quantize(&alone).unwrap();
    let Err(Error::Rejected(report)) = export.finish(&quantized) else {
        panic!("the export lost a script, and passed");
    };
    println!("{:?}", report.kl_by_text);
    assert_eq!(report.worst_text.as_deref(), Some("other_scripts"));
    assert!(report.failures.concat().contains("on other_scripts text"));
}
