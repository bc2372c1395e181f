//! Linear layers with quantized weights, whose input is rounded to 8 bits row by row.
//!
//! Weights are packed into *panels* of 16 columns of the result. A panel's *line* has four bytes
//! of each column, as the file has them: four depths of 8 bits, or eight of 4 bits. The input is
//! *staged* in blocks of 32 depths. The products within a block are summed as integers, and the
//! blocks in order as floats, so every instruction set gives the same bits.

#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod arm;
mod kernel;
mod pack;
mod slab;
mod stage;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;
use std::sync::{OnceLock, Weak};

use ptero_cpu::pool::Grid;
use ptero_cpu::prefetch::prefetch;
use ptero_cpu::{Processor, vectorized};

use self::kernel::{Panel, TILE_ROWS};
pub use self::pack::{Packer, Source};
pub use self::stage::Block;
use self::stage::Encoding;
use crate::graph::Bits;

/// Depths in a [`Block`].
pub const BLOCK: usize = 32;
/// Columns in a panel.
const PANEL: usize = 16;
/// The rows that meet a panel while it is in the cache.
const BAND: usize = 128;

type Line = [u8; 4 * PANEL];
type Floats = [f32; PANEL];
/// The `bf16` scales of one group in each column.
type GroupScales = [u16; PANEL];

impl Bits {
    /// The bytes of one row of weights in the file.
    pub fn row_bytes(self, depth: usize) -> usize {
        match self {
            Self::Four => depth.div_ceil(2),
            Self::Eight => depth,
        }
    }
}

/// The sizes of a matrix. Each panel is its lines, its groups' scales, and its [`Columns`].
#[derive(Clone, Copy)]
struct Layout {
    bits: Bits,
    columns: usize,
    depth: usize,
    blocks: usize,
    groups: usize,
}

/// What a panel keeps for each column.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Columns {
    /// The sum of the scaled weights, which the input's zero point multiplies.
    sums: Floats,
    /// A scale for the whole column, where the file has no groups.
    scales: Floats,
}

impl Layout {
    fn line_bytes(&self) -> usize {
        self.blocks * self.bits.row_bytes(BLOCK) * PANEL
    }

    fn columns_start(&self) -> usize {
        self.line_bytes()
            + (self.groups * size_of::<GroupScales>()).next_multiple_of(size_of::<Line>())
    }

    fn panel_bytes(&self) -> usize {
        self.columns_start() + size_of::<Columns>()
    }

    fn len(&self) -> usize {
        self.columns.div_ceil(PANEL) * self.panel_bytes()
    }

    fn panel<'a>(&self, bytes: &'a [u8]) -> Panel<'a> {
        let (lines, scales) = bytes.split_at(self.line_bytes());
        Panel {
            bits: self.bits,
            lines: lines.as_chunks().0,
            scales: bytemuck::cast_slice(&scales[..self.groups * size_of::<GroupScales>()]),
            blocks_per_group: self.blocks / self.groups,
            bytes: self.panel_bytes(),
        }
    }
}

/// Packed weights.
pub struct Matrix {
    layout: Layout,
    panels: slab::Part,
    /// The matrix that was packed next, which as a rule is also multiplied next.
    next: OnceLock<Weak<Matrix>>,
    /// Keeps the addresses by which the packer knows this matrix from being used again.
    _source: Source,
}

impl Matrix {
    pub fn bits(&self) -> Bits {
        self.layout.bits
    }

    /// The blocks that an input of this many floats is staged in: each row's, and its encoding.
    pub fn staged_len(&self, floats: usize) -> usize {
        floats / self.layout.depth * (self.layout.blocks + 1)
    }

    /// Rounds `rows` of the input.
    pub fn stage(
        &self,
        processor: &Processor,
        input: &[f32],
        rows: Range<usize>,
        staged: &mut [Block],
    ) {
        let Layout {
            bits,
            depth,
            blocks,
            ..
        } = self.layout;
        let grid = Grid::new(staged, blocks + 1, rows, [8, blocks + 1]);
        processor.pool().crew().for_each(grid, |mut part| {
            for row in part.rows.clone() {
                stage::stage_row(
                    processor.cpu(),
                    bits,
                    &input[row * depth..][..depth],
                    part.row(row),
                );
            }
        });
    }

    /// Writes `rows` of the result, from those rows of the staged input.
    pub fn multiply(
        &self,
        processor: &Processor,
        staged: &[Block],
        bias: Option<&[f32]>,
        rows: Range<usize>,
        output: &mut [f32],
    ) {
        let layout = &self.layout;
        let cpu = processor.cpu();
        let stride = layout.blocks + 1;
        let panel_bytes = layout.panel_bytes();
        let panels: &[u8] = &self.panels;
        let grid = Grid::new(output, layout.columns, rows, [BAND, 2 * PANEL]);
        let after = |matrix: &Self| matrix.next.get()?.upgrade();
        let next = after(self);
        let upcoming = [next.clone(), next.as_deref().and_then(after)];
        let mut crew = processor.pool().crew();
        crew.upcoming =
            (upcoming.each_ref()).map(|it| it.as_ref().map_or(&[][..], |it| &it.panels));
        crew.for_each(grid, |mut part| {
            let mut totals = [[0.0; PANEL]; TILE_ROWS];
            for first in part.columns.clone().step_by(PANEL) {
                let bytes = &panels[first / PANEL * panel_bytes..][..panel_bytes];
                let panel = layout.panel(bytes);
                let columns = bytemuck::from_bytes(&bytes[layout.columns_start()..]);
                prefetch(&bytes[layout.columns_start()..]);
                let width = PANEL.min(layout.columns - first);
                let offset = first - part.columns.start;
                for top in part.rows.clone().step_by(TILE_ROWS) {
                    let count = TILE_ROWS.min(part.rows.end - top);
                    let rows = &staged[top * stride..][..count * stride];
                    kernel::multiply(cpu, panel, rows, stride, &mut totals[..count]);
                    for (row, totals) in totals[..count].iter_mut().enumerate() {
                        finish(
                            cpu,
                            bytemuck::cast_ref(&rows[row * stride + layout.blocks]),
                            columns,
                            totals,
                        );
                        let output = &mut part.row(top + row)[offset..][..width];
                        output.copy_from_slice(&totals[..width]);
                        if let Some(bias) = bias {
                            output
                                .iter_mut()
                                .zip(&bias[first..])
                                .for_each(|(sum, bias)| *sum += bias);
                        }
                    }
                }
            }
        });
    }
}

vectorized! {
    fn finish(encoding: &Encoding, columns: &Columns, totals: &mut Floats) {
        for (total, (&sum, &scale)) in totals.iter_mut().zip(columns.sums.iter().zip(&columns.scales)) {
            *total = (-encoding.zero_point).mul_add(sum, *total) * encoding.scale * scale;
        }
    }
}
