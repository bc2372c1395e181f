//! Operators that normalize each row.

use std::ops::Range;

use super::Context;
use crate::code::{Encoding, to_f32};
use crate::simd::{Cpu, lanes};

#[derive(Debug)]
pub struct RmsNorm {
    pub width: usize,
    pub epsilon: f32,
    /// Of the input and of the gain.
    pub from: [Encoding; 2],
    pub to: Encoding,
}

impl RmsNorm {
    pub fn run(
        &self,
        context: &mut Context,
        [input, gain]: [&[u16]; 2],
        out: &mut [u16],
        span: Range<usize>,
    ) {
        let cpu = context.cpu;
        let [scale, gain_scale] = self.from.map(|from| f64::from(from.scale));
        let per_square = scale * scale / self.width as f64;
        let per_product = self.to.per_step(scale * gain_scale);
        context.pieces(out, span, self.width, |first, out, _| {
            let rows = input[first..].chunks_exact(self.width);
            for (row, out) in rows.zip(out.chunks_exact_mut(self.width)) {
                let squares = lanes::sum_of_squares(cpu, row, self.from[0].zero);
                let rms = (squares as f64 * per_square + f64::from(self.epsilon)).sqrt();
                lanes::multiply_down(
                    cpu,
                    row,
                    gain,
                    self.from,
                    to_f32(per_product / rms),
                    self.to,
                    out,
                );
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

    /// Normalizes `row`, whose largest code is `max`. The codes in `gap` take no part.
    pub fn apply(&self, cpu: Cpu, row: &mut [u16], gap: Range<usize>, max: u16) {
        let parts = row.chunks_mut(1 << 16);
        let sums = parts.map(|part| u64::from(lanes::exponentials(cpu, part, max, self.halvings)));
        let sum = sums.sum::<u64>() - row[gap.clone()].iter().map(|&e| u64::from(e)).sum::<u64>();
        row[gap].fill(0);
        let factor = to_f32(self.to.per_step(1.0 / sum as f64));
        lanes::normalize(cpu, row, factor, self.to);
    }

    pub fn run(&self, context: &mut Context, input: &[u16], out: &mut [u16], span: Range<usize>) {
        let cpu = context.cpu;
        context.pieces(out, span, self.width, |first, out, _| {
            out.copy_from_slice(&input[first..][..out.len()]);
            for row in out.chunks_exact_mut(self.width) {
                self.apply(cpu, row, 0..0, lanes::max(cpu, row));
            }
        });
    }
}
