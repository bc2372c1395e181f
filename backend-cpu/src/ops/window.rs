//! Sliding windows over images in `[n, h, w, c]` order.

use super::Context;
use crate::code::Encoding;
use crate::simd::lanes;

/// Where the windows of a convolution or a pooling lie. Pairs are height, then width.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    pub image: [usize; 2],
    pub channels: usize,
    pub window: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub positions: [usize; 2],
}

impl Windows {
    /// Where each pixel of window number `index` starts in the input, or `None` in the padding.
    pub(super) fn pixels(&self, index: usize) -> impl Iterator<Item = Option<usize>> {
        let [down, across] = self.positions;
        let (image, position) = (
            index / (down * across),
            [index / across % down, index % across],
        );
        let coordinate = move |axis: usize, offset: usize| {
            let padded = position[axis] * self.stride[axis] + offset;
            padded
                .checked_sub(self.padding[axis])
                .filter(|&at| at < self.image[axis])
        };
        (0..self.window[0]).flat_map(move |down| {
            let row = coordinate(0, down).map(|y| (image * self.image[0] + y) * self.image[1]);
            let pixel = move |across| Some((row? + coordinate(1, across)?) * self.channels);
            (0..self.window[1]).map(pixel)
        })
    }

    /// Writes each window as one row, which makes a convolution a linear operator.
    pub fn unfold(&self, context: &mut Context, input: &[u16], zero: u16, out: &mut [u16]) {
        let width = self.window[0] * self.window[1] * self.channels;
        context.pieces(out, 0..out.len(), width, |first, out, _| {
            for (index, row) in (first / width..).zip(out.chunks_exact_mut(width)) {
                for (pixel, out) in self.pixels(index).zip(row.chunks_exact_mut(self.channels)) {
                    match pixel {
                        Some(start) => out.copy_from_slice(&input[start..][..self.channels]),
                        None => out.fill(zero),
                    }
                }
            }
        });
    }

    pub fn max(&self, context: &mut Context, input: &[u16], out: &mut [u16]) {
        let cpu = context.cpu;
        self.each_window(context, out, |index, out| {
            out.fill(0);
            for start in self.pixels(index).flatten() {
                lanes::keep_larger(cpu, &input[start..], out);
            }
        });
    }

    pub fn average(
        &self,
        context: &mut Context,
        input: &[u16],
        [from, to]: [Encoding; 2],
        out: &mut [u16],
    ) {
        const RUN: usize = 64;
        let count = self.window[0] * self.window[1];
        let factor = to.per_step(from.scale) / count as f64;
        let of_zero = i64::from(from.zero) * count as i64;
        self.each_window(context, out, |index, out| {
            for (run, out) in out.chunks_mut(RUN).enumerate() {
                let mut sums = [-of_zero; RUN];
                for start in self.pixels(index).flatten() {
                    let codes = &input[start + run * RUN..][..out.len()];
                    for (sum, &code) in sums.iter_mut().zip(codes) {
                        *sum += i64::from(code);
                    }
                }
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out = to.round_f64(sum as f64 * factor);
                }
            }
        });
    }

    /// Hands `work` the number of each window, and its pixel of `out`.
    fn each_window(
        &self,
        context: &mut Context,
        out: &mut [u16],
        work: impl Fn(usize, &mut [u16]) + Sync,
    ) {
        let channels = self.channels;
        context.pieces(out, 0..out.len(), channels, |first, out, _| {
            for (index, out) in (first / channels..).zip(out.chunks_exact_mut(channels)) {
                work(index, out);
            }
        });
    }
}
