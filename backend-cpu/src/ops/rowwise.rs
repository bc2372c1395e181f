//! Operators that normalize or reduce each row.

use std::ops::Range;

use super::Context;
use crate::code::{Encoding, to_f32};
use crate::net::ReduceKind;
use crate::simd::Cpu;
use crate::simd::lanes::{self, Term};
use crate::simd::softmax::{Columns, softmax};

#[derive(Debug)]
pub struct RmsNorm {
    pub width: usize,
    pub epsilon: f32,
    /// Of the input and of the weight.
    pub from: [Encoding; 2],
    pub to: Encoding,
}

impl RmsNorm {
    pub fn run(
        &self,
        context: &mut Context,
        [input, weight]: [&[u16]; 2],
        out: &mut [u16],
        span: Range<usize>,
    ) {
        let cpu = context.cpu;
        let [scale, weight_scale] = self.from.map(|from| f64::from(from.scale));
        let per_square = scale * scale / self.width as f64;
        let per_product = self.to.per_step(scale * weight_scale);
        context.pieces(out, span, self.width, |first, out, _| {
            let rows = input[first..].chunks_exact(self.width);
            for (row, out) in rows.zip(out.chunks_exact_mut(self.width)) {
                let squares = lanes::sum_of_squares(cpu, row, self.from[0].zero);
                let rms = (squares as f64 * per_square + f64::from(self.epsilon)).sqrt();
                lanes::multiply_down(
                    cpu,
                    row,
                    weight,
                    self.from,
                    to_f32(per_product / rms),
                    self.to,
                    out,
                );
            }
        });
    }
}

/// The sum of the distances of `codes` from `zero`.
fn sum_of_steps(cpu: Cpu, codes: &[u16], zero: u16) -> i64 {
    let parts = codes.chunks(1 << 16);
    let sum: i64 = parts.map(|part| i64::from(lanes::sum(cpu, part))).sum();
    sum - i64::from(zero) * codes.len() as i64
}

#[derive(Debug)]
pub struct LayerNorm {
    pub width: usize,
    pub epsilon: f32,
    /// Of the input, the weight and the bias.
    pub from: [Encoding; 3],
    pub to: Encoding,
}

impl LayerNorm {
    pub fn run(
        &self,
        context: &mut Context,
        [input, weights, biases]: [&[u16]; 3],
        out: &mut [u16],
        span: Range<usize>,
    ) {
        let cpu = context.cpu;
        let [from, weight, bias] = self.from;
        let scale = f64::from(from.scale);
        let count = self.width as f64;
        let per_product = self.to.per_step(scale * f64::from(weight.scale));
        let bias = Term {
            encoding: bias,
            factor: to_f32(self.to.per_step(bias.scale)),
        };
        context.pieces(out, span, self.width, |first, out, _| {
            let rows = input[first..].chunks_exact(self.width);
            for (row, out) in rows.zip(out.chunks_exact_mut(self.width)) {
                let mean = sum_of_steps(cpu, row, from.zero) as f64 / count;
                let squares = lanes::sum_of_squares(cpu, row, from.zero) as f64;
                let variance = (squares / count - mean * mean).max(0.0) * scale * scale;
                let weight = Term {
                    encoding: weight,
                    factor: to_f32(per_product / (variance + f64::from(self.epsilon)).sqrt()),
                };
                let codes = [row, weights, biases];
                lanes::standardize(cpu, codes, from, mean as f32, [weight, bias], self.to, out);
            }
        });
    }
}

/// Gives one code for each row.
#[derive(Debug)]
pub struct Reduce {
    pub kind: ReduceKind,
    pub width: usize,
    pub from: Encoding,
    pub to: Encoding,
}

impl Reduce {
    pub fn run(&self, context: &mut Context, input: &[u16], out: &mut [u16], span: Range<usize>) {
        let cpu = context.cpu;
        let factor = self.to.per_step(self.from.scale);
        // The NPU rounds 16-bit results up.
        let round = |steps: f64| {
            self.to.round_f64(if self.to.is_wide() {
                steps.ceil()
            } else {
                steps
            })
        };
        context.pieces(out, span, 1, |first, out, _| {
            let rows = input[first * self.width..].chunks_exact(self.width);
            for (out, row) in out.iter_mut().zip(rows) {
                let sum = || sum_of_steps(cpu, row, self.from.zero) as f64 * factor;
                *out = match self.kind {
                    ReduceKind::Sum => round(sum()),
                    ReduceKind::Mean => round(sum() / self.width as f64),
                    ReduceKind::Max => lanes::max(cpu, row),
                    ReduceKind::Min => row.iter().fold(u16::MAX, |least, &code| least.min(code)),
                };
            }
        });
    }
}

/// Its exponentials are integers, so their sum does not depend on order, and leaving out those
/// that are zero changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    width: usize,
    /// How often one input step halves an exponential.
    halvings: f32,
    pub to: Encoding,
}

impl Softmax {
    pub fn new(width: usize, from: Encoding, to: Encoding) -> Self {
        let halvings = to_f32(f64::from(from.scale) * std::f64::consts::LOG2_E);
        Softmax {
            width,
            halvings,
            to,
        }
    }

    /// Whether every code up to `code` has an exponential of zero in a row whose largest is `max`.
    pub fn is_negligible(&self, code: u16, max: u16) -> bool {
        f32::from(max.saturating_sub(code)) * self.halvings >= lanes::NEGLIGIBLE_HALVINGS
    }

    /// Normalizes attention's rows; see [`softmax`].
    pub fn of_scores(
        &self,
        cpu: Cpu,
        rows: &mut [u16],
        columns: &Columns,
        sums: &mut [u32],
    ) -> u16 {
        softmax(cpu, rows, columns, self.halvings, self.to, sums)
    }

    fn normalize(&self, cpu: Cpu, row: &mut [u16]) {
        let max = lanes::max(cpu, row);
        let parts = row.chunks_mut(1 << 16);
        let sums = parts.map(|part| u64::from(lanes::exponentials(cpu, part, max, self.halvings)));
        let factor = to_f32(self.to.per_step(1.0 / sums.sum::<u64>() as f64));
        lanes::normalize(cpu, row, factor, self.to);
    }

    pub fn run(&self, context: &mut Context, input: &[u16], out: &mut [u16], span: Range<usize>) {
        let cpu = context.cpu;
        context.pieces(out, span, self.width, |first, out, _| {
            out.copy_from_slice(&input[first..][..out.len()]);
            for row in out.chunks_exact_mut(self.width) {
                self.normalize(cpu, row);
            }
        });
    }
}
