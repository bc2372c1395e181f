//! The steps that all matrix products share.
//!
//! Where the columns have a zero point `b0` of their own, each sum also loses `b0 Σ(a - a0)`: the
//! row's *offset*.

use std::ops::Range;

use super::Needs;
use crate::Aligned;
use crate::code::{Code, Encoding, to_f32};
use crate::simd::dot::{
    BytePanels, DEPTH_STEP, LINE, PANEL, Sums, TILE_COLUMNS, TILE_PANELS, TILE_ROWS, Tile,
};
use crate::simd::finish::{Scaling, Target, Terms};
use crate::simd::{Cpu, Strided, lanes};

/// `Σ(a - a0)` over a row that is not yet staged.
pub fn row_steps(cpu: Cpu, row: &[u16], zero: u16) -> f64 {
    f64::from(lanes::sum(cpu, row)) - row.len() as f64 * f64::from(zero)
}

/// Stages `row`, padded with `padding` to the length of `staged`.
pub fn stage_row(cpu: Cpu, row: &[u16], padding: u16, staged: &mut [u16]) {
    let (codes, rest) = staged.split_at_mut(row.len());
    codes.copy_from_slice(row);
    rest.fill(padding);
    cpu.stage(staged);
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

    /// For a row of ones, whose sums are small.
    fn total(&self, row: usize, column: usize) -> i32 {
        let total = |sums: &Sums| (sums.high[column] << 8).wrapping_add(sums.low[column]);
        match total(&self.high[row]) {
            high if self.wide => (high << 8).wrapping_add(total(&self.low[row])),
            total => total,
        }
    }

    /// The sums, as [`Scaling::finish`] takes them.
    pub fn sums(&self) -> (&Tile, Option<&Tile>) {
        (&self.high, self.wide.then_some(&self.low))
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
    /// The zero point of the columns' values, which are their codes less 128 in each byte.
    fn column_zero(&self) -> i32 {
        i32::from(self.right.zero) - if self.right.is_wide() { 0x8080 } else { 0x80 }
    }

    fn scaling(&self) -> Scaling {
        let Factors { left, right, to } = *self;
        Scaling {
            zero: left.zero,
            coarse: left.is_wide() && !right.is_wide() && self.column_zero() == 0,
            dropped_bits: 0,
            factor: to_f32(to.per_step(f64::from(left.scale) * f64::from(right.scale))),
            to,
        }
    }

    /// The offset of a row whose zero point is 0, from the sum of its codes.
    pub fn offset_of_sum(&self, sum: u32) -> f64 {
        f64::from(self.column_zero()) * f64::from(sum)
    }

    /// Stages as many `rows` of the left operand as there are `offsets`, and works those out.
    /// Rows are padded so that they ignore the panels' own padding.
    pub fn stage_rows(&self, cpu: Cpu, rows: &[u16], staged: &mut [u16], offsets: &mut [f64]) {
        let [width, depth] = [rows.len(), staged.len()].map(|len| len / offsets.len());
        if width == depth {
            stage_row(cpu, rows, cpu.bias(), staged);
        }
        let zero = self.column_zero();
        for (index, offset) in offsets.iter_mut().enumerate() {
            let row = &rows[index * width..][..width];
            if width < depth {
                stage_row(cpu, row, cpu.bias(), &mut staged[index * depth..][..depth]);
            }
            *offset = match zero {
                0 => 0.0,
                _ => f64::from(zero) * row_steps(cpu, row, self.left.zero),
            };
        }
    }
}

/// A right operand that is an activation, laid out in scratch memory: each panel's terms, then
/// the panels, then for 16 bits the panels of the low bytes.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    scaling: Scaling,
    wide: bool,
    rows: usize,
    /// Rows, padded to [`DEPTH_STEP`].
    pub depth: usize,
    panels: usize,
}

impl Operand {
    pub fn new(factors: Factors, rows: usize, columns: usize) -> Self {
        Operand {
            scaling: factors.scaling(),
            wide: factors.right.is_wide(),
            rows,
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
        self.panels * size_of::<Terms>()
    }

    /// The spare line keeps panels from competing for the same cache sets.
    fn stride(&self) -> usize {
        self.depth * PANEL + LINE
    }

    fn low_plane(&self) -> Option<usize> {
        self.wide.then(|| self.panels * self.stride())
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
            widened: false,
        }
    }

    /// Works out the columns' terms, once all values are in place.
    pub fn seal(
        &self,
        cpu: Cpu,
        memory: &mut Aligned,
        staged: &mut Aligned,
        product: &mut Product,
    ) {
        let ones = self.scaling.needs_sums(cpu).then(|| {
            let ones = staged.get_mut(self.depth);
            ones.fill(cpu.bias());
            ones[..self.rows].fill(cpu.bias() + 1);
            cpu.stage(ones);
            &*ones
        });
        let (terms, panels) = memory
            .get_mut::<u8>(self.bytes())
            .split_at_mut(self.terms_bytes());
        let terms = bytemuck::cast_slice_mut(terms).chunks_mut(TILE_PANELS);
        for (columns, terms) in tiles(self.panels * PANEL).zip(terms) {
            let mut sums = [0; TILE_COLUMNS];
            if let Some(ones) = ones {
                let panels = self.tile_panels(panels, columns);
                product.compute(cpu, ones, panels, self.low_plane());
                sums = std::array::from_fn(|column| product.total(0, column));
            }
            for (sums, terms) in sums.as_chunks().0.iter().zip(terms) {
                self.scaling.terms(cpu, sums, &[1.0; PANEL], terms);
            }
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
        let terms = bytemuck::cast_slice(terms).chunks(TILE_PANELS);
        for (columns, terms) in tiles(columns).zip(terms) {
            let panels = self.tile_panels(panels, columns.clone());
            let mut out = out.chunks_mut(stride).map(|row| &mut row[columns.clone()]);
            let rows = rows.chunks(TILE_ROWS * self.depth);
            for (rows, offsets) in rows.zip(offsets.chunks(TILE_ROWS)) {
                product.compute(cpu, rows, panels, self.low_plane());
                let mut out = [(); TILE_ROWS].map(|()| out.next().unwrap_or_default());
                let target = Target {
                    rows: &mut out[..offsets.len()],
                    bias: None,
                };
                self.scaling
                    .finish(cpu, product.sums(), terms, offsets, target);
            }
        }
    }
}

fn tiles(columns: usize) -> impl Iterator<Item = Range<usize>> {
    (0..columns)
        .step_by(TILE_COLUMNS)
        .map(move |start| start..columns.min(start + TILE_COLUMNS))
}
