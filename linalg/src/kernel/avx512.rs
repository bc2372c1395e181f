//! The instructions of the matrix product on AVX-512.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Form, Job};

type Blocks = super::blocks::Blocks<16, 16, 48, 10, 8, 3>;

/// Computes the product and returns true, unless the CPU lacks the instructions for `form`.
pub(super) fn gemm(form: Form, job: &mut Job) -> bool {
    let kernel: unsafe fn(&mut Job) = match form {
        Form::Float if is_x86_feature_detected!("avx512f") => in_float,
        Form::Int16 if is_x86_feature_detected!("avx512vnni") => in_int16,
        _ => return false,
    };
    // SAFETY: its features were just detected.
    unsafe { kernel(job) };
    true
}

#[target_feature(enable = "avx512f")]
fn in_float(job: &mut Job) {
    let add_product = |sums, word, words| _mm512_fmadd_ps(_mm512_set1_ps(word), words, sums);
    Blocks::run(Form::Float, job, |square| transposed(square), add_product);
}

#[target_feature(enable = "avx512vnni")]
fn in_int16(job: &mut Job) {
    let add_product = |sums, word, words| {
        let word = _mm512_castps_si512(_mm512_set1_ps(word));
        let (sums, words) = (_mm512_castps_si512(sums), _mm512_castps_si512(words));
        _mm512_castsi512_ps(_mm512_dpwssd_epi32(sums, word, words))
    };
    Blocks::run(Form::Int16, job, |square| transposed(square), add_product);
}

/// Four perfect shuffles move element `j` of vector `i` to element `i` of vector `j`.
#[inline]
#[target_feature(enable = "avx512f")]
fn transposed(mut vectors: [__m512; 16]) -> [__m512; 16] {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for _ in 0..4 {
        let old = vectors;
        for index in 0..8 {
            vectors[2 * index] = _mm512_permutex2var_ps(old[index], low, old[index + 8]);
            vectors[2 * index + 1] = _mm512_permutex2var_ps(old[index], high, old[index + 8]);
        }
    }
    vectors
}
