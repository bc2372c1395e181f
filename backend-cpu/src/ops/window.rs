//! Sliding windows over images in `[n, h, w, c]` order.

use super::Context;
use crate::code::Encoding;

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
        (0..self.window[0] * self.window[1]).map(move |pixel| {
            let y = coordinate(0, pixel / self.window[1])?;
            let x = coordinate(1, pixel % self.window[1])?;
            Some(((image * self.image[0] + y) * self.image[1] + x) * self.channels)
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
        self.reduce(context, input, out, |codes| codes.max().unwrap_or(0));
    }

    pub fn average(
        &self,
        context: &mut Context,
        input: &[u16],
        [from, to]: [Encoding; 2],
        out: &mut [u16],
    ) {
        let factor = to.per_step(from.scale) / (self.window[0] * self.window[1]) as f64;
        self.reduce(context, input, out, |codes| {
            let steps = codes.map(|code| i64::from(code) - i64::from(from.zero));
            to.round_f64(steps.sum::<i64>() as f64 * factor)
        });
    }

    fn reduce(
        &self,
        context: &mut Context,
        input: &[u16],
        out: &mut [u16],
        reduce: impl Fn(&mut dyn Iterator<Item = u16>) -> u16 + Sync,
    ) {
        context.pieces(out, 0..out.len(), 1, |first, out, _| {
            for (element, out) in (first..).zip(out) {
                let (index, channel) = (element / self.channels, element % self.channels);
                *out = reduce(
                    &mut self
                        .pixels(index)
                        .flatten()
                        .map(|start| input[start + channel]),
                );
            }
        });
    }
}
