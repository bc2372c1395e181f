//! Rows of activations times packed weights.

use std::ops::Range;

use super::product::{row_steps, stage_row};
use super::{Context, GRAIN, Local, Needs};
use crate::code::{Encoding, to_f32};
use crate::pool::{Block, Grid};
use crate::simd::Cpu;
use crate::simd::dot::{BytePanels, DEPTH_STEP, LINE, PANEL, TILE_COLUMNS, TILE_PANELS, TILE_ROWS};
use crate::simd::finish::Scaling;
use crate::simd::prefetch::{PREFETCH_DISTANCE, prefetch, prefetch_to_write};
use crate::weights::{Layout, Packing};

/// The most weights that one [`Linear`] applies.
pub const MAX_PROJECTIONS: usize = 3;

/// The weights that a thread takes at a time for a single row: about a microsecond of reading.
const STREAMED_BYTES: usize = 32 << 10;
/// The fewest rows for which it pays that each thread reads all the weights.
const BAND_ROWS: usize = 30;

/// One weight, and the scaling of its product.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    layout: Layout,
    scaling: Scaling,
}

/// Several projections of one input, which stage it once and share one parallel step.
#[derive(Debug)]
pub struct Linear {
    pub rows: usize,
    pub width: usize,
    pub from: Encoding,
    pub projections: Vec<Projection>,
}

/// The input as the kernels read it.
#[derive(Clone, Copy)]
struct Staged<'a> {
    cpu: Cpu,
    codes: &'a [u16],
    /// What 16-bit weights need of each row; see [`super::product`].
    offsets: &'a [f64],
}

impl Linear {
    fn depth(&self) -> usize {
        self.width.next_multiple_of(DEPTH_STEP)
    }

    fn offsets_bytes(&self) -> usize {
        (self.rows * size_of::<f64>()).next_multiple_of(LINE)
    }

    pub fn needs(&self) -> Needs {
        Needs {
            shared: self.offsets_bytes() + self.rows * self.depth() * size_of::<u16>(),
            panels: [self.depth() * TILE_COLUMNS, 0],
            ..Needs::default()
        }
    }

    /// Computes `rows` of each projection. Spare weights and outputs are empty.
    pub fn run(
        &self,
        context: &mut Context,
        input: &[u16],
        weights: [&[u8]; MAX_PROJECTIONS],
        outputs: [&mut [u16]; MAX_PROJECTIONS],
        rows: Range<usize>,
    ) {
        let (cpu, depth, zero) = (context.cpu, self.depth(), self.from.zero);
        let shared = context.shared.get_mut::<u8>(self.needs().shared);
        let (offsets, codes) = shared.split_at_mut(self.offsets_bytes());
        let offsets: &mut [f64] = bytemuck::cast_slice_mut(offsets);
        let codes: &mut [u16] = bytemuck::cast_slice_mut(codes);
        let input_row = |row: usize| &input[row * self.width..][..self.width];

        let grid = Grid::new(codes, depth, rows.clone(), [GRAIN.div_ceil(depth), depth]);
        context.crew.run([grid], context.locals, |mut block, _| {
            for row in block.rows.clone() {
                stage_row(cpu, input_row(row), zero, block.row(row));
            }
        });
        if self
            .projections
            .iter()
            .any(|p| p.layout.packing == Packing::Words)
        {
            for row in rows.clone() {
                offsets[row] = -128.0 * row_steps(cpu, input_row(row), zero);
            }
        }

        let block = self.block(rows.len(), context.crew.threads());
        let mut projections = self.projections.iter();
        let grids = outputs.map(|out| match projections.next() {
            Some(projection) => Grid::new(out, projection.layout.channels, rows.clone(), block),
            None => Grid::flat(out, 0..0, 1),
        });
        let staged = Staged {
            cpu,
            codes,
            offsets,
        };
        context.crew.run(grids, context.locals, |block, local| {
            let layout = &self.projections[block.grid].layout;
            let panels = &weights[block.grid][block.columns.start / PANEL * layout.stride..];
            self.projections[block.grid].run(staged, panels, block, local);
        });
    }

    /// The rows and columns that a thread takes at a time.
    fn block(&self, rows: usize, threads: usize) -> [usize; 2] {
        if rows == 1 {
            let panels = STREAMED_BYTES / self.projections[0].layout.stride;
            return [1, PANEL * panels.clamp(1, TILE_PANELS)];
        }
        // With rows of its own, a thread finds them in its cache from one operator to the next.
        if rows >= threads * BAND_ROWS {
            return [rows.div_ceil(threads), TILE_COLUMNS];
        }
        // Wide blocks use the registers best, unless they leave a thread waiting for the last one.
        let cost = |&panels: &usize| {
            let blocks = self
                .projections
                .iter()
                .map(|p| p.layout.panels().div_ceil(panels));
            blocks.sum::<usize>().div_ceil(threads) * (8 * panels + 1)
        };
        let panels = (2..=TILE_PANELS).rev().min_by_key(cost);
        [rows, PANEL * panels.unwrap_or(1)]
    }
}

impl Projection {
    pub fn new(layout: Layout, from: Encoding, to: Encoding) -> Self {
        let scaling = Scaling {
            zero: from.zero,
            coarse: from.is_wide() && layout.packing != Packing::Words,
            factor: to_f32(to.per_step(from.scale)),
            to,
        };
        Self { layout, scaling }
    }

    /// Computes `block` from the panels at the start of `weights`.
    fn run(&self, staged: Staged, weights: &[u8], mut block: Block<u16>, local: &mut Local) {
        let (
            cpu,
            Layout {
                depth,
                stride,
                header,
                packing,
                ..
            },
        ) = (staged.cpu, self.layout);
        let (rows, count) = (block.rows.clone(), block.columns.len().div_ceil(PANEL));
        let (own, following) = weights.split_at(count * stride);
        let codes = &staged.codes[rows.start * depth..rows.end * depth];

        let terms = &mut local.terms;
        for (panel, terms) in own.chunks_exact(stride).zip(&mut *terms) {
            let (sums, scales) = Layout::sums_and_scales(panel);
            self.scaling.terms(cpu, sums, scales, terms);
        }

        let mut panels = BytePanels {
            lines: &own[header..],
            stride,
            count,
            depth,
            streamed: rows.len() == 1,
        };
        if panels.streamed {
            prefetch_to_write(block.row(rows.start));
            // The kernels prefetch only ahead of lines, which leaves a gap for each header.
            for panel in following.chunks_exact(stride).take(count) {
                prefetch(&panel[..header]);
            }
        }
        if let Packing::Nibbles { block: size } = packing {
            let nibbles = own
                .chunks_exact(stride)
                .map(|panel| self.layout.nibbles(panel, size));
            if panels.streamed {
                let sums = &mut local.product.high[0];
                for (slot, panel) in nibbles.enumerate() {
                    let gap = weights
                        .get(slot * stride + PREFETCH_DISTANCE..)
                        .unwrap_or(&[]);
                    prefetch(&gap[..header.min(gap.len())]);
                    cpu.dot_nibbles(codes, panel, sums, slot);
                }
                let out = block.row(rows.start);
                return self.scaling.finish(cpu, (sums, None), terms, 0.0, out);
            }
            let expanded = local.panels[0].get_mut(count * depth * PANEL);
            for (panel, bytes) in nibbles.zip(expanded.chunks_exact_mut(depth * PANEL)) {
                cpu.expand(panel, bytes);
            }
            (panels.lines, panels.stride) = (expanded, depth * PANEL);
        }

        // The next block's weights arrive from memory, a part with each tile, while this one runs.
        let following = &following[..if panels.streamed {
            0
        } else {
            following.len().min(own.len())
        }];
        let part = following.len().div_ceil(rows.len().div_ceil(TILE_ROWS));
        let mut following = following.chunks(part.max(1).next_multiple_of(LINE));
        let low_plane = (packing == Packing::Words).then_some(depth * PANEL);
        for (first, tile) in rows
            .clone()
            .step_by(TILE_ROWS)
            .zip(codes.chunks(TILE_ROWS * depth))
        {
            prefetch(following.next().unwrap_or(&[]));
            let tile_rows = first..rows.end.min(first + TILE_ROWS);
            tile_rows
                .clone()
                .for_each(|row| prefetch_to_write(block.row(row)));
            local.product.compute(cpu, tile, panels, low_plane);
            for row in tile_rows {
                let offset = low_plane.map_or(0.0, |_| staged.offsets[row]);
                let sums = local.product.row(row - first);
                self.scaling
                    .finish(cpu, sums, terms, offset, block.row(row));
            }
        }
    }
}
