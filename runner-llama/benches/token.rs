//! The runner's own work for each token, at the shape and vocabulary of Qwen3-0.6B.

#![allow(missing_docs)]

#[path = "../tests/it/support"]
mod support {
    pub mod idle;
    pub mod layout;
}

use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion, criterion_group, criterion_main};
use ptero_runner_llama::{Decoder, Logits, Sampler, Sampling};
use ptero_runtime::ScalarType;
use support::idle::Idle;
use support::layout::Layout;

/// Top-p 0.9 keeps about 6 tokens of a usual distribution, and about 2,000 of a flat one.
const USUAL: f32 = 2.0;
const FLAT: f32 = 1.25;

fn decoder(layout: Layout, steepness: f32) -> Decoder {
    let backend = Idle::new(&layout, steepness);
    let mut decoder = Decoder::load(&layout.program(), &[&backend]).unwrap();
    // The system commits the cache's pages when they are first written.
    decoder.feed(&vec![0; layout.context]).unwrap();
    decoder
}

fn sampler(temperature: f32, top_k: usize, top_p: f32) -> Sampler {
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.top_p) = (temperature, top_k, top_p);
    sampling.seed = Some(1);
    Sampler::new(sampling).unwrap()
}

/// Times decode steps at every position in turn, but not the starting over.
fn steps(
    bencher: &mut Bencher<'_>,
    decoder: &mut Decoder,
    mut pick: impl FnMut(Logits<'_>) -> u32,
) {
    bencher.iter_custom(|count| {
        let (mut total, mut token) = (Duration::ZERO, 0);
        for _ in 0..count {
            if decoder.tokens().len() == decoder.context_len() {
                decoder.reset();
            }
            let start = Instant::now();
            token = pick(decoder.feed(&[token]).unwrap());
            total += start.elapsed();
        }
        total
    });
}

fn token(criterion: &mut Criterion) {
    for (name, cache) in [
        ("8-bit cache", ScalarType::U8),
        ("16-bit cache", ScalarType::U16),
    ] {
        let mut decoder = decoder(
            Layout {
                cache,
                ..Layout::QWEN3
            },
            USUAL,
        );
        let mut sampler = sampler(1.0, 0, 0.9);
        criterion.bench_function(&format!("token/{name}"), |bencher| {
            steps(bencher, &mut decoder, |logits| sampler.sample(logits));
        });
        criterion.bench_function(&format!("mask and cache/{name}"), |bencher| {
            steps(bencher, &mut decoder, |_| 0);
        });
    }
}

fn sampling(criterion: &mut Criterion) {
    for (name, steepness, mut sampler) in [
        ("greedy", USUAL, sampler(0.0, 0, 1.0)),
        ("temperature", USUAL, sampler(1.0, 0, 1.0)),
        ("top-k", USUAL, sampler(1.0, 40, 1.0)),
        ("top-p", USUAL, sampler(1.0, 0, 0.9)),
        ("top-p, flat", FLAT, sampler(1.0, 0, 0.9)),
    ] {
        let mut decoder = decoder(
            Layout {
                layers: 1,
                ..Layout::QWEN3
            },
            steepness,
        );
        decoder.reset();
        let logits = decoder.feed(&[0]).unwrap();
        criterion.bench_function(&format!("sampler/{name}"), |bencher| {
            bencher.iter(|| sampler.sample(logits));
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1));
    targets = token, sampling
}
criterion_main!(benches);
