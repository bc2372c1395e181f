//! Turns dot products into output codes.
//!
//! With `a` a row's codes, `a0` their zero point and `b` a column's values, the kernels give
//! `Σ(a - bias) b`, and `Σ(a - a0) b` is wanted. The difference depends only on the column.
//!
//! The NPU does not reach that sum exactly when `a` has 16 bits and `b` at most 8. It counts in
//! units of 256, and has `⌊Σab / 256⌋ + ⌊(127 - a0 Σb) / 256⌋`. That is the *coarse* sum.
//! For a lattice, the NPU's `b` are the nibbles, so its units are 16 times as large.

use super::Cpu;
use super::dot::{PANEL, Sums, TILE_COLUMNS, TILE_PANELS, Tile};
use super::isa::vectorized;
use super::lanes::Term;
use crate::code::Encoding;

/// What a lattice's values have over its nibbles.
pub const LATTICE_BITS: u32 = 4;

/// How one product's sums become codes.
#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    /// The zero point of the rows.
    pub zero: u16,
    pub coarse: bool,
    /// The further bits that a coarse sum loses: [`LATTICE_BITS`], or none.
    pub dropped_bits: u32,
    /// Output steps for one unit of the sum, before each column's own scale.
    pub factor: f32,
    pub to: Encoding,
}

/// What [`Scaling`] needs of a panel's columns.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Terms {
    /// What to add to the low and the high parts of the sums.
    offsets: [[i32; PANEL]; 2],
    factors: [f32; PANEL],
    sums: [i32; PANEL],
}

/// A row that is added to each row of a product's codes, as `lanes::add` would add it.
pub struct Bias {
    product: Term<f32>,
    steps: [f32; TILE_COLUMNS],
    to: Encoding,
}

impl Bias {
    /// For up to [`TILE_COLUMNS`] `codes`.
    pub fn new(codes: &[u16], [product, bias]: [Term<f32>; 2], to: Encoding) -> Self {
        let mut steps = [0.0; TILE_COLUMNS];
        for (steps, &code) in steps.iter_mut().zip(codes) {
            *steps = bias.encoding.steps(code) * bias.factor;
        }
        Self { product, steps, to }
    }
}

/// Where the codes of a tile go.
pub struct Target<'a, 'b> {
    pub rows: &'a mut [&'b mut [u16]],
    pub bias: Option<&'a Bias>,
}

impl Scaling {
    /// Whether [`terms`](Self::terms) depends on the columns' sums.
    pub fn needs_sums(&self, cpu: Cpu) -> bool {
        self.zero != cpu.bias() || !self.zero.is_multiple_of(256)
    }

    /// The terms of columns with these sums and scales.
    pub fn terms(&self, cpu: Cpu, sums: &[i32; PANEL], scales: &[f32; PANEL], out: &mut Terms) {
        terms(cpu, self, cpu.bias(), sums, scales, out);
    }

    /// Turns `terms` into those of a lattice, whose nibbles' sums have these low bytes.
    pub fn lattice_terms(&self, cpu: Cpu, nibble_sums: &[u8; PANEL], terms: &mut Terms) {
        lattice_terms(cpu, self.zero, cpu.bias(), nibble_sums, terms);
    }

    /// Rounds a tile of sums. For columns of 16 bits, `low` has the sums with their low bytes.
    /// Each row loses its one of `row_offsets`; a coarse sum has neither.
    #[inline]
    pub fn finish(
        &self,
        cpu: Cpu,
        (sums, low): (&Tile, Option<&Tile>),
        terms: &[Terms],
        row_offsets: &[f64],
        target: Target,
    ) {
        if self.coarse {
            finish_coarse(cpu, sums, terms, self.dropped_bits, self.to, target);
        } else {
            let zero = f64::from(self.zero) - f64::from(cpu.bias());
            finish_exact(cpu, sums, low, terms, zero, row_offsets, self.to, target);
        }
    }
}

vectorized! {
    fn terms(
        scaling: &Scaling, bias: u16, sums: &[i32; PANEL], scales: &[f32; PANEL], out: &mut Terms,
    ) {
        let [bias, zero] = [bias, scaling.zero].map(|code| code.to_le_bytes().map(i32::from));
        let factor = scaling.factor * if scaling.coarse { (256 << scaling.dropped_bits) as f32 } else { 1.0 };
        for (i, &sum) in sums.iter().enumerate() {
            let carry = 127_i32.wrapping_sub(sum.wrapping_mul(zero[0])) >> 8;
            out.offsets[0][i] = sum.wrapping_mul(bias[0]);
            out.offsets[1][i] = sum.wrapping_mul(bias[1] - zero[1]).wrapping_add(carry);
            out.factors[i] = scales[i] * factor;
        }
        out.sums = *sums;
    }
}

vectorized! {
    fn lattice_terms(zero: u16, bias: u16, nibble_sums: &[u8; PANEL], out: &mut Terms) {
        let [bias, zero] = [bias, zero].map(|code| code.to_le_bytes().map(i32::from));
        for (i, &nibbles) in nibble_sums.iter().enumerate() {
            // Only the low byte of `a0 Σb` does not cancel between the two terms of a coarse sum.
            let rest = (i32::from(nibbles) * zero[0]) & 0xff;
            let exact = |byte: usize| out.sums[i].wrapping_mul(bias[byte] - zero[byte]);
            out.offsets[0][i] = exact(0).wrapping_add(rest << LATTICE_BITS);
            out.offsets[1][i] = exact(1).wrapping_add((127 - rest) >> 8 << LATTICE_BITS);
        }
    }
}

/// Fills `out` with `code(panel, its terms, column in the panel)`, in whole vectors.
#[inline(always)]
fn by_panels(terms: &[Terms], out: &mut [u16], code: impl Fn(usize, &Terms, usize) -> u16) {
    let (whole, rest) = out.as_chunks_mut::<PANEL>();
    assert!(whole.len() <= TILE_PANELS);
    for (panel, (out, terms)) in whole.iter_mut().zip(terms).enumerate() {
        // Written as a whole, as the compiler cannot tell that `out` overlaps nothing that is read.
        let mut codes = [0; PANEL];
        for (column, out) in codes.iter_mut().enumerate() {
            *out = code(panel % TILE_PANELS, terms, column);
        }
        *out = codes;
    }
    for (column, out) in rest.iter_mut().enumerate() {
        *out = code(
            whole.len() % TILE_PANELS,
            &terms[whole.len()],
            column % PANEL,
        );
    }
}

/// The same for one row of `target`, with its bias.
#[inline(always)]
fn fill(
    terms: &[Terms],
    target: &mut Target,
    row: usize,
    code: impl Fn(usize, &Terms, usize) -> u16,
) {
    let out = &mut *target.rows[row];
    let Some(Bias { product, steps, to }) = target.bias else {
        return by_panels(terms, out, code);
    };
    let (product, to) = (*product, *to);
    by_panels(
        terms,
        out,
        #[inline(always)]
        |panel, terms, i| {
            let own = product.encoding.steps(code(panel, terms, i)) * product.factor;
            to.round(own + steps[panel * PANEL + i])
        },
    );
}

vectorized! {
    fn finish_coarse(tile: &Tile, terms: &[Terms], dropped: u32, to: Encoding, target: Target) {
        let mut target = target;
        for (row, sums) in tile.iter().enumerate().take(target.rows.len()) {
            fill(terms, &mut target, row, #[inline(always)] |panel, terms, i| {
                let at = panel * PANEL + i;
                let low = sums.low[at].wrapping_add(terms.offsets[0][i]);
                let high = sums.high[at].wrapping_add(terms.offsets[1][i]);
                to.round((high.wrapping_add(low >> 8) >> dropped) as f32 * terms.factors[i])
            });
        }
    }
}

vectorized! {
    #[allow(clippy::too_many_arguments)]
    fn finish_exact(
        tile: &Tile, low: Option<&Tile>, terms: &[Terms], zero: f64, row_offsets: &[f64],
        to: Encoding, target: Target,
    ) {
        let mut target = target;
        for (row, sums) in tile.iter().enumerate().take(target.rows.len()) {
            let (weight, low) = low.map_or((1.0, &Sums::ZERO), |low| (256.0, &low[row]));
            let offset = row_offsets[row];
            fill(terms, &mut target, row, #[inline(always)] |panel, terms, i| {
                let at = panel * PANEL + i;
                let total = sums.total(at) * weight + low.total(at);
                let total = total - zero * f64::from(terms.sums[i]) - offset;
                to.round_f64(total * f64::from(terms.factors[i]))
            });
        }
    }
}
