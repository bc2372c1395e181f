//! How a weight matrix lies in the file, ready for the dot products.
//!
//! Each 16 output channels form a panel: their sums as `i32`, their scales as `f32`, for 4 bits
//! their block multipliers padded to a line, and then the lines of [`crate::simd::dot`].
//! A 16-bit weight has two byte panels there, of `high` and `low` in `256 * high + low + 128`.
//! A [lattice](crate::simd::lattice) has two nibble panels, and in place of the multipliers the low
//! byte of the sum of each channel's nibbles.

#[cfg(any(test, feature = "export"))]
use std::array::from_fn;

use serde::{Deserialize, Serialize};

use crate::simd::dot::{DEPTH_STEP, LINE, NibblePanel, PANEL};
use crate::simd::lattice::LatticePanel;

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
    Lattice(Lattice),
}

/// Values that are `16 * coarse + generator * shift`, with one shift for each group of inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lattice {
    /// 2, 4 or 8.
    pub group: usize,
    /// Each group's factors, up to 8, repeated.
    pub generator: [u8; DEPTH_STEP],
}

impl Lattice {
    /// The inputs are a multiple of this, and the shifts are padded to one.
    pub const TILE: usize = 32;

    pub fn shifts(self, inputs: usize) -> usize {
        (inputs / self.group).next_multiple_of(Self::TILE)
    }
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
            Packing::Lattice(lattice) => (PANEL, (depth + lattice.shifts(depth)) * PANEL / 2),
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

    /// The lines of the panel that starts `panel`.
    pub fn lattice<'a>(&self, panel: &'a [u8], lattice: Lattice) -> LatticePanel<'a> {
        let lines = panel[self.header..self.stride].as_chunks().0;
        let (coarse, shifts) = lines.split_at(self.depth / DEPTH_STEP);
        LatticePanel {
            lattice,
            coarse,
            shifts,
        }
    }

    /// For a lattice, the low byte of the sum of each channel's coarse codes and shifts.
    pub fn nibble_sums<'a>(&self, panel: &'a [u8]) -> Option<&'a [u8; PANEL]> {
        let sums = panel[SUMS_AND_SCALES..].first_chunk();
        sums.filter(|_| matches!(self.packing, Packing::Lattice(_)))
    }

    /// The codes of one `channel` of 4 or 8 bits, each in the high bits of a byte, plus 128.
    pub fn read_codes(&self, packed: &[u8], channel: usize, out: &mut [u8]) {
        let panel = &packed[channel / PANEL * self.stride..][self.header..self.stride];
        let at = |line: usize, depth: usize| panel[line * LINE + channel % PANEL * 4 + depth % 4];
        for (depth, out) in out.iter_mut().enumerate() {
            *out = match self.packing {
                Packing::Nibbles { .. } if depth % DEPTH_STEP < 4 => {
                    at(depth / DEPTH_STEP, depth) << 4
                }
                Packing::Nibbles { .. } => at(depth / DEPTH_STEP, depth) & 0xf0,
                Packing::Bytes | Packing::Words => at(depth / 4, depth) ^ 0x80,
                Packing::Lattice(_) => self.value(packed, channel, depth) as u8 ^ 0x80,
            };
        }
    }

    /// The value of one `channel` for the input at `depth`, times its block's multiplier.
    #[inline]
    pub fn value(&self, packed: &[u8], channel: usize, depth: usize) -> i16 {
        let panel = &packed[channel / PANEL * self.stride..];
        let column = channel % PANEL;
        let byte = |line: usize| panel[self.header + line * LINE + column * 4 + depth % 4];
        let signed = |line: usize| i16::from(byte(line).cast_signed());
        let nibble = |at: usize| {
            let byte = panel[self.header + at / DEPTH_STEP * LINE + column * 4 + at % 4];
            i16::from(byte >> (at % DEPTH_STEP / 4 * 4) & 15) - 8
        };
        match self.packing {
            Packing::Nibbles { block } => {
                let multiplier = panel[SUMS_AND_SCALES + depth / block * PANEL + column];
                nibble(depth) * i16::from(multiplier)
            }
            Packing::Lattice(Lattice { group, generator }) => {
                let shift = nibble(self.depth + depth / group);
                16 * nibble(depth) + i16::from(generator[depth % DEPTH_STEP]) * shift
            }
            Packing::Bytes => signed(depth / 4),
            Packing::Words => 256 * signed(depth / 4) + (signed((self.depth + depth) / 4) + 128),
        }
    }

    /// Packs up to 16 channels into `panel`.
    #[cfg(any(test, feature = "export"))]
    pub fn pack<'a, T: Copy + Default + Into<i32> + 'a>(
        &self,
        channels: impl Iterator<Item = Channel<'a, T>>,
        panel: &mut [u8],
    ) {
        panel.fill(0);
        let (header, lines) = panel.split_at_mut(self.header);
        let lines: &mut [[[u8; 4]; PANEL]] = bytemuck::cast_slice_mut(lines);
        for (column, channel) in channels.enumerate() {
            let total = |values: &[T]| values.iter().map(|&value| value.into()).sum::<i32>();
            let sum = match self.packing {
                Packing::Nibbles { block } => {
                    channel.write_nibbles(lines, column);
                    let blocks = channel.values.chunks(block).enumerate();
                    blocks.fold(0, |sum, (index, values)| {
                        let multiplier = channel.multipliers.get(index).copied().unwrap_or(1);
                        header[SUMS_AND_SCALES + index * PANEL + column] = multiplier;
                        sum + total(values) * i32::from(multiplier)
                    })
                }
                Packing::Lattice(Lattice { group, generator }) => {
                    channel.write_nibbles(lines, column);
                    header[SUMS_AND_SCALES + column] = total(channel.values) as u8;
                    let (coarse, shifts) = channel.values.split_at(self.depth);
                    let factors: i32 = generator[..group].iter().map(|&it| i32::from(it)).sum();
                    16 * total(coarse) + factors * total(shifts)
                }
                Packing::Bytes => {
                    channel.write_plane(lines, column, |value| value as u8);
                    total(channel.values)
                }
                Packing::Words => {
                    let (high, low) = lines.split_at_mut(lines.len() / 2);
                    channel.write_plane(high, column, |value| (value >> 8) as u8);
                    channel.write_plane(low, column, |value| value as u8 ^ 0x80);
                    total(channel.values) - 128 * self.depth as i32
                }
            };
            header[4 * column..][..4].copy_from_slice(&sum.to_le_bytes());
            header[LINE + 4 * column..][..4].copy_from_slice(&channel.scale.to_le_bytes());
        }
    }
}

/// One output channel, before packing.
#[cfg(any(test, feature = "export"))]
pub struct Channel<'a, T> {
    /// For a lattice, the coarse codes and then the shifts.
    pub values: &'a [T],
    /// One for each block, or none.
    pub multipliers: &'a [u8],
    pub scale: f32,
}

#[cfg(any(test, feature = "export"))]
impl<T: Copy + Default + Into<i32>> Channel<'_, T> {
    /// Visits each eight values, the last padded with zeros.
    fn for_each_step(&self, mut visit: impl FnMut(usize, [i32; DEPTH_STEP])) {
        let (steps, rest) = self.values.as_chunks::<DEPTH_STEP>();
        for (step, values) in steps.iter().enumerate() {
            visit(step, from_fn(|i| values[i].into()));
        }
        if !rest.is_empty() {
            let padded = from_fn(|i| rest.get(i).copied().unwrap_or_default().into());
            visit(steps.len(), padded);
        }
    }

    fn write_nibbles(&self, lines: &mut [[[u8; 4]; PANEL]], column: usize) {
        self.for_each_step(|step, values| {
            let nibble = |i: usize| (values[i] + 8) as u8;
            lines[step][column] = from_fn(|i| nibble(i) | nibble(i + 4) << 4);
        });
    }

    fn write_plane(&self, lines: &mut [[[u8; 4]; PANEL]], column: usize, byte: impl Fn(i32) -> u8) {
        self.for_each_step(|step, values| {
            lines[2 * step][column] = from_fn(|i| byte(values[i]));
            lines[2 * step + 1][column] = from_fn(|i| byte(values[i + 4]));
        });
    }
}
