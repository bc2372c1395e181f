//! The steps that all matrix products share.
//!
//! With `b` a panel's value, `b0` its zero point and `a0` the row's, the wanted sum is
//! `Σ(a - a0)(b - b0) = Σ(a - bias) b - (a0 - bias) Σb - b0 Σ(a - a0)`: the kernels' dot product,
//! less an offset for the column and one for the row. All three are exact.

use std::ops::Range;

use super::Needs;
use crate::aligned::Aligned;
use crate::code::{Code, Encoding};
use crate::simd::dot::{BytePanels, DEPTH_STEP, PANEL, Sums, TILE_COLUMNS, TILE_ROWS, Tile};
use crate::simd::lanes::{self, ColumnTerms};
use crate::simd::{Cpu, Strided};

/// `Σ(a - a0)` over a row that is not yet staged.
pub fn row_steps(cpu: Cpu, row: &[u16], zero: u16) -> f64 {
    f64::from(lanes::sum(cpu, row)) - row.len() as f64 * f64::from(zero)
}

/// Stages `row`, padded with its zero point to the length of `staged`.
pub fn stage_row(cpu: Cpu, row: &[u16], zero: u16, staged: &mut [u16]) {
    pad(row, zero, staged);
    cpu.stage(staged);
}

fn pad(row: &[u16], zero: u16, padded: &mut [u16]) {
    let (codes, padding) = padded.split_at_mut(row.len());
    codes.copy_from_slice(row);
    padding.fill(zero);
}

/// The dot products of some rows with up to [`TILE_COLUMNS`] columns of 8 or 16 bits.
#[derive(Clone, Copy)]
pub struct Product {
    pub high: Tile,
    low: Tile,
    wide: bool,
}

impl Product {
    pub const ZERO: Product = Product {
        high: [Sums::ZERO; TILE_ROWS],
        low: [Sums::ZERO; TILE_ROWS],
        wide: false,
    };

    /// For 16-bit columns, `low_plane` says how far behind `panels` their low bytes lie.
    pub fn compute(
        &mut self,
        cpu: Cpu,
        rows: &[u16],
        panels: BytePanels,
        low_plane: Option<usize>,
    ) {
        cpu.dot_bytes(rows, panels, &mut self.high);
        self.wide = low_plane.is_some();
        if let Some(offset) = low_plane {
            let lines = &panels.lines[offset..];
            cpu.dot_bytes(rows, BytePanels { lines, ..panels }, &mut self.low);
        }
    }

    fn total(&self, row: usize, column: usize) -> f64 {
        match self.high[row].total(column) {
            high if self.wide => high * 256.0 + self.low[row].total(column),
            total => total,
        }
    }

    pub fn finish(
        &self,
        cpu: Cpu,
        row: usize,
        terms: &ColumnTerms,
        row_offset: f64,
        to: Encoding,
        out: &mut [u16],
    ) {
        if self.wide {
            lanes::finish_wide(
                cpu,
                [&self.high[row], &self.low[row]],
                terms,
                row_offset,
                to,
                out,
            );
        } else {
            lanes::finish(cpu, &self.high[row], terms, row_offset, to, out);
        }
    }
}

/// The encodings of a product of two activations.
#[derive(Clone, Copy, Debug)]
pub struct Factors {
    pub left: Encoding,
    pub right: Encoding,
    pub to: Encoding,
}

impl Factors {
    pub fn is_wide(&self) -> bool {
        self.right.max > u8::MAX.into()
    }

    /// Pads and stages a row of the left operand, and returns its offset.
    pub fn copy_and_stage(&self, cpu: Cpu, row: &[u16], staged: &mut [u16]) -> f64 {
        pad(row, self.left.zero, staged);
        self.stage(cpu, staged)
    }

    /// Stages a padded row of the left operand in place, and returns its offset.
    pub fn stage(&self, cpu: Cpu, row: &mut [u16]) -> f64 {
        let middle = if self.is_wide() { 0x8080 } else { 0x80 };
        let offset = match i32::from(self.right.zero) - middle {
            0 => 0.0,
            zero => f64::from(zero) * row_steps(cpu, row, self.left.zero),
        };
        cpu.stage(row);
        offset
    }
}

/// A right operand that is an activation, laid out in scratch memory: each 64 columns' terms, then
/// the panels, then for 16 bits the panels of the low bytes.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub factors: Factors,
    /// Rows, padded to [`DEPTH_STEP`].
    pub depth: usize,
    panels: usize,
}

impl Operand {
    pub fn new(factors: Factors, rows: usize, columns: usize) -> Self {
        Operand {
            factors,
            depth: rows.max(1).next_multiple_of(DEPTH_STEP),
            panels: columns.div_ceil(PANEL),
        }
    }

    /// What this operand needs when it is kept in `panels[slot]`.
    pub fn needs(&self, slot: usize) -> Needs {
        let mut needs = Needs {
            staged: TILE_ROWS * self.depth * size_of::<u16>(),
            ..Needs::default()
        };
        needs.panels[slot] = self.bytes();
        needs
    }

    fn terms_bytes(&self) -> usize {
        (self.panels * PANEL).div_ceil(TILE_COLUMNS) * size_of::<ColumnTerms>()
    }

    fn stride(&self) -> usize {
        self.depth * PANEL
    }

    fn low_plane(&self) -> Option<usize> {
        self.factors.is_wide().then(|| self.panels * self.stride())
    }

    fn bytes(&self) -> usize {
        self.terms_bytes() + self.panels * self.stride() + self.low_plane().unwrap_or(0)
    }

    /// Puts `source` at `row`, a multiple of 4, and `column`, a multiple of [`PANEL`].
    pub fn place<T: Code>(
        &self,
        cpu: Cpu,
        source: Strided<T>,
        [row, column]: [usize; 2],
        memory: &mut Aligned,
    ) {
        if source.rows == 0 || source.columns == 0 {
            return;
        }
        let start = self.terms_bytes() + column / PANEL * self.stride() + row * PANEL;
        let panels = &mut memory.get_mut(self.bytes())[start..];
        cpu.interleave(source, size_of::<T>() as u32 - 1, panels, self.stride());
        if let Some(offset) = self.low_plane() {
            cpu.interleave(source, 0, &mut panels[offset..], self.stride());
        }
    }

    fn tile_panels<'a>(&self, panels: &'a [u8], columns: Range<usize>) -> BytePanels<'a> {
        BytePanels {
            lines: &panels[columns.start / PANEL * self.stride()..],
            stride: self.stride(),
            count: columns.len().div_ceil(PANEL),
            depth: self.depth,
            streamed: false,
        }
    }

    /// Works out the columns' terms, once all values are in place. What was not placed is
    /// arbitrary, which does no harm where the rows hold their zero point.
    pub fn seal(
        &self,
        cpu: Cpu,
        memory: &mut Aligned,
        staged: &mut Aligned,
        product: &mut Product,
    ) {
        let Factors { left, right, to } = self.factors;
        let factor = to.per_step(f64::from(left.scale) * f64::from(right.scale));
        let zeros = staged.get_mut(self.depth);
        stage_row(cpu, &[], left.zero, zeros);
        let (terms, panels) = memory
            .get_mut::<u8>(self.bytes())
            .split_at_mut(self.terms_bytes());
        let terms: &mut [ColumnTerms] = bytemuck::cast_slice_mut(terms);
        for (columns, terms) in tiles(self.panels * PANEL).zip(terms) {
            terms.factors.fill(factor);
            if left.zero == cpu.bias() {
                terms.offsets.fill(0.0);
                continue;
            }
            product.compute(
                cpu,
                zeros,
                self.tile_panels(panels, columns),
                self.low_plane(),
            );
            terms.offsets = std::array::from_fn(|column| product.total(0, column));
        }
    }

    /// Multiplies staged rows, which have these offsets, with the first `columns` columns.
    /// Row `i` of the result goes to `out[i * stride..]`.
    pub fn multiply(
        &self,
        cpu: Cpu,
        memory: &Aligned,
        (rows, offsets): (&[u16], &[f64]),
        product: &mut Product,
        columns: usize,
        (out, stride): (&mut [u16], usize),
    ) {
        let (terms, panels) = memory.get::<u8>(self.bytes()).split_at(self.terms_bytes());
        let terms: &[ColumnTerms] = bytemuck::cast_slice(terms);
        for (columns, terms) in tiles(columns).zip(terms) {
            product.compute(
                cpu,
                rows,
                self.tile_panels(panels, columns.clone()),
                self.low_plane(),
            );
            for (row, &offset) in offsets.iter().enumerate() {
                let out = &mut out[row * stride..][columns.clone()];
                product.finish(cpu, row, terms, offset, self.factors.to, out);
            }
        }
    }
}

fn tiles(columns: usize) -> impl Iterator<Item = Range<usize>> {
    (0..columns)
        .step_by(TILE_COLUMNS)
        .map(move |start| start..columns.min(start + TILE_COLUMNS))
}
