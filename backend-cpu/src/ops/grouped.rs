//! Grouped and depthwise convolution.

use std::sync::OnceLock;

use super::window::Windows;
use super::{Context, Needs};
use crate::code::{Encoding, to_f32};
use crate::simd::dot::PANEL;
use crate::simd::lanes;
use crate::weights::{Layout, Packing};

/// So many products of a 16-bit code and an 8-bit weight fit in 32 bits.
const BYTE_PRODUCTS: usize = 255;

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
    /// Made by the first call.
    pub unpacked: OnceLock<Unpacked>,
}

#[derive(Debug)]
pub struct Unpacked {
    /// A row of all output channels for each step of the sum.
    weights: Vec<i16>,
    /// What the input's zero point takes from each channel's sum.
    offsets: Vec<f64>,
    /// What a unit of each channel's sum is worth in the output.
    factors: Vec<f64>,
    /// A pixel of the padding.
    zeros: Vec<u16>,
}

impl GroupedConv {
    pub fn needs(&self) -> Needs {
        let channels = self.layout.channels;
        Needs {
            staged: channels * size_of::<f64>(),
            codes: channels * size_of::<i32>(),
            ..Needs::default()
        }
    }

    fn has_words(&self) -> bool {
        self.layout.packing == Packing::Words
    }

    /// Whether sums count in units of 256, as in [`crate::simd::finish`].
    fn is_coarse(&self) -> bool {
        self.from.is_wide() && !self.has_words()
    }

    pub fn run(&self, context: &mut Context, input: &[u16], packed: &[u8], out: &mut [u16]) {
        let cpu = context.cpu;
        let channels = self.layout.channels;
        let unpacked = self.unpacked.get_or_init(|| self.unpack(packed));
        let group_outputs = channels / (self.windows.channels / self.group_inputs);
        let is_one_to_one = self.group_inputs == 1 && group_outputs == 1;
        let capacity = if self.has_words() { 1 } else { BYTE_PRODUCTS };
        let unit = if self.is_coarse() { 256.0 } else { 1.0 };
        context.pieces(out, 0..out.len(), channels, |first, out, local| {
            // Every sum is a whole number below 2^53, so it is exact.
            let totals = local.staged.get_mut::<f64>(channels);
            let sums = local.codes.get_mut::<i32>(channels);
            sums.fill(0);
            for (index, out) in (first / channels..).zip(out.chunks_exact_mut(channels)) {
                totals.fill(0.0);
                let mut held = 0;
                let taps = unpacked.weights.chunks_exact(self.group_inputs * channels);
                for (pixel, tap) in self.windows.pixels(index).zip(taps) {
                    let codes = pixel.map_or(&unpacked.zeros[..], |start| &input[start..]);
                    for (offset, row) in tap.chunks_exact(channels).enumerate() {
                        if held == capacity {
                            lanes::carry(cpu, sums, totals);
                            held = 0;
                        }
                        held += 1;
                        if is_one_to_one {
                            lanes::add_products(cpu, codes, row, sums);
                        } else {
                            let sizes = [self.group_inputs, group_outputs];
                            lanes::add_group_products(cpu, &codes[offset..], sizes, row, sums);
                        }
                    }
                }
                lanes::carry(cpu, sums, totals);
                let scaling = [&unpacked.offsets[..], &unpacked.factors[..]];
                lanes::round_totals(cpu, totals, unit, scaling, self.to, out);
            }
        });
    }

    fn unpack(&self, packed: &[u8]) -> Unpacked {
        let channels = self.layout.channels;
        let depth = self.windows.window[0] * self.windows.window[1] * self.group_inputs;
        let weight = |index| {
            self.layout
                .value(packed, index % channels, index / channels)
        };
        // The stored sums of 16-bit weights lack 128 for each input.
        let shortfall = match self.has_words() {
            true => 128 * self.layout.depth as i64,
            false => 0,
        };
        let factor = to_f32(self.to.per_step(self.from.scale));
        let mut offsets = Vec::new();
        let mut factors = Vec::new();
        for channel in 0..channels {
            let panel = &packed[channel / PANEL * self.layout.stride..];
            let (weight_sums, scales) = Layout::sums_and_scales(panel);
            let weight_sum = i64::from(weight_sums[channel % PANEL]) + shortfall;
            let of_zero = i64::from(self.from.zero) * weight_sum;
            offsets.push(match self.is_coarse() {
                true => ((127 - of_zero) >> 8 << 8) as f64,
                false => -of_zero as f64,
            });
            factors.push(f64::from(scales[channel % PANEL] * factor));
        }
        Unpacked {
            weights: (0..depth * channels).map(weight).collect(),
            offsets,
            factors,
            zeros: vec![self.from.zero; self.windows.channels],
        }
    }
}
