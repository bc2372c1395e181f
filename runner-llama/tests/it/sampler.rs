//! The sampler against the definitions of temperature, top-k and top-p.

use ptero_runner_llama::{Logits, Sampler, Sampling};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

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
