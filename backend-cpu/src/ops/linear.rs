//! Rows of activations times packed weights.

use std::ops::Range;

use super::product::{row_steps, stage_row};
use super::{Context, GRAIN, Local, Needs};
use crate::code::{Encoding, to_f32};
use crate::pool::{Block, Grid};
use crate::simd::Cpu;
use crate::simd::dot::{BytePanels, DEPTH_STEP, LINE, PANEL, TILE_COLUMNS, TILE_PANELS, TILE_ROWS};
use crate::simd::finish::{Bias, LATTICE_BITS, Scaling, Target, Terms};
use crate::simd::lanes::Term;
use crate::simd::lattice::GroupSums;
use crate::simd::nibble_row::{NibbleRow, Starts};
use crate::simd::prefetch::{PREFETCH_DISTANCE, prefetch, prefetch_line, prefetch_to_write};
use crate::weights::{Layout, Packing};

/// The most weights that one [`Linear`] applies.
pub const MAX_PROJECTIONS: usize = 3;

/// The weights that a thread takes at a time for a single row: about a microsecond of reading.
const STREAMED_BYTES: usize = 32 << 10;
/// The fewest rows for which it pays that each thread reads all the weights.
const BAND_ROWS: usize = 30;
/// The fewest for which it pays to widen the weights first.
const WIDENING_ROWS: usize = 12;

/// One weight, and the scaling of its product.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    layout: Layout,
    scaling: Scaling,
    /// If a bias is added to the product: the terms of both, and the sum's encoding.
    pub addition: Option<([Term<f32>; 2], Encoding)>,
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

/// What the kernels for nibbles read of a single row.
#[derive(Clone, Copy, Default)]
struct Streamed<'a> {
    nibbles: Option<NibbleRow<'a>>,
    groups: Option<GroupSums<'a>>,
}

impl Linear {
    fn depth(&self) -> usize {
        self.width.next_multiple_of(DEPTH_STEP)
    }

    fn offsets_bytes(&self) -> usize {
        (self.rows * size_of::<f64>()).next_multiple_of(LINE)
    }

    fn nibble_rows_bytes(&self) -> usize {
        let room: usize = self.projections.iter().map(Projection::room).sum();
        (room * size_of::<Starts>()).next_multiple_of(LINE)
    }

    pub fn needs(&self) -> Needs {
        Needs {
            shared: self.offsets_bytes()
                + self.nibble_rows_bytes()
                + self.rows * self.depth() * size_of::<u16>(),
            panels: [1, 2 * usize::from(self.rows >= WIDENING_ROWS)]
                .map(|size| size * self.depth() * TILE_COLUMNS),
            ..Needs::default()
        }
    }

    /// Computes `rows` of each projection. Spare weights, biases and outputs are empty.
    pub fn run(
        &self,
        context: &mut Context,
        input: &[u16],
        weights: [&[u8]; MAX_PROJECTIONS],
        biases: [&[u16]; MAX_PROJECTIONS],
        outputs: [&mut [u16]; MAX_PROJECTIONS],
        rows: Range<usize>,
    ) {
        let (cpu, depth, zero) = (context.cpu, self.depth(), self.from.zero);
        let shared = context.shared.get_mut::<u8>(self.needs().shared);
        let (offsets, rest) = shared.split_at_mut(self.offsets_bytes());
        let (room, codes) = rest.split_at_mut(self.nibble_rows_bytes());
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

        let streams = rows.len() == 1 && biases.iter().all(|bias| bias.is_empty());
        let nibble_rows = streams.then(|| {
            let row = &codes[rows.start * depth..][..depth];
            self.nibble_rows(
                cpu,
                [input_row(rows.start), row],
                bytemuck::cast_slice_mut(room),
            )
        });
        let block = match streams {
            true => [
                1,
                PANEL * (STREAMED_BYTES / self.projections[0].layout.stride).max(1),
            ],
            false => self.block(rows.len(), context.crew.threads()),
        };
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
        context
            .crew
            .run(grids, context.locals, move |block, local| {
                let projection = &self.projections[block.grid];
                let panels =
                    &weights[block.grid][block.columns.start / PANEL * projection.layout.stride..];
                match nibble_rows {
                    Some(rows) => projection.stream(staged, rows[block.grid], panels, block, local),
                    None => projection.run(staged, panels, biases[block.grid], block, local),
                }
            });
    }

    /// A single row, as it came and staged, for each projection.
    fn nibble_rows<'a>(
        &self,
        cpu: Cpu,
        [input, row]: [&'a [u16]; 2],
        mut room: &'a mut [Starts],
    ) -> [Streamed<'a>; MAX_PROJECTIONS] {
        let mut found = [Streamed::default(); MAX_PROJECTIONS];
        for (index, projection) in self.projections.iter().enumerate() {
            let own = room.split_off_mut(..projection.room()).unwrap_or_default();
            let (for_nibbles, for_groups) = own.split_at_mut(NibbleRow::room(row.len()));
            let earlier = || self.projections[..index].iter().zip(found);
            let nibbles = projection.nibble_block().and_then(|block| {
                let alike = earlier().find(|it| it.0.nibble_block() == Some(block));
                let known = alike.and_then(|it| it.1.nibbles);
                known.or_else(|| Some(cpu.nibble_row(row, block / DEPTH_STEP, for_nibbles)))
            });
            let groups = match projection.layout.packing {
                packing @ Packing::Lattice(lattice) => {
                    let alike = earlier().find(|it| it.0.layout.packing == packing);
                    let known = alike.and_then(|it| it.1.groups);
                    known.or_else(|| Some(cpu.group_sums(lattice, input, for_groups)))
                }
                Packing::Nibbles { .. } | Packing::Bytes | Packing::Words => None,
            };
            found[index] = Streamed { nibbles, groups };
        }
        found
    }

    /// The rows and columns that a thread takes at a time.
    fn block(&self, rows: usize, threads: usize) -> [usize; 2] {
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
            dropped_bits: match layout.packing {
                Packing::Lattice(_) => LATTICE_BITS,
                Packing::Nibbles { .. } | Packing::Bytes | Packing::Words => 0,
            },
            factor: to_f32(to.per_step(from.scale)),
            to,
        };
        Self {
            layout,
            scaling,
            addition: None,
        }
    }

    /// The inputs that share a multiplier, if the weight has nibbles.
    fn nibble_block(&self) -> Option<usize> {
        match self.layout.packing {
            Packing::Nibbles { block } => Some(block),
            Packing::Lattice(_) => Some(self.layout.depth),
            Packing::Bytes | Packing::Words => None,
        }
    }

    /// The scratch memory of its [`Streamed`], in elements.
    fn room(&self) -> usize {
        let depth = self.layout.depth;
        match self.layout.packing {
            Packing::Lattice(lattice) => NibbleRow::room(depth) + GroupSums::room(lattice, depth),
            Packing::Nibbles { .. } | Packing::Bytes | Packing::Words => NibbleRow::room(depth),
        }
    }

    /// For 16-bit weights, how far behind a panel's high bytes its low bytes lie.
    fn low_plane(&self) -> Option<usize> {
        (self.layout.packing == Packing::Words).then_some(self.layout.depth * PANEL)
    }

    fn byte_panels<'a>(&self, panels: &'a [u8], count: usize, streamed: bool) -> BytePanels<'a> {
        BytePanels {
            lines: &panels[self.layout.header..],
            stride: self.layout.stride,
            count,
            depth: self.layout.depth,
            streamed,
            widened: false,
        }
    }

    fn terms(&self, cpu: Cpu, panel: &[u8], terms: &mut Terms) {
        let (sums, scales) = Layout::sums_and_scales(panel);
        self.scaling.terms(cpu, sums, scales, terms);
        if let Some(nibble_sums) = self.layout.nibble_sums(panel) {
            self.scaling.lattice_terms(cpu, nibble_sums, terms);
        }
    }

    /// The offsets of up to [`TILE_ROWS`] rows.
    fn offsets<'a>(&self, staged: Staged<'a>, rows: Range<usize>) -> &'a [f64] {
        match self.low_plane() {
            Some(_) => &staged.offsets[rows],
            None => &[0.0; TILE_ROWS],
        }
    }

    /// Computes a block of one row from the panels at the start of `weights`. Memory sets the pace.
    fn stream(
        &self,
        staged: Staged,
        Streamed { nibbles, groups }: Streamed,
        weights: &[u8],
        mut block: Block<u16>,
        local: &mut Local,
    ) {
        let (cpu, layout, row) = (staged.cpu, &self.layout, block.rows.start);
        let codes = &staged.codes[row * layout.depth..][..layout.depth];
        let out = block.row(row);
        let own = &weights[..out.len().div_ceil(PANEL) * layout.stride];
        prefetch_to_write(out);
        if local.stream_end != own.as_ptr().addr() {
            prefetch(&own[..PREFETCH_DISTANCE.min(own.len())]);
        }
        local.stream_end = own.as_ptr_range().end.addr();

        let (product, terms) = (&mut local.product, &mut local.terms);
        let offsets = self.offsets(staged, row..row + 1);
        // The kernels for bytes would read several panels side by side, and outrun their prefetching.
        let count = if nibbles.is_some() { TILE_PANELS } else { 1 };
        let tiles = own.chunks(count * layout.stride);
        for (panels, out) in tiles.zip(out.chunks_mut(count * PANEL)) {
            for (slot, panel) in panels.chunks(layout.stride).enumerate() {
                // The kernels prefetch only ahead of lines, which would leave a gap for each header.
                for at in (0..layout.header).step_by(LINE) {
                    prefetch_line(panel.as_ptr().wrapping_add(at + PREFETCH_DISTANCE));
                }
                self.terms(cpu, panel, &mut terms[slot]);
                let [sums, spare, ..] = &mut product.high;
                match (layout.packing, nibbles, groups) {
                    (Packing::Nibbles { block }, Some(row), _) => {
                        cpu.dot_nibbles(row, layout.nibbles(panel, block), sums, slot);
                    }
                    (Packing::Lattice(lattice), Some(row), Some(groups)) => {
                        let panel = layout.lattice(panel, lattice);
                        cpu.dot_lattice((row, groups), panel, [sums, spare], slot);
                    }
                    _ => {}
                }
            }
            let sums = if nibbles.is_some() {
                (&product.high, None)
            } else {
                let panels = self.byte_panels(panels, 1, true);
                product.compute(cpu, codes, panels, self.low_plane());
                product.sums()
            };
            let target = Target {
                rows: &mut [out],
                bias: None,
            };
            self.scaling.finish(cpu, sums, terms, offsets, target);
        }
    }

    /// Computes a block of several rows from the panels at the start of `weights`.
    fn run(
        &self,
        staged: Staged,
        weights: &[u8],
        bias: &[u16],
        mut block: Block<u16>,
        local: &mut Local,
    ) {
        let (cpu, Layout { depth, stride, .. }) = (staged.cpu, self.layout);
        let (rows, count) = (block.rows.clone(), block.columns.len().div_ceil(PANEL));
        let (own, following) = weights.split_at(count * stride);
        for (panel, terms) in own.chunks_exact(stride).zip(&mut local.terms) {
            self.terms(cpu, panel, terms);
        }
        let mut panels = self.byte_panels(own, count, false);
        let [for_bytes, for_words] = &mut local.panels;
        if let Some(block) = self.nibble_block() {
            let expanded = for_bytes.get_mut(count * depth * PANEL);
            for (panel, bytes) in own
                .chunks_exact(stride)
                .zip(expanded.chunks_exact_mut(depth * PANEL))
            {
                match self.layout.packing {
                    Packing::Lattice(it) => {
                        cpu.expand_lattice(self.layout.lattice(panel, it), bytes)
                    }
                    _ => cpu.expand(self.layout.nibbles(panel, block), bytes),
                }
            }
            (panels.lines, panels.stride) = (expanded, depth * PANEL);
        }
        if rows.len() >= WIDENING_ROWS && self.low_plane().is_none() {
            panels = cpu.widen(panels, for_words.get_mut(2 * count * depth * PANEL));
        }

        let bias =
            (self.addition).map(|(terms, to)| Bias::new(&bias[block.columns.clone()], terms, to));

        // The next block's weights arrive from memory, a part with each tile, while this one runs.
        let following = &following[..following.len().min(own.len())];
        let part = following.len().div_ceil(rows.len().div_ceil(TILE_ROWS));
        let mut following = following.chunks(part.max(1).next_multiple_of(LINE));
        for first in rows.clone().step_by(TILE_ROWS) {
            let tile = first..rows.end.min(first + TILE_ROWS);
            prefetch(following.next().unwrap_or(&[]));
            let mut out = block.rows_from::<TILE_ROWS>(first);
            let out = &mut out[..tile.len()];
            out.iter().for_each(|row| prefetch_to_write(row));
            let codes = &staged.codes[tile.start * depth..tile.end * depth];
            local.product.compute(cpu, codes, panels, self.low_plane());
            let target = Target {
                rows: out,
                bias: bias.as_ref(),
            };
            let (sums, offsets) = (local.product.sums(), self.offsets(staged, tile));
            self.scaling
                .finish(cpu, sums, &local.terms, offsets, target);
        }
    }
}
