//! Functions of one or two floats. `libm` makes the hard ones the same on every system.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ptero_cpu::{Cpu, float};

use super::walk::Walk;
use crate::graph::{Binary, Unary};

fn map(input: &[f32], output: &mut [f32], apply: impl Fn(f32) -> f32) {
    for (output, &x) in output.iter_mut().zip(input) {
        *output = apply(x);
    }
}

pub fn unary(cpu: Cpu, op: Unary, input: &[f32], output: &mut [f32]) {
    match op {
        Unary::Abs => map(input, output, f32::abs),
        Unary::ApproximateGelu => map(input, output, |x| {
            let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x);
            0.5 * x * (1.0 + libm::tanhf(inner))
        }),
        Unary::Ceiling => map(input, output, f32::ceil),
        Unary::Copy => map(input, output, |x| x),
        Unary::Cos => map(input, output, libm::cosf),
        Unary::Exp => map(input, output, libm::expf),
        Unary::Floor => map(input, output, f32::floor),
        Unary::Gelu => map(input, output, |x| {
            0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))
        }),
        Unary::Log => map(input, output, libm::logf),
        Unary::Negate => map(input, output, |x| -x),
        Unary::ReciprocalRoot => map(input, output, |x| 1.0 / x.sqrt()),
        Unary::Root => map(input, output, f32::sqrt),
        Unary::Sigmoid => float::sigmoid(cpu, input, output),
        Unary::Sin => map(input, output, libm::sinf),
        Unary::Square => map(input, output, |x| x * x),
        Unary::Tanh => map(input, output, libm::tanhf),
    }
}

/// Computes the part of the result that begins at `start`.
pub fn binary(op: Binary, walk: &Walk<2>, inputs: [&[f32]; 2], start: usize, output: &mut [f32]) {
    match op {
        Binary::Add => combine(walk, inputs, start, output, |a, b| a + b),
        Binary::Divide => combine(walk, inputs, start, output, |a, b| a / b),
        Binary::Maximum => combine(walk, inputs, start, output, f32::max),
        Binary::Minimum => combine(walk, inputs, start, output, f32::min),
        Binary::Multiply => combine(walk, inputs, start, output, |a, b| a * b),
        Binary::Subtract => combine(walk, inputs, start, output, |a, b| a - b),
    }
}

fn combine(
    walk: &Walk<2>,
    inputs: [&[f32]; 2],
    start: usize,
    output: &mut [f32],
    apply: impl Fn(f32, f32) -> f32,
) {
    walk.for_each_run(start, output, |offsets, run| {
        let left = &inputs[0][offsets[0]..];
        let right = &inputs[1][offsets[1]..];
        // Within a run, an operand either advances by one or is repeated.
        match (walk.steps(), left[0], right[0]) {
            ([_, 0], _, b) => map(left, run, |a| apply(a, b)),
            ([0, _], a, _) => map(right, run, |b| apply(a, b)),
            _ => {
                for (output, (&a, &b)) in run.iter_mut().zip(left.iter().zip(right)) {
                    *output = apply(a, b);
                }
            }
        }
    });
}
