//! Loops over codes that the compiler vectorizes.
//!
//! They use only exactly specified float operations in a fixed order, and sum only integers.

use super::isa::vectorized;
use crate::code::{Code, Encoding};

/// An operand's encoding, and what one of its steps is worth in the output.
#[derive(Clone, Copy, Debug)]
pub struct Term<F> {
    pub encoding: Encoding,
    pub factor: F,
}

/// Softmax's exponentials are truncated to units of two to the minus this, as on the NPU.
const EXPONENTIAL_BITS: u32 = 15;
/// An exponential this many halvings below the largest is zero.
pub const NEGLIGIBLE_HALVINGS: f32 = 15.5;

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
    /// Like [`multiply`], and rounds as the NPU's norm does.
    pub fn multiply_down(
        a: &[u16], b: &[u16], from: [Encoding; 2], factor: f32, to: Encoding, out: &mut [u16],
    ) {
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *out = to.round_down_if_wide(from[0].steps(a) * from[1].steps(b) * factor);
        }
    }
}

vectorized! {
    /// For 16-bit results the NPU multiplies with a reciprocal that is good to 11 bits. A divisor
    /// of zero gives the lowest code for a negative dividend, and else the highest.
    pub fn divide(
        a: &[u16], b: &[u16], from: [Encoding; 2], factor: f32, to: Encoding, out: &mut [u16],
    ) {
        let dropped_bits = if to.is_wide() { f32::MANTISSA_DIGITS - 11 } else { 0 };
        let half = (1_u32 << dropped_bits) >> 1;
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            let reciprocal = (1.0 / from[1].steps(b)).to_bits().wrapping_add(half);
            let reciprocal = f32::from_bits(reciprocal >> dropped_bits << dropped_bits);
            *out = to.round(at_most(from[0].steps(a) * reciprocal * factor, f32::MAX));
        }
    }
}

vectorized! {
    /// `(x - mean) * weight + bias`. The mean counts from `x`'s zero point, and the weight's factor
    /// holds `x`'s scale. The bias is rounded by itself, as on the NPU.
    pub fn standardize(
        codes: [&[u16]; 3], from: Encoding, mean: f32, terms: [Term<f32>; 2], to: Encoding,
        out: &mut [u16],
    ) {
        let [row, weights, biases] = codes;
        let [weight, bias] = terms;
        for (((out, &x), &w), &b) in out.iter_mut().zip(row).zip(weights).zip(biases) {
            let scaled = (from.steps(x) - mean) * weight.encoding.steps(w) * weight.factor;
            *out = to.round(scaled + (bias.encoding.steps(b) * bias.factor).round_ties_even());
        }
    }
}

vectorized! {
    /// Adds the product of each code and its weight to its sum.
    pub fn add_products(codes: &[u16], weights: &[i16], sums: &mut [i32]) {
        for ((sum, &code), &weight) in sums.iter_mut().zip(codes).zip(weights) {
            *sum = sum.wrapping_add(i32::from(code).wrapping_mul(weight.into()));
        }
    }
}

vectorized! {
    /// The same where a group has `sizes` inputs and outputs, with the first code of each group.
    pub fn add_group_products(codes: &[u16], sizes: [usize; 2], weights: &[i16], sums: &mut [i32]) {
        let [inputs, outputs] = sizes;
        let groups = sums.chunks_exact_mut(outputs).zip(weights.chunks_exact(outputs));
        for ((sums, weights), &code) in groups.zip(codes.iter().step_by(inputs)) {
            for (sum, &weight) in sums.iter_mut().zip(weights) {
                *sum = sum.wrapping_add(i32::from(code).wrapping_mul(weight.into()));
            }
        }
    }
}

vectorized! {
    /// Moves each sum into its total.
    pub fn carry(sums: &mut [i32], totals: &mut [f64]) {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(std::mem::take(sum));
        }
    }
}

vectorized! {
    /// Cuts each total to whole `unit`s, adds its offset, and multiplies it with its factor.
    pub fn round_totals(
        totals: &[f64], unit: f64, scaling: [&[f64]; 2], to: Encoding, out: &mut [u16],
    ) {
        let [offsets, factors] = scaling;
        let inverse = 1.0 / unit;
        for (((out, total), offset), factor) in out.iter_mut().zip(totals).zip(offsets).zip(factors) {
            *out = to.round_f64(((total * inverse).floor() * unit + offset) * factor);
        }
    }
}

vectorized! {
    /// Raises each of `best` to at least its code.
    pub fn keep_larger(codes: &[u16], best: &mut [u16]) {
        for (best, &code) in best.iter_mut().zip(codes) {
            *best = code.max(*best);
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
        // The NPU's 16-bit result is one code low.
        let shortfall = f32::from(to.is_wide());
        for (out, &code) in out.iter_mut().zip(codes) {
            let x = at_most(-at_most(from.encoding.steps(code) * from.factor, 100.0), 100.0);
            *out = to.round(one / (1.0 + exp2(x, 0)) - shortfall);
        }
    }
}

/// Softmax's numerator for a code that is `below` steps under the largest, each worth `halvings`.
#[inline(always)]
pub(super) fn exponential(below: u16, halvings: f32) -> u32 {
    let below = f32::from(below) * halvings.abs();
    let power = exp2(-at_most(below, NEGLIGIBLE_HALVINGS), EXPONENTIAL_BITS);
    // SAFETY: the exponent is in -16..=0, even if `below` is NaN, so `power` is at most 2^15.
    let whole: i32 = unsafe { power.to_int_unchecked() };
    whole as u32
}

vectorized! {
    /// Turns at most 65,536 codes into softmax's numerators, and returns their sum. A step below
    /// `max` is worth `halvings`.
    pub fn exponentials(codes: &mut [u16], max: u16, halvings: f32) -> u32 {
        let mut sum = 0_u32;
        for code in codes {
            let whole = exponential(max.wrapping_sub(*code), halvings);
            *code = whole as u16;
            sum = sum.wrapping_add(whole);
        }
        sum
    }
}

vectorized! {
    /// Turns softmax's numerators into codes.
    pub fn normalize(values: &mut [u16], factor: f32, to: Encoding) {
        for value in values {
            *value = to.round_down_if_wide(f32::from(*value) * factor);
        }
    }
}
