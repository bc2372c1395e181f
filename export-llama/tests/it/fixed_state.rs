//! LFM2 and Qwen3.5 on the twin, against the float model, which `transformers.rs` holds against
//! `transformers`.

use std::ops::Range;

use ptero_export_llama::{Export, ExportOptions, FloatModel, Recipe, Report};
use ptero_pipeline::{Measure, Tally};
use ptero_runner_llama::{Decoder, Logits, Model};
use ptero_tests::{Gemma4, Hybrid, Sandbox, Variant, assert_fails};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::support::{offline, open, resolve};

/// Exports `m` with fine weights, so that what is lost is lost in the activations and the state.
fn export(sandbox: &Sandbox, model: &Hybrid, context: usize, prefill: usize) -> Report {
    model.write(&sandbox.path("m"));
    export_written(sandbox, context, prefill)
}

fn export_written(sandbox: &Sandbox, context: usize, prefill: usize) -> Report {
    let recipe = Recipe::named("16a16w").unwrap().to_toml();
    let mut options = ExportOptions::for_cpu();
    options.recipe = Recipe::from_toml(&recipe.replace("3072", "1024")).unwrap();
    options.contexts = vec![context];
    options.prefill = Some(prefill);
    options.output = Some(sandbox.path("x.pte"));
    options.cache = None;
    options.source = offline();
    let export = Export::plan(sandbox.path("m"), options, &|_| {}).unwrap();
    export.run().unwrap()
}

fn random_tokens(random: &mut impl Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.random_range(0..317)).collect()
}

/// Does random things to a decoder, and holds every row of logits against a fresh run's.
struct Exercise<'a> {
    decoder: &'a mut Decoder,
    fresh: &'a mut Decoder,
    /// The most by which a logit may differ.
    tolerance: f32,
    largest_gap: f32,
    random: ChaCha8Rng,
    texts: Vec<Vec<u32>>,
    saved: Vec<(Vec<u32>, Vec<u8>)>,
}

impl Exercise<'_> {
    fn new_tokens(&mut self, most: usize) -> Vec<u32> {
        let room = self.decoder.context_len() - self.decoder.tokens().len();
        let count = self.random.random_range(1..=most).min(room);
        random_tokens(&mut self.random, count)
    }

    fn assert_fresh(&mut self, text: &[u32], actual: &[f32]) {
        self.fresh.reset();
        let expected = self.fresh.feed(text).unwrap().to_vec();
        let gaps = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        let gap = gaps.fold(0.0, f32::max);
        self.largest_gap = self.largest_gap.max(gap);
        assert!(gap <= self.tolerance, "{gap} after {} tokens", text.len());
        // The token is the same, unless two are within the tolerance of each other.
        let [pick, best] = [actual, &expected].map(|it| Logits::Float(it).argmax() as usize);
        assert!(expected[best] - expected[pick] <= 2.0 * self.tolerance);
    }

    fn feed(&mut self, new: &[u32]) {
        let text = [self.decoder.tokens(), new].concat();
        let logits = self.decoder.feed(new).unwrap().to_vec();
        self.assert_fresh(&text, &logits);
        self.texts.push(text);
    }

    fn draft(&mut self) {
        let draft = self.new_tokens(9);
        let accepted = self.random.random_range(1..=draft.len());
        let text = [self.decoder.tokens(), &draft[..accepted]].concat();
        let mut last = Vec::new();
        let kept = self.decoder.feed_draft(&draft, |index, logits| {
            last = logits.to_vec();
            index + 1 < accepted
        });
        assert_eq!(kept.unwrap(), accepted);
        assert_eq!(self.decoder.tokens(), text);
        self.assert_fresh(&text, &last);
    }

    fn step(&mut self) {
        let len = self.decoder.tokens().len();
        let is_full = len == self.decoder.context_len();
        match self.random.random_range(if is_full { 5..9 } else { 0..9 }) {
            kind @ 0..=2 => {
                let new = self.new_tokens([1, 5, 70][kind]);
                self.feed(&new);
            }
            3 | 4 => self.draft(),
            5 => {
                let wanted = len.saturating_sub(self.random.random_range(1..60));
                let kept = self.decoder.rewind(wanted);
                assert!(kept <= wanted && self.decoder.tokens().len() == kept);
            }
            6 => {
                let mut bytes = Vec::new();
                self.decoder.write_cache(&mut bytes).unwrap();
                self.saved.push((self.decoder.saved_tokens().into(), bytes));
            }
            7 => {
                if let Some((tokens, bytes)) = self.saved.choose(&mut self.random) {
                    self.decoder.read_cache(tokens, &mut &bytes[..]).unwrap();
                }
            }
            // An earlier text with its end edited, as a chat's next turn is.
            _ => {
                let earlier = self.texts.choose(&mut self.random).cloned();
                let mut text = earlier.unwrap_or_default();
                text.truncate(text.len().saturating_sub(6));
                text.extend(random_tokens(&mut self.random, 3));
                let kept = self.decoder.resume("", &text);
                self.feed(&text[kept..]);
            }
        }
    }
}

#[test]
fn any_sequence_of_calls_gives_the_logits_of_a_fresh_run() {
    let [biased, _, one_head, _] = Hybrid::other_shapes();
    // A convolution gives the same codes however its tokens are cut into calls. The delta rule
    // rounds its state after each chunk.
    for (model, prefill, tolerance) in [
        (biased, 11, 0.0),
        (Hybrid::qwen3_5(), 40, 0.3),
        (one_head, 6, 0.3),
    ] {
        let sandbox = Sandbox::new();
        let report = export(&sandbox, &model, 128, prefill);
        assert!(report.kl_by_position.values().all(|&kl| kl < 1e-3));
        assert_eq!(report.pass_matches["rotate_residual"], 1);
        assert_eq!(report.pass_matches["rotate_values"], 1);
        let [mut used, mut fresh] = [(); 2].map(|()| Model::open(sandbox.path("x.pte")).unwrap());
        assert_eq!(used.manifest().unwrap().format_version(), 3);
        let mut exercise = Exercise {
            decoder: used.decoder_mut(),
            fresh: fresh.decoder_mut(),
            tolerance,
            largest_gap: 0.0,
            random: ChaCha8Rng::seed_from_u64(prefill as u64),
            texts: Vec::new(),
            saved: Vec::new(),
        };
        (0..150).for_each(|_| exercise.step());
        println!("logits differ by up to {}", exercise.largest_gap);
    }
}

/// One prefill call is wider than the window, and the other narrower.
#[test]
fn so_it_does_with_the_rings_of_sliding_layers() {
    let [gemma4, mistral] = [(); 2].map(|()| Sandbox::new());
    Gemma4::default().write(&gemma4.path("m"));
    Variant::Mistral.write(&mistral.path("m"));
    for (sandbox, prefill) in [(gemma4, 30), (mistral, 5)] {
        export_written(&sandbox, 128, prefill);
        let [mut used, mut fresh] = [(); 2].map(|()| Model::open(sandbox.path("x.pte")).unwrap());
        assert_eq!(used.manifest().unwrap().format_version(), 3);
        let mut exercise = Exercise {
            decoder: used.decoder_mut(),
            fresh: fresh.decoder_mut(),
            tolerance: 0.0,
            largest_gap: 0.0,
            random: ChaCha8Rng::seed_from_u64(prefill as u64),
            texts: Vec::new(),
            saved: Vec::new(),
        };
        (0..150).for_each(|_| exercise.step());
    }
}

#[test]
fn planted_models_lose_no_more_at_position_4000_than_twice_what_they_lose_at_500() {
    /// What 16-bit probabilities lose over 4,000 keys. Any weights of fewer bits lose far more.
    const ATTENTION_KL: f64 = 1e-5;
    const SPANS: [Range<usize>; 2] = [300..700, 3696..4096];
    let text = random_tokens(&mut ChaCha8Rng::seed_from_u64(0), 4096);
    for model in [Hybrid::lfm2(), Hybrid::qwen3_5()].map(Hybrid::planted) {
        let sandbox = Sandbox::new();
        let report = export(&sandbox, &model, text.len(), 128);
        println!(
            "{}: {:?}",
            model.config["model_type"], report.kl_by_position
        );
        let float = FloatModel::new(&open(&sandbox.path("m")).unwrap());
        let expected = float.logits(&text, 0).unwrap();
        let expected = Vec::from_iter(expected.chunks(expected.len() / text.len()));

        // The export's own check feeds whole chunks. Single tokens round the state far more often.
        let mut twin = Model::open(sandbox.path("x.pte")).unwrap();
        for decode_only in [false, true] {
            let decoder = twin.decoder_mut();
            decoder.reset();
            decoder.set_decode_only(decode_only);
            let mut tallies = [(); 2].map(|()| Tally::new(Measure::Kl));
            let compare = |position, logits: Logits| {
                if let Some(span) = SPANS.iter().position(|it| it.contains(&position)) {
                    tallies[span].add(expected[position], &logits.to_vec(), None);
                }
            };
            decoder.feed_each(&text, compare).unwrap();
            let [early, late] = tallies.map(|it| it.mean());
            println!("decode only {decode_only}: {early:e} at 500, {late:e} at 4,000");
            assert!(early < 1e-3, "{early}");
            assert!(late <= 2.0 * early + ATTENTION_KL, "{early}, {late}");
        }
    }
}

#[test]
fn what_these_families_cannot_be_is_refused_by_name() {
    let lfm2 = |changes| Hybrid::lfm2().with(&changes).config;
    let qwen = |changes| Hybrid::qwen3_5().with(&changes).config;
    let experts = json!({"model_type": "qwen3_5_moe_text", "num_experts": 256});
    for (config, words) in [
        (
            json!({"model_type": "lfm2_moe", "num_experts": 32}),
            "mixtures of experts, such as `lfm2_moe`",
        ),
        (
            json!({"model_type": "qwen3_5_moe", "text_config": experts}),
            "mixtures of experts, such as `qwen3_5_moe`",
        ),
        (
            lfm2(json!({"full_attn_idxs": []})),
            "no layer has attention",
        ),
        (lfm2(json!({"conv_L_cache": 1})), "`conv_L_cache` is 1"),
        (
            lfm2(json!({"block_ffn_dim_multiplier": 1e30})),
            "MLP's width",
        ),
        (lfm2(json!({"layer_types": ["conv"]})), "1 entries for 3"),
        (
            lfm2(json!({"layer_types": ["conv", "full_attention", "linear_attention"]})),
            "the type `linear_attention`",
        ),
        (
            qwen(json!({"linear_num_value_heads": 3})),
            "a multiple of the 2",
        ),
        (qwen(json!({"hidden_act": "gelu"})), "`hidden_act`"),
    ] {
        let sandbox = Sandbox::new();
        Hybrid::lfm2().write(&sandbox.path("m"));
        sandbox.write("m/config.json", config.to_string());
        assert_fails(resolve(&sandbox.path("m")), &[words]);
    }
}
