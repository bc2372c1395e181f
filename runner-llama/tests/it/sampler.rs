//! The sampler against the definitions of its settings.

use std::process::{Command, Stdio};

use ptero_runner_llama::{Logits, Logprobs, Sampler, Sampling};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::support::required_path;

const SCALE: f32 = 0.001;

fn sampling(temperature: f32, top_k: usize, top_p: f32) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.top_p) = (temperature, top_k, top_p);
    sampling.seed = Some(7);
    sampling
}

fn quantized(codes: &[u16]) -> Logits<'_> {
    Logits::Codes {
        codes,
        scale: SCALE,
        zero_point: 30_000,
    }
}

fn random_codes(rng: &mut ChaCha8Rng, len: usize) -> Vec<u16> {
    (0..len)
        .map(|_| 20_000 + (rng.random::<f32>().powi(12) * 9000.0) as u16)
        .collect()
}

/// By sorting, in double precision.
fn probabilities(logits: &[f32], sampling: Sampling) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if sampling.top_k > 0 {
        order.truncate(sampling.top_k);
    }
    let weight =
        |id: usize| f64::from((logits[id] - logits[order[0]]) / sampling.temperature).exp();
    let wanted = f64::from(sampling.top_p) * order.iter().map(|&id| weight(id)).sum::<f64>();
    let (mut weights, mut total) = (vec![0.0; logits.len()], 0.0);
    for &id in &order {
        if total < wanted {
            weights[id] = weight(id);
            total += weights[id];
        }
    }
    weights.iter().map(|weight| weight / total).collect()
}

#[test]
fn draws_follow_the_exact_distribution() {
    const DRAWS: f64 = 2000.0;
    let codes = random_codes(&mut ChaCha8Rng::seed_from_u64(1), 300);
    let floats = quantized(&codes).to_vec();
    let settings = [
        (1.0, 0, 1.0),
        (0.5, 0, 0.9),
        (2.0, 0, 0.8),
        (1.5, 2, 1.0),
        (3.0, 20, 0.7),
        (1.0, 999, 0.3),
    ];
    for (temperature, top_k, top_p) in settings {
        let sampling = sampling(temperature, top_k, top_p);
        let exact = probabilities(&floats, sampling);
        for logits in [quantized(&codes), Logits::Float(&floats)] {
            let mut sampler = Sampler::new(sampling).unwrap();
            let mut counts = vec![0.0; codes.len()];
            (0..DRAWS as usize).for_each(|_| counts[sampler.sample(logits) as usize] += 1.0);
            for (id, (count, share)) in counts.iter().zip(&exact).enumerate() {
                let mean = share * DRAWS;
                let allowed = if mean > 0.0 {
                    4.0 * mean.sqrt() + 2.0
                } else {
                    0.0
                };
                assert!(
                    (count - mean).abs() <= allowed,
                    "{sampling:?}: token {id}, {count} for {mean}"
                );
            }
        }
    }
}

#[test]
fn greedy_takes_the_first_of_the_best_at_any_length() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    for len in [1, 2, 127, 128, 129, 255, 256, 257, 1000] {
        let mut codes = random_codes(&mut rng, len);
        let best = rng.random_range(0..len);
        (codes[best], codes[len - 1]) = (40_000, 40_000);
        let floats = quantized(&codes).to_vec();
        for sampling in [
            Sampling::default(),
            sampling(5.0, 1, 1.0),
            sampling(5.0, 0, 1e-6),
        ] {
            for logits in [quantized(&codes), Logits::Float(&floats)] {
                assert_eq!(
                    Sampler::new(sampling).unwrap().sample(logits) as usize,
                    best
                );
            }
        }
    }
}

#[test]
fn only_a_seed_makes_draws_repeat() {
    let draws = |seed| {
        let mut sampling = sampling(1.0, 0, 1.0);
        sampling.seed = seed;
        let mut sampler = Sampler::new(sampling).unwrap();
        [(); 32].map(|()| sampler.sample(quantized(&[5; 200])))
    };
    assert_eq!(draws(Some(1)), draws(Some(1)));
    assert_ne!(draws(Some(1)), draws(Some(2)));
    assert_ne!(draws(None), draws(None));
}

#[test]
fn extreme_settings_and_logits_still_give_a_token() {
    const INFINITY: f32 = f32::INFINITY;
    let floats = [
        [f32::NAN; 3],
        [-INFINITY; 3],
        [INFINITY, 0.0, f32::NAN],
        [f32::MIN, f32::MAX, 0.0],
    ];
    let codes = [[0; 3], [u16::MAX; 3], [0, u16::MAX, 1]];
    let all =
        (floats.iter().map(|it| Logits::Float(it))).chain(codes.iter().map(|it| quantized(it)));
    for logits in all {
        for temperature in [0.0, 1e-44, 1.0, f32::MAX] {
            for (top_k, top_p) in [
                (0, 1.0),
                (0, 1e-44),
                (0, 0.999_999_9),
                (2, 0.5),
                (usize::MAX, 0.5),
            ] {
                let mut sampler = Sampler::new(sampling(temperature, top_k, top_p)).unwrap();
                assert!(sampler.sample(logits) < 3);
            }
        }
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    for (temperature, top_p) in [
        (-1.0, 1.0),
        (f32::NAN, 1.0),
        (f32::INFINITY, 1.0),
        (1.0, 0.0),
        (1.0, 1.1),
        (1.0, f32::NAN),
    ] {
        assert!(Sampler::new(sampling(temperature, 0, top_p)).is_err());
    }
}

#[test]
fn penalties_count_the_answer_and_only_repetition_counts_the_prompt() {
    let picks = |change: fn(&mut Sampling), logits: &[f32]| {
        let mut sampling = Sampling::default();
        change(&mut sampling);
        let mut sampler = Sampler::new(sampling).unwrap().with_prompt(&[0, 0]);
        [(); 5].map(|()| sampler.sample(Logits::Float(logits)))
    };
    assert_eq!(
        picks(|it| it.presence_penalty = 1.0, &[3.0, 2.5, 1.0]),
        [0, 1, 0, 0, 0]
    );
    assert_eq!(
        picks(|it| it.frequency_penalty = 1.0, &[3.0, 2.5, 1.2]),
        [0, 1, 0, 1, 2]
    );
    assert_eq!(
        picks(|it| it.repetition_penalty = 2.0, &[3.0, 2.5, 1.0]),
        [1, 0, 0, 0, 0]
    );
    assert_eq!(
        picks(|it| it.repetition_penalty = 2.0, &[-1.0, -1.5, -9.0]),
        [1, 0, 0, 0, 0]
    );
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn draws_and_log_probabilities_are_those_of_transformers() {
    const DRAWS: u64 = 1500;
    const VOCAB: u32 = 24;
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    let (prompt, answer, bias) = ([1, 2, 3, 2], [3, 4, 4, 5, 4], [(4, 1.5), (7, -2.0)]);
    let cases: Vec<_> = (0..12)
        .map(|case| {
            let mut it = sampling(
                rng.random_range(0.5..2.0),
                [0, 9][case % 2],
                [1.0, 0.8, 1.0][case % 3],
            );
            it.min_p = [0.0, 0.1, 0.3][case / 4];
            it.repetition_penalty = rng.random_range(0.8..2.0);
            it.presence_penalty = rng.random_range(-1.0..1.0);
            it.frequency_penalty = rng.random_range(-0.3..0.6);
            (
                it,
                (0..VOCAB)
                    .map(|_| rng.random_range(-2.0..2.0))
                    .collect::<Vec<f32>>(),
            )
        })
        .collect();
    let described = cases.iter().map(|(sampling, logits)| {
        json!({"sampling": sampling, "logits": logits, "prompt": prompt, "answer": answer, "bias": bias})
    });
    let mut python = Command::new(required_path("PTERO_TEST_PYTHON"));
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/logits_processors.py"
    ));
    let mut python = python
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    serde_json::to_writer(python.stdin.take().unwrap(), &described.collect::<Vec<_>>()).unwrap();
    let expected: Vec<[Vec<f32>; 2]> =
        serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(expected.len(), cases.len());

    for ((mut sampling, logits), [shares, log_softmax]) in cases.into_iter().zip(expected) {
        let mut counts = [0_f32; VOCAB as usize];
        for seed in 0..DRAWS {
            sampling.seed = Some(seed);
            let mut sampler = Sampler::new(sampling)
                .unwrap()
                .with_prompt(&prompt)
                .with_bias(&bias);
            for id in answer {
                let certain: Vec<_> = (0..VOCAB)
                    .map(|it| if it == id { 99.0 } else { 0.0 })
                    .collect();
                assert_eq!(sampler.sample(Logits::Float(&certain)), id);
            }
            counts[sampler.sample(Logits::Float(&logits)) as usize] += 1.0;
        }
        for (count, share) in counts.into_iter().zip(shares) {
            let mean = share * DRAWS as f32;
            let allowed = if mean > 0.0 {
                4.0 * mean.sqrt() + 2.0
            } else {
                0.0
            };
            assert!(
                (count - mean).abs() <= allowed,
                "{sampling:?}: {count} for {mean}"
            );
        }
        let top = Logprobs::of(Logits::Float(&logits), 0, 5).top;
        for (rank, (id, logprob)) in top.into_iter().enumerate() {
            let exact = log_softmax[id as usize];
            assert!((logprob - exact).abs() < 1e-5);
            assert_eq!(
                log_softmax.iter().filter(|&&other| other > exact).count(),
                rank
            );
        }
    }
}

#[test]
fn the_loop_penalty_spares_an_answer_that_repeats_only_in_part() {
    const STOP: u32 = 299;
    let stops_at = |answer: &mut dyn Iterator<Item = usize>| {
        let mut sampling = Sampling::default();
        sampling.loop_penalty = 1.0;
        let mut sampler = Sampler::new(sampling).unwrap().with_stop_ids(&[STOP]);
        answer.take(1000).position(|id| {
            let mut logits = [0.0; 300];
            logits[id] = 9.5;
            sampler.sample(Logits::Float(&logits)) == STOP
        })
    };
    // Five tokens, three that do not yet make a run of four, and ten repeats.
    assert_eq!(stops_at(&mut (0..5).cycle()), Some(18));
    let numbered_lines = &mut (10..200).flat_map(|line| [line, 1, 2, 3, 4, 5, 6]);
    assert_eq!(stops_at(numbered_lines), None);
}
