//! Turns part of a row-major matrix of codes into byte panels.

use super::Cpu;
use super::dot::{LINE, PANEL};
use super::isa::vectorized;
use super::prefetch::{PREFETCH_DISTANCE, prefetch, prefetch_line};
use crate::code::Code;

/// A matrix whose rows are `stride` codes apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub codes: &'a [T],
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl<T> Strided<'_, T> {
    /// Prefetches the rows that lie before the first [`lookahead`](Self::lookahead).
    pub fn prefetch_start(&self) {
        let head = &self.codes[..self.lookahead().min(self.codes.len())];
        let width = self.columns.next_multiple_of(LINE);
        for row in head.chunks(self.stride.max(1)).take(self.rows) {
            prefetch(&row[..width.min(row.len())]);
        }
    }

    /// How many codes ahead to prefetch while reading row by row. A cache comes from main memory,
    /// in runs too short for the CPU to follow by itself.
    #[inline(always)]
    pub(super) fn lookahead(&self) -> usize {
        let row_bytes = (self.columns * size_of::<T>()).max(LINE);
        (PREFETCH_DISTANCE / row_bytes).max(4) * self.stride
    }
}

impl Cpu {
    /// Writes each code's byte number `byte`, less 128, to panels `stride` bytes apart.
    /// What pads the last line and the last panel is arbitrary.
    pub fn interleave<T: Code>(
        self,
        source: Strided<T>,
        byte: u32,
        panels: &mut [u8],
        stride: usize,
    ) {
        #[cfg(target_arch = "x86_64")]
        if size_of::<T>() == 1 && self.isa() == super::Isa::Avx512Vnni {
            let source = Strided {
                codes: bytemuck::cast_slice(source.codes),
                stride: source.stride,
                rows: source.rows,
                columns: source.columns,
            };
            // SAFETY: a `Cpu` names only an instruction set that was detected.
            return unsafe { super::avx512::interleave(source, panels, stride) };
        }
        interleave(self, source, 8 * byte, panels, stride);
    }
}

#[inline(always)]
fn line<T: Code>(rows: [&[T; PANEL]; 4], shift: u32) -> [u8; LINE] {
    let mut words = [0_u32; PANEL];
    for (column, word) in words.iter_mut().enumerate() {
        let byte = |row: usize| (u32::from(rows[row][column].widen()) >> shift & 0xff) << (8 * row);
        *word = ((byte(0) | byte(1) | byte(2) | byte(3)) ^ 0x8080_8080).to_le();
    }
    bytemuck::cast(words)
}

vectorized! {
    fn interleave<T: Code>(source: Strided<T>, shift: u32, panels: &mut [u8], stride: usize) {
        let ahead = source.lookahead();
        for first_row in (0..source.rows).step_by(4) {
            let from = |i: usize| &source.codes[(first_row + i).min(source.rows - 1) * source.stride..];
            // Where the codes that follow can pad the last panel, that saves copying it.
            let whole = source.columns.next_multiple_of(PANEL);
            let columns = if from(3).len() >= whole { whole } else { source.columns };
            let row = |i: usize| from(i)[..columns].as_chunks::<PANEL>();
            let [a, b, c, d] = [row(0), row(1), row(2), row(3)];
            let mut write = |panel: usize, line: [u8; LINE]| {
                panels[panel * stride + first_row * PANEL..][..LINE].copy_from_slice(&line);
            };
            for panel in 0..a.0.len() {
                let rows = [&a.0[panel], &b.0[panel], &c.0[panel], &d.0[panel]];
                if (panel * PANEL * size_of::<T>()).is_multiple_of(LINE) {
                    rows.iter().for_each(|row| prefetch_line(row.as_ptr().wrapping_add(ahead).cast()));
                }
                write(panel, line(rows, shift));
            }
            if !a.1.is_empty() {
                let padded = [a.1, b.1, c.1, d.1].map(|rest| {
                    let mut codes = [T::zeroed(); PANEL];
                    codes[..rest.len()].copy_from_slice(rest);
                    codes
                });
                write(a.0.len(), line(padded.each_ref(), shift));
            }
        }
    }
}
