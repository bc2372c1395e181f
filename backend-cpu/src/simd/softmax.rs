//! Attention's softmax, over several rows at once and in whole vectors.
//!
//! Each pass over a row waits for a result of the last. So a pass takes all rows before the next begins.

use super::dot::PANEL;
use super::isa::vectorized;
use super::lanes::exponential;
use crate::code::{Encoding, to_f32};

/// The most rows of one call.
pub const ROWS: usize = 12;

type Vector = [u16; PANEL];

/// The columns of a row that count: two runs, each of which starts a vector.
pub struct Columns {
    /// The vectors from one row to the next.
    stride: usize,
    vectors: usize,
    /// Each vector that a run fills only in part, and all ones for the columns that it fills.
    partial: [Option<(usize, Vector)>; 2],
}

impl Columns {
    /// For runs that end at `ends`, in rows that are `stride` codes apart.
    pub fn new(ends: [usize; 2], stride: usize) -> Self {
        let partial = |end: usize| {
            let keep = std::array::from_fn(|i| if i < end % PANEL { u16::MAX } else { 0 });
            (!end.is_multiple_of(PANEL)).then_some((end / PANEL, keep))
        };
        Self {
            stride: stride / PANEL,
            vectors: ends[1].div_ceil(PANEL),
            partial: ends.map(partial),
        }
    }

    /// Sets the codes between and after the runs to zero, and gives the sum of what they were.
    #[inline(always)]
    fn clear_padding(&self, row: &mut [Vector]) -> u32 {
        let mut cleared = 0;
        for (index, keep) in self.partial.iter().flatten() {
            let codes = row[*index];
            cleared += total(map(|i| u32::from(codes[i] & !keep[i])));
            row[*index] = map(|i| codes[i] & keep[i]);
        }
        cleared
    }
}

#[inline(always)]
fn map<T: Copy + Default>(lane: impl Fn(usize) -> T) -> [T; PANEL] {
    let mut lanes = [T::default(); PANEL];
    for (i, out) in lanes.iter_mut().enumerate() {
        *out = lane(i);
    }
    lanes
}

#[inline(always)]
fn total(lanes: [u32; PANEL]) -> u32 {
    lanes.iter().fold(0, |sum, &lane| sum.wrapping_add(lane))
}

vectorized! {
    /// Turns the scores of as many rows as there are `sums` into probabilities, whose zero point is
    /// 0, and adds up each row's codes. Gives the least of the rows' largest scores.
    pub fn softmax(
        rows: &mut [u16], columns: &Columns, halvings: f32, to: Encoding, sums: &mut [u32],
    ) -> u16 {
        let rows = rows.as_chunks_mut::<PANEL>().0;
        let place = |row: usize| row * columns.stride..row * columns.stride + columns.vectors;
        let mut largest = [0; ROWS];
        let largest = &mut largest[..sums.len()];
        for (row, largest) in largest.iter_mut().enumerate() {
            let row = &mut rows[place(row)];
            columns.clear_padding(row);
            let mut best = [0; PANEL];
            for codes in &*row {
                best = map(#[inline(always)] |i| best[i].max(codes[i]));
            }
            *largest = best.iter().fold(0, |best, &code| code.max(best));
        }

        let mut totals = [1; ROWS];
        for (row, (total, &largest)) in totals.iter_mut().zip(&*largest).enumerate() {
            let row = &mut rows[place(row)];
            let mut sum = 0_u32;
            for code in row.as_flattened_mut() {
                let whole = exponential(largest.wrapping_sub(*code), halvings);
                *code = whole as u16;
                sum = sum.wrapping_add(whole);
            }
            *total = sum - columns.clear_padding(row);
        }

        let mut factors = [0.0; ROWS];
        for (factor, total) in factors.iter_mut().zip(totals) {
            *factor = to_f32(to.per_step(1.0 / f64::from(total)));
        }
        for (row, (sum, &factor)) in sums.iter_mut().zip(&factors).enumerate() {
            let mut own = 0_u32;
            for value in rows[place(row)].as_flattened_mut() {
                *value = to.round_down_if_wide(f32::from(*value) * factor);
                own = own.wrapping_add(u32::from(*value));
            }
            *sum = own;
        }
        largest.iter().fold(u16::MAX, |least, &code| code.min(least))
    }
}
