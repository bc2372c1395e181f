//! Loops over codes that the compiler vectorizes.
//!
//! They use only exactly specified float operations in a fixed order, and sum only integers.

use super::dot::{Sums, TILE_COLUMNS};
use super::isa::vectorized;
use crate::code::{Code, Encoding};

/// An operand's encoding, and what one of its steps is worth in the output.
#[derive(Clone, Copy, Debug)]
pub struct Term<F> {
    pub encoding: Encoding,
    pub factor: F,
}

/// What turns a column's dot product into steps of the output: `(total - offset) * factor`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ColumnTerms {
    pub offsets: [f64; TILE_COLUMNS],
    pub factors: [f64; TILE_COLUMNS],
}

impl ColumnTerms {
    pub const ZERO: ColumnTerms = ColumnTerms {
        offsets: [0.0; TILE_COLUMNS],
        factors: [0.0; TILE_COLUMNS],
    };
}

/// Softmax's exponentials are integers, in units of two to the minus this.
const EXPONENTIAL_BITS: u32 = 30;
/// An exponential this many halvings below the largest rounds to zero.
pub const NEGLIGIBLE_HALVINGS: f32 = 32.0;

/// `2^x * 2^shift` for `x` in `-100..=100`, to a few units in the last place.
#[inline(always)]
fn exp2(x: f32, shift: u32) -> f32 {
    const INTEGERS: f32 = (3 << 22) as f32;
    /// `ln(2)^k / k!`, from `k` = 6 down.
    const SERIES: [f32; 6] = [
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];
    let whole = x + INTEGERS;
    let fraction = x - (whole - INTEGERS);
    let mut power = SERIES[0] * fraction;
    for coefficient in &SERIES[1..] {
        power = (power + coefficient) * fraction;
    }
    let exponent = whole.to_bits().wrapping_add(shift) << 23;
    f32::from_bits((power + 1.0).to_bits().wrapping_add(exponent))
}

#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x < limit { x } else { limit }
}

vectorized! {
    /// Rounds a row of dot products, from each of which `row_offset` is also subtracted.
    pub fn finish(sums: &Sums, terms: &ColumnTerms, row_offset: f64, to: Encoding, out: &mut [u16]) {
        let code = |i: usize| {
            to.round_f64((sums.total(i) - terms.offsets[i] - row_offset) * terms.factors[i])
        };
        for (i, out) in out.iter_mut().take(TILE_COLUMNS).enumerate() {
            *out = code(i);
        }
    }
}

vectorized! {
    /// Like [`finish`], for columns of 16 bits, whose high and low bytes were multiplied apart.
    pub fn finish_wide(
        sums: [&Sums; 2], terms: &ColumnTerms, row_offset: f64, to: Encoding, out: &mut [u16],
    ) {
        for (i, out) in out.iter_mut().take(TILE_COLUMNS).enumerate() {
            let total = sums[0].total(i) * 256.0 + sums[1].total(i);
            *out = to.round_f64((total - terms.offsets[i] - row_offset) * terms.factors[i]);
        }
    }
}

vectorized! {
    /// Fills in a panel's terms from its columns' sums and scales.
    pub fn weight_terms(
        sums: &[i32; 16], scales: &[f32; 16], zero: f64, factor: f64,
        offsets: &mut [f64; 16], factors: &mut [f64; 16],
    ) {
        for i in 0..16 {
            offsets[i] = f64::from(sums[i]) * zero;
            factors[i] = f64::from(scales[i]) * factor;
        }
    }
}

vectorized! {
    /// The sum of at most 65,536 codes.
    pub fn sum(codes: &[u16]) -> u32 {
        codes.iter().fold(0, |sum, &code| sum.wrapping_add(code.into()))
    }
}

vectorized! {
    pub fn max(codes: &[u16]) -> u16 {
        codes.iter().fold(0, |max, &code| max.max(code))
    }
}

vectorized! {
    /// The sum of the squared distances from `zero`.
    pub fn sum_of_squares(codes: &[u16], zero: u16) -> u64 {
        codes.iter().fold(0, |sum, &code| {
            let distance = u32::from(code.abs_diff(zero));
            sum.wrapping_add(distance.wrapping_mul(distance).into())
        })
    }
}

vectorized! {
    pub fn add(a: &[u16], b: &[u16], terms: [Term<f32>; 2], to: Encoding, out: &mut [u16]) {
        let [x, y] = terms;
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *out = to.round(x.encoding.steps(a) * x.factor + y.encoding.steps(b) * y.factor);
        }
    }
}

vectorized! {
    /// Like [`add`], for terms so much larger than their sum that `f32` would lose codes.
    pub fn add_f64(a: &[u16], b: &[u16], terms: [Term<f64>; 2], to: Encoding, out: &mut [u16]) {
        let [x, y] = terms;
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            let (a, b) = (f64::from(x.encoding.steps(a)), f64::from(y.encoding.steps(b)));
            *out = to.round_f64(a * x.factor + b * y.factor);
        }
    }
}

vectorized! {
    pub fn multiply(
        a: &[u16], b: &[u16], from: [Encoding; 2], factor: f32, to: Encoding, out: &mut [u16],
    ) {
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *out = to.round(from[0].steps(a) * from[1].steps(b) * factor);
        }
    }
}

vectorized! {
    /// Changes the encoding, after raising each code to at least `floor`.
    pub fn requantize<A: Code, B: Code>(
        codes: &[A], floor: u16, from: Term<f32>, to: Encoding, out: &mut [B],
    ) {
        for (out, code) in out.iter_mut().zip(codes) {
            *out = B::narrow(to.round(from.encoding.steps(code.widen().max(floor)) * from.factor));
        }
    }
}

vectorized! {
    pub fn quantize<B: Code>(reals: &[f32], to: Encoding, out: &mut [B]) {
        for (out, real) in out.iter_mut().zip(reals) {
            *out = B::narrow(to.round(real / to.scale));
        }
    }
}

vectorized! {
    pub fn dequantize<A: Code>(codes: &[A], from: Encoding, out: &mut [f32]) {
        for (out, code) in out.iter_mut().zip(codes) {
            *out = from.steps(code.widen()) * from.scale;
        }
    }
}

vectorized! {
    /// `from.factor` is the input's scale over `ln(2)`, and `one` is 1.0 in steps of the output.
    pub fn sigmoid(codes: &[u16], from: Term<f32>, one: f32, to: Encoding, out: &mut [u16]) {
        for (out, &code) in out.iter_mut().zip(codes) {
            let x = at_most(-at_most(from.encoding.steps(code) * from.factor, 100.0), 100.0);
            *out = to.round(one / (1.0 + exp2(x, 0)));
        }
    }
}

vectorized! {
    /// Softmax's numerators and their sum, where a step below `max` is worth `halvings`.
    pub fn exponentials(codes: &[u16], max: u16, halvings: f32, out: &mut [i32]) -> u64 {
        let mut sum = 0_u64;
        for (out, &code) in out.iter_mut().zip(codes) {
            let below = f32::from(max.wrapping_sub(code)) * halvings.abs();
            let power = exp2(-at_most(below, NEGLIGIBLE_HALVINGS), EXPONENTIAL_BITS);
            // SAFETY: the exponent is in -32..=0, even if `below` is NaN, so `power` is at most 2^30.
            *out = unsafe { (power + 0.5).to_int_unchecked() };
            sum = sum.wrapping_add((*out as u32).into());
        }
        sum
    }
}

vectorized! {
    pub fn scale(values: &[i32], factor: f32, to: Encoding, out: &mut [u16]) {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = to.round(value as f32 * factor);
        }
    }
}
