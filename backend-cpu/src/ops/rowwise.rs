//! Operators that normalize each row.

use std::ops::Range;

use super::{Context, Needs};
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
                lanes::multiply(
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
/// that round to zero changes nothing.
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

    pub fn needs(&self) -> Needs {
        Needs {
            exponentials: self.width * size_of::<i32>(),
            ..Needs::default()
        }
    }

    /// Whether every code up to `code` has an exponential of zero in a row whose largest is `max`.
    pub fn is_negligible(&self, code: u16, max: u16) -> bool {
        f32::from(max.saturating_sub(code)) * self.halvings >= lanes::NEGLIGIBLE_HALVINGS
    }

    /// Normalizes `row`, whose largest code is `max`. `scratch` is as long as the row.
    pub fn apply(&self, cpu: Cpu, row: &[u16], max: u16, scratch: &mut [i32], out: &mut [u16]) {
        let sum = lanes::exponentials(cpu, row, max, self.halvings, scratch);
        let factor = to_f32(self.to.per_step(1.0 / sum as f64));
        lanes::scale(cpu, scratch, factor, self.to, out);
    }

    pub fn run(&self, context: &mut Context, input: &[u16], out: &mut [u16], span: Range<usize>) {
        let cpu = context.cpu;
        context.pieces(out, span, self.width, |first, out, local| {
            let scratch = local.exponentials.get_mut(self.width);
            let rows = input[first..].chunks_exact(self.width);
            for (row, out) in rows.zip(out.chunks_exact_mut(self.width)) {
                self.apply(cpu, row, lanes::max(cpu, row), scratch, out);
            }
        });
    }
}
