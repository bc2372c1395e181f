//! Packs weights when a delegate is loaded, and gives the file's pages back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use ptero_cpu::pool::Grid;
use ptero_cpu::{Cpu, Processor};
use ptero_runtime::Bytes;

use super::slab::Slabs;
use super::{BLOCK, Block, Columns, GroupScales, Layout, Matrix, PANEL, kernel};
use crate::Error;
use crate::graph::Bits;

/// 1 as a `bf16`.
const ONE: u16 = 0x3F80;

/// Quantized weights as the file has them: a row of `depth` for each of the result's `columns`.
pub struct Source {
    pub bits: Bits,
    pub columns: usize,
    pub depth: usize,
    /// The depths that share a scale, a multiple of [`BLOCK`]. `None` if all of a row do.
    pub group: Option<usize>,
    pub codes: Bytes,
    pub scales: Bytes,
    /// Whether the scales are `bf16`, and not `f32`.
    pub is_bf16: bool,
}

impl Source {
    fn float_scale(&self, index: usize) -> f32 {
        f32::from_le_bytes(self.scales.as_chunks().0[index])
    }

    fn group_scale(&self, index: usize) -> u16 {
        match self.is_bf16 {
            true => u16::from_le_bytes(self.scales.as_chunks().0[index]),
            // ExecuTorch's own rounding of them, which is not quite to the nearest.
            false => ((self.float_scale(index) * 1.003_891).to_bits() >> 16) as u16,
        }
    }
}

/// A source's bits, sizes and addresses.
type Key = (Bits, Option<usize>, [usize; 5]);

/// Packs each matrix once, however many delegates use it.
pub struct Packer {
    processor: Processor,
    packed: Mutex<Packed>,
}

#[derive(Default)]
struct Packed {
    known: HashMap<Key, Weak<Matrix>>,
    latest: Weak<Matrix>,
    slabs: Slabs,
}

impl Packer {
    pub fn new(processor: Processor) -> Self {
        Self {
            processor,
            packed: Mutex::default(),
        }
    }

    pub fn pack(&self, source: Source) -> Result<Arc<Matrix>, Error> {
        let Source {
            bits,
            columns,
            depth,
            group,
            ref codes,
            ref scales,
            ..
        } = source;
        let numbers = [
            columns,
            depth,
            codes.as_ptr().addr(),
            scales.as_ptr().addr(),
            scales.len(),
        ];
        let key = (bits, group, numbers);
        let mut packed = self.packed.lock().unwrap_or_else(PoisonError::into_inner);
        let Packed {
            known,
            latest,
            slabs,
        } = &mut *packed;
        if let Some(matrix) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(matrix);
        }
        if known.len() == known.capacity() {
            known.retain(|_, matrix| matrix.strong_count() > 0);
        }
        let layout = Layout {
            bits,
            columns,
            depth,
            blocks: depth.div_ceil(BLOCK),
            groups: depth / group.unwrap_or(depth),
        };
        let ones = (0..layout.blocks).map(|block| {
            Block::new(
                bits,
                std::array::from_fn(|at| i8::from(block * BLOCK + at < depth)),
            )
        });
        let ones: Vec<_> = ones.collect();
        let mut panels = slabs.take(layout.len())?;
        let len = layout.panel_bytes();
        let grid = Grid::new(&mut panels[..], len, 0..columns.div_ceil(PANEL), [1, len]);
        self.processor.pool().crew().for_each(grid, |mut part| {
            let panel = part.rows.start;
            pack_panel(
                self.processor.cpu(),
                &source,
                &layout,
                panel * PANEL,
                &ones,
                part.row(panel),
            );
        });
        codes.release_pages();
        scales.release_pages();
        let matrix = Arc::new(Matrix {
            layout,
            panels,
            next: OnceLock::new(),
            _source: source,
        });
        known.insert(key, Arc::downgrade(&matrix));
        if let Some(previous) = std::mem::replace(latest, Arc::downgrade(&matrix)).upgrade() {
            previous.next.get_or_init(|| latest.clone());
        }
        Ok(matrix)
    }
}

fn pack_panel(
    cpu: Cpu,
    source: &Source,
    layout: &Layout,
    first: usize,
    ones: &[Block],
    panel: &mut [u8],
) {
    let (weights, rest) = panel.split_at_mut(layout.columns_start());
    let (lines, scales) = weights.split_at_mut(layout.line_bytes());
    let lines: &mut [[[u8; 4]; PANEL]] = bytemuck::cast_slice_mut(lines);
    let scales: &mut [GroupScales] = bytemuck::cast_slice_mut(scales);
    let columns: &mut Columns = bytemuck::from_bytes_mut(rest);
    let row_bytes = source.bits.row_bytes(source.depth);
    let rows = source.codes[first * row_bytes..].chunks_exact(row_bytes);
    for (column, row) in rows.take(PANEL).enumerate() {
        let (words, rest) = row.as_chunks();
        for (line, word) in lines.iter_mut().zip(words) {
            line[column] = *word;
        }
        if !rest.is_empty() {
            lines[words.len()][column][..rest.len()].copy_from_slice(rest);
        }
        if source.group.is_some() {
            for (group, scales) in scales[..layout.groups].iter_mut().enumerate() {
                scales[column] = source.group_scale((first + column) * layout.groups + group);
            }
            columns.scales[column] = 1.0;
        } else {
            scales[0][column] = ONE;
            columns.scales[column] = source.float_scale(first + column);
        }
    }
    let sums = std::slice::from_mut(&mut columns.sums);
    kernel::multiply(cpu, layout.panel(weights), ones, ones.len(), sums);
}
