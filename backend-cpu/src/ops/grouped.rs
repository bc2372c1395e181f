//! Grouped and depthwise convolution.

use super::window::Windows;
use super::{Context, Needs};
use crate::code::{Encoding, to_f32};
use crate::simd::dot::PANEL;
use crate::simd::lanes;
use crate::weights::{Layout, Packing};

/// A group is too narrow for the panels of the dot products. So each step of the sum runs across
/// all output channels, with the weights laid out for that.
#[derive(Debug)]
pub struct GroupedConv {
    pub windows: Windows,
    pub layout: Layout,
    /// The input channels that an output channel reads.
    pub group_inputs: usize,
    pub from: Encoding,
    pub to: Encoding,
}

impl GroupedConv {
    fn depth(&self) -> usize {
        self.windows.window[0] * self.windows.window[1] * self.group_inputs
    }

    pub fn needs(&self) -> Needs {
        let channels = self.layout.channels;
        Needs {
            shared: self.depth() * channels * size_of::<i16>(),
            staged: channels * size_of::<i64>(),
            codes: channels * size_of::<u16>(),
            ..Needs::default()
        }
    }

    pub fn run(&self, context: &mut Context, input: &[u16], packed: &[u8], out: &mut [u16]) {
        let cpu = context.cpu;
        let channels = self.layout.channels;
        let group_outputs = channels / (self.windows.channels / self.group_inputs);
        let is_one_to_one = self.group_inputs == 1 && group_outputs == 1;
        let mut shared = std::mem::take(context.shared);
        let weights = shared.get_mut::<i16>(self.depth() * channels);
        for (depth, row) in weights.chunks_exact_mut(channels).enumerate() {
            for (channel, weight) in row.iter_mut().enumerate() {
                *weight = self.layout.value(packed, channel, depth);
            }
        }
        let weights = &*weights;
        context.pieces(out, 0..out.len(), channels, |first, out, local| {
            let sums = local.staged.get_mut::<i64>(channels);
            let spread = local.codes.get_mut::<u16>(channels);
            for (index, out) in (first / channels..).zip(out.chunks_exact_mut(channels)) {
                sums.fill(0);
                let taps = weights.chunks_exact(self.group_inputs * channels);
                for (pixel, tap) in self.windows.pixels(index).zip(taps) {
                    for (offset, row) in tap.chunks_exact(channels).enumerate() {
                        let codes = match pixel {
                            Some(start) if is_one_to_one => &input[start..],
                            Some(start) => {
                                let own = input[start + offset..].iter().step_by(self.group_inputs);
                                for (group, &code) in
                                    spread.chunks_exact_mut(group_outputs).zip(own)
                                {
                                    group.fill(code);
                                }
                                &*spread
                            }
                            None => {
                                spread.fill(self.from.zero);
                                &*spread
                            }
                        };
                        lanes::add_products(cpu, codes, row, sums);
                    }
                }
                self.finish(sums, packed, out);
            }
        });
        *context.shared = shared;
    }

    /// Rounds as [`crate::simd::finish`] does.
    fn finish(&self, sums: &[i64], packed: &[u8], out: &mut [u16]) {
        let zero = i64::from(self.from.zero);
        let factor = to_f32(self.to.per_step(self.from.scale));
        let has_words = self.layout.packing == Packing::Words;
        let is_coarse = self.from.is_wide() && !has_words;
        // The stored sums of 16-bit weights lack 128 for each input.
        let shortfall = if has_words {
            128 * self.layout.depth as i64
        } else {
            0
        };
        let panels = packed.chunks_exact(self.layout.stride);
        for ((out, sums), panel) in out.chunks_mut(PANEL).zip(sums.chunks(PANEL)).zip(panels) {
            let (weight_sums, scales) = Layout::sums_and_scales(panel);
            for (column, (out, &sum)) in out.iter_mut().zip(sums).enumerate() {
                let of_zero = zero * (i64::from(weight_sums[column]) + shortfall);
                let total = match is_coarse {
                    true => ((sum >> 8) + ((127 - of_zero) >> 8)) << 8,
                    false => sum - of_zero,
                };
                *out = self
                    .to
                    .round_f64(total as f64 * f64::from(scales[column] * factor));
            }
        }
    }
}
