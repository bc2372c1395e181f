//! Files against the float model, which `transformers.rs` holds against `transformers`: LongRoPE
//! at every length, and the windows of `eval`.

use ptero_export_llama::{
    EvalOptions, Export, ExportOptions, FloatModel, Recipe, Report, evaluate,
};
use ptero_runner_llama::Model;
use ptero_tests::{Sandbox, Variant};
use serde_json::json;

use crate::support::{edit, offline, open};

const ORIGINAL: usize = 24;
const CONTEXT: usize = 64;
const SENTENCE: &str = "A ferry sails to the island on every day of the week but Monday. ";

/// Exports a Phi whose context is over its original one, and whose texts start with a BOS.
fn export(sandbox: &Sandbox) -> Report {
    Variant::Phi4Mini.write(&sandbox.path("m"));
    let changes = json!({"original_max_position_embeddings": ORIGINAL});
    edit(&sandbox.path("m/config.json"), &changes);
    let recipe = Recipe::named("16a16w").unwrap().to_toml();
    let mut options = ExportOptions::for_cpu();
    options.recipe = Recipe::from_toml(&recipe.replace("3072", "512")).unwrap();
    options.contexts = vec![CONTEXT];
    options.output = Some(sandbox.path("x.pte"));
    options.cache = None;
    options.source = offline();
    let export = Export::plan(sandbox.path("m"), options, &|_| {}).unwrap();
    export.run().unwrap()
}

/// The model's BOS, and the tokens of `words`.
fn encode(model: &Model, words: &str) -> (u32, Vec<u32>) {
    let special = ptero_tokenizer::SpecialTokens::Recognize;
    let ids = model.tokenizer().unwrap().encode(words, special).unwrap();
    (model.manifest().unwrap().bos_id.unwrap(), ids)
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let gaps = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    gaps.fold(0.0, f32::max)
}

#[test]
fn a_long_rope_file_is_right_at_every_length() {
    let sandbox = Sandbox::new();
    let report = export(&sandbox);
    assert!(
        report.kl_by_position.values().all(|&kl| kl < 1e-3),
        "{report}"
    );
    let float = FloatModel::new(&open(&sandbox.path("m")).unwrap());
    let mut model = Model::open(sandbox.path("x.pte")).unwrap();
    assert_eq!(model.manifest().unwrap().format_version(), 3);
    let (bos, ids) = encode(&model, &SENTENCE.repeat(9));
    let text = [&[bos], &ids[..CONTEXT - 1]].concat();
    let decoder = model.decoder_mut();
    let width = decoder.vocab_size();
    let last_row = |length: usize| {
        let logits = float.logits(&text[..length], 0).unwrap();
        logits[(length - 1) * width..].to_vec()
    };
    let expected = Vec::from_iter((1..=CONTEXT).map(last_row));

    // The long factors would be far off on a short text.
    let long = float.logits(&text, 0).unwrap();
    let fault = distance(
        &long[(ORIGINAL - 1) * width..][..width],
        &expected[ORIGINAL - 1],
    );
    let check = |length: usize, actual: Vec<f32>| {
        let error = distance(&actual, &expected[length - 1]);
        assert!(
            error < fault / 10.0,
            "{error} against {fault} after {length}"
        );
    };
    for length in 1..=CONTEXT {
        check(
            length,
            decoder.feed(&text[length - 1..length]).unwrap().to_vec(),
        );
    }
    for length in [ORIGINAL + 1, ORIGINAL, 5, CONTEXT] {
        decoder.rewind(3);
        let held = decoder.tokens().len();
        check(length, decoder.feed(&text[held..length]).unwrap().to_vec());
    }
    decoder.reset();
    let each = decoder.feed_each(&text, |index, logits| check(index + 1, logits.to_vec()));
    each.unwrap();
}

#[test]
fn eval_runs_each_window_as_one_text_that_starts_with_the_bos() {
    let sandbox = Sandbox::new();
    export(&sandbox);
    let words = SENTENCE.repeat(9);
    sandbox.write("text.txt", &words);
    let float = FloatModel::new(&open(&sandbox.path("m")).unwrap());
    let mut model = Model::open(sandbox.path("x.pte")).unwrap();
    let (bos, ids) = encode(&model, &words);
    assert_ne!(ids[0], bos);

    for length in [ORIGINAL, 2 * ORIGINAL] {
        let mut options = EvalOptions::default();
        options.window = Some(length);
        options.windows = 2;
        options.source = offline();
        let [against, text] = ["m", "text.txt"].map(|it| sandbox.path(it));
        let found = evaluate(&mut model, &against, &text, &options, &|_| {}).unwrap();

        let mut surprise = 0.0;
        for piece in ids.chunks(length - 1).take(2) {
            let logits = float.logits(&[&[bos], piece].concat(), 0).unwrap();
            for (row, &next) in logits.chunks(logits.len() / length).zip(piece) {
                let total: f64 = row.iter().map(|&it| f64::from(it).exp()).sum();
                surprise += total.ln() - f64::from(row[next as usize]);
            }
        }
        let expected = (surprise / (2 * (length - 1)) as f64).exp();
        assert!(
            (found.float_perplexity / expected - 1.0).abs() < 1e-4,
            "{found:?}, not {expected}"
        );
        assert!(found.kl < 1e-3 && found.tokens == 2 * length, "{found:?}");
    }
}
