//! How a weight matrix lies in the file, ready for the dot products.
//!
//! Each 16 output channels form a panel: their sums as `i32`, their scales as `f32`, for 4 bits
//! their block multipliers padded to a line, and then the lines of [`crate::simd::dot`].
//! A 16-bit weight has two byte panels there, of `high` and `low` in `256 * high + low + 128`.

use serde::{Deserialize, Serialize};

use crate::simd::dot::{DEPTH_STEP, LINE, NibblePanel, PANEL};

const SUMS_AND_SCALES: usize = 2 * LINE;

/// The width of the packed values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    /// Four bits, with a multiplier for each `block` inputs: a multiple of [`DEPTH_STEP`].
    Nibbles {
        block: usize,
    },
    Bytes,
    Words,
}

/// The sizes within one packed weight.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub packing: Packing,
    pub channels: usize,
    /// Inputs, padded to [`DEPTH_STEP`].
    pub depth: usize,
    /// Bytes of a panel before its lines.
    pub header: usize,
    /// Bytes of a panel.
    pub stride: usize,
}

impl Layout {
    pub fn new(packing: Packing, channels: usize, inputs: usize) -> Layout {
        let depth = inputs.next_multiple_of(DEPTH_STEP);
        let (multipliers, lines) = match packing {
            Packing::Nibbles { block } => (depth.div_ceil(block) * PANEL, depth * PANEL / 2),
            Packing::Bytes => (0, depth * PANEL),
            Packing::Words => (0, depth * PANEL * 2),
        };
        let header = SUMS_AND_SCALES + multipliers.next_multiple_of(LINE);
        Layout {
            packing,
            channels,
            depth,
            header,
            stride: header + lines,
        }
    }

    pub fn panels(&self) -> usize {
        self.channels.div_ceil(PANEL)
    }

    pub fn bytes(&self) -> usize {
        self.panels().saturating_mul(self.stride)
    }

    /// The sums and the scales of the panel that starts `panel`.
    pub fn sums_and_scales(panel: &[u8]) -> (&[i32; PANEL], &[f32; PANEL]) {
        let (sums, scales) = panel[..SUMS_AND_SCALES].split_at(LINE);
        (bytemuck::from_bytes(sums), bytemuck::from_bytes(scales))
    }

    /// The nibbles of the panel that starts `panel`.
    pub fn nibbles<'a>(&self, panel: &'a [u8], block: usize) -> NibblePanel<'a> {
        NibblePanel {
            lines: panel[self.header..self.stride].as_chunks().0,
            multipliers: panel[SUMS_AND_SCALES..self.header].as_chunks().0,
            lines_per_block: block / DEPTH_STEP,
        }
    }

    /// Packs up to 16 channels into one panel.
    #[cfg(any(test, feature = "export"))]
    pub fn pack<'a, T: Copy + Into<i32> + 'a>(
        &self,
        channels: impl Iterator<Item = Channel<'a, T>>,
    ) -> Vec<u8> {
        let mut panel = vec![0; self.stride];
        let (header, lines) = panel.split_at_mut(self.header);
        for (column, channel) in channels.enumerate() {
            let values = channel.values.iter().map(|&value| value.into());
            let values = values.chain(std::iter::repeat(0)).take(self.depth);
            let byte = |input: usize| input / 4 * LINE + column * 4 + input % 4;
            let mut sum = 0;
            match self.packing {
                Packing::Nibbles { block } => {
                    let mut values = values.enumerate();
                    for index in 0..self.depth.div_ceil(block) {
                        let multiplier = channel.multipliers.get(index).copied().unwrap_or(1);
                        header[SUMS_AND_SCALES + index * PANEL + column] = multiplier;
                        for (input, value) in values.by_ref().take(block) {
                            let nibble = ((value + 8) as u8) << (input & 4);
                            lines[input / 8 * LINE + byte(input % 4)] |= nibble;
                            sum += value * i32::from(multiplier);
                        }
                    }
                }
                Packing::Bytes => values.enumerate().for_each(|(input, value)| {
                    lines[byte(input)] = value as u8;
                    sum += value;
                }),
                Packing::Words => values.enumerate().for_each(|(input, value)| {
                    lines[byte(input)] = (value >> 8) as u8;
                    lines[self.depth * PANEL + byte(input)] = value as u8 ^ 0x80;
                    sum += value - 128;
                }),
            }
            header[4 * column..][..4].copy_from_slice(&sum.to_le_bytes());
            header[LINE + 4 * column..][..4].copy_from_slice(&channel.scale.to_le_bytes());
        }
        panel
    }
}

/// One output channel, before packing.
#[cfg(any(test, feature = "export"))]
pub struct Channel<'a, T> {
    pub values: &'a [T],
    /// One for each block, or none.
    pub multipliers: &'a [u8],
    pub scale: f32,
}
