//! Producing a token allocates nothing.

use std::ops::ControlFlow;

use ptero_runner_llama::{Decoder, Generation, Model, Prompt, Sampler, Sampling};

use crate::support::idle::Idle;
use crate::support::layout::Layout;
use crate::support::toy::Toy;

#[test]
fn mask_cache_and_sampler_allocate_nothing_at_the_shape_of_qwen3() {
    let layout = Layout::QWEN3;
    let mut decoder = Decoder::load(&layout.program(), &[&Idle::new(&layout, 1.25)]).unwrap();
    for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 40, 0.9), (1.0, 0, 0.9)]
    {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_k, sampling.top_p) = (temperature, top_k, top_p);
        let mut sampler = Sampler::new(sampling).unwrap();
        let mut token = sampler.sample(decoder.feed(&[0]).unwrap());
        let used = allocation_counter::measure(|| {
            decoder.feed(&[token; 3]).unwrap();
            for _ in 0..3 {
                token = sampler.sample(decoder.feed(&[token]).unwrap());
            }
        });
        assert_eq!(used.count_total, 0, "{sampling:?}");
    }
}

#[test]
fn a_long_answer_allocates_as_often_as_a_short_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = Model::open(Toy::default().write(folder.path())).unwrap();
    let mut allocations = |tokens| {
        let mut generation = Generation::default();
        (generation.max_new_tokens, generation.ignore_stop) = (Some(tokens), true);
        (generation.sampling.temperature, generation.sampling.top_p) = (0.5, 0.9);
        let used = allocation_counter::measure(|| {
            let answer = model.generate(Prompt::Ids(&[48]), &generation, |_| {
                ControlFlow::Continue(())
            });
            assert_eq!(answer.unwrap().token_ids.len(), tokens);
        });
        used.count_total
    };
    assert_eq!(allocations(2), allocations(200));
}
