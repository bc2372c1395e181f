//! Language models that ExecuTorch 0.5, ExecuTorch 1.6 and optimum-executorch exported.

mod damage;

use std::path::PathBuf;

use ptero_runtime::{Hints, Method, OwnedTensor};

use crate::models::{TOKENS, assert_gives_upstreams_logits, open};
use crate::{backend, required};

const SAMPLES: [&str; 7] = [
    "llama_8da4w_e4",
    "qwen3_8da4w_e8",
    "llama_f32",
    "llama_8da4w_kv8",
    "llama_spinquant",
    "llama_spinquant_et05",
    "qwen3_optimum",
];

fn samples() -> PathBuf {
    required("PTERO_TEST_DATA").join("xnnpack")
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn every_sample_gives_upstreams_logits_in_calls_of_any_length() {
    for name in SAMPLES {
        assert_gives_upstreams_logits(&samples(), name);
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_call_allocates_nothing() {
    for name in SAMPLES {
        let mut method = Method::load(&open(&samples(), name), "forward", &[&backend(1)]).unwrap();
        let mut output = vec![0.0_f32; method.meta().outputs[0].element_count()];
        let count = if method.is_dynamic_input(1) { 3 } else { 1 };
        let positions = [0_i64, 1, 2];
        let used = allocation_counter::measure(|| {
            let mut call = method.bind();
            call.set_shaped_input(0, &[1, 3], bytemuck::cast_slice(&TOKENS[..3]))
                .unwrap();
            call.set_shaped_input(1, &[count], bytemuck::cast_slice(&positions[..count]))
                .unwrap();
            call.set_output(0, bytemuck::cast_slice_mut(&mut output))
                .unwrap();
            call.run(&Hints::default()).unwrap();
        });
        assert_eq!(used.count_total, 0, "{name}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn too_many_tokens_and_a_position_beyond_the_cache_are_refused() {
    let program = open(&samples(), "llama_8da4w_e4");
    let mut method = Method::load(&program, "forward", &[&backend(1)]).unwrap();
    let mut refusal = |tokens: usize, start: i64| {
        let tokens = OwnedTensor::new([1, tokens], &vec![1_i64; tokens]).unwrap();
        let start = OwnedTensor::new([1], &[start]).unwrap();
        method.run(&[tokens, start]).unwrap_err().to_string()
    };
    assert!(refusal(65, 0).contains("input 0 must be at most i64[1, "));
    for start in [63, -1, i64::MAX] {
        assert!(refusal(2, start).contains("method `forward`"));
    }
}
