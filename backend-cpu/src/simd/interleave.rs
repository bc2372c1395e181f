//! Turns part of a row-major matrix of codes into byte panels.

use super::Cpu;
use super::dot::{LINE, PANEL};
use super::isa::vectorized;
use crate::code::Code;

/// A matrix whose rows are `stride` codes apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub codes: &'a [T],
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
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
        for first_row in (0..source.rows).step_by(4) {
            let row = |i: usize| {
                let row = (first_row + i).min(source.rows - 1);
                source.codes[row * source.stride..][..source.columns].as_chunks::<PANEL>()
            };
            let [a, b, c, d] = [row(0), row(1), row(2), row(3)];
            let mut write = |panel: usize, line: [u8; LINE]| {
                panels[panel * stride + first_row * PANEL..][..LINE].copy_from_slice(&line);
            };
            for panel in 0..a.0.len() {
                write(panel, line([&a.0[panel], &b.0[panel], &c.0[panel], &d.0[panel]], shift));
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
