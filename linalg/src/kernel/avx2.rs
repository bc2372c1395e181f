//! The instructions of the matrix product on AVX2.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Form, Job};

type Blocks = super::blocks::Blocks<8, 24, 16, 10, 6, 2>;

/// Computes the product and returns true, unless the CPU lacks the instructions for `form`.
pub(super) fn gemm(form: Form, job: &mut Job) -> bool {
    let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    let kernel: unsafe fn(&mut Job) = match form {
        Form::Float if has_avx2 => in_float,
        Form::Int16 if has_avx2 => in_int16,
        _ => return false,
    };
    // SAFETY: its features were just detected.
    unsafe { kernel(job) };
    true
}

#[target_feature(enable = "avx2,fma")]
fn in_float(job: &mut Job) {
    let add_product = |sums, word, words| _mm256_fmadd_ps(_mm256_set1_ps(word), words, sums);
    Blocks::run(Form::Float, job, |square| transposed(square), add_product);
}

#[target_feature(enable = "avx2,fma")]
fn in_int16(job: &mut Job) {
    let add_product = |sums, word, words| {
        let word = _mm256_castps_si256(_mm256_set1_ps(word));
        let products = _mm256_madd_epi16(word, _mm256_castps_si256(words));
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), products))
    };
    Blocks::run(Form::Int16, job, |square| transposed(square), add_product);
}

/// Two perfect shuffles transpose each quarter, and then two quarters change places.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed(mut vectors: [__m256; 8]) -> [__m256; 8] {
    let shuffled = |[a, b, c, d]: [__m256; 4]| {
        [
            _mm256_unpacklo_ps(a, c),
            _mm256_unpackhi_ps(a, c),
            _mm256_unpacklo_ps(b, d),
            _mm256_unpackhi_ps(b, d),
        ]
    };
    let [a, b, c, d, e, f, g, h] = vectors;
    let top = shuffled(shuffled([a, b, c, d]));
    let bottom = shuffled(shuffled([e, f, g, h]));
    for index in 0..4 {
        vectors[index] = _mm256_permute2f128_ps::<0x20>(top[index], bottom[index]);
        vectors[index + 4] = _mm256_permute2f128_ps::<0x31>(top[index], bottom[index]);
    }
    vectors
}
