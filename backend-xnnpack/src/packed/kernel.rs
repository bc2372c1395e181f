//! The inner loop, which each instruction set fills in.

use bytemuck::{Pod, Zeroable};
use ptero_cpu::prefetch::prefetch_line;
use ptero_cpu::{Cpu, Isa};

use super::{Block, Floats, GroupScales, Line, PANEL};
use crate::graph::Bits;

/// The most rows that share one read of a panel.
pub const TILE_ROWS: usize = 4;
/// How far ahead a single row prefetches. It does little else than wait for the weights.
const PREFETCH_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub bits: Bits,
    pub lines: &'a [Line],
    pub scales: &'a [GroupScales],
    pub blocks_per_group: usize,
    /// The distance to the next panel.
    pub bytes: usize,
}

impl Panel<'_> {
    /// Asks for what lies ahead of `count` lines from `first` on, and of a group's scales.
    #[inline(always)]
    fn prefetch(&self, first: usize, count: usize, group: usize) {
        let mut ahead = first * size_of::<Line>() + PREFETCH_BYTES;
        if ahead >= size_of_val(self.lines) {
            ahead += self.bytes - size_of_val(self.lines);
        }
        let start = self.lines.as_ptr().wrapping_byte_add(ahead);
        for line in 0..count {
            prefetch_line(start.wrapping_add(line).cast());
        }
        // The scales lie behind the lines, but are needed from the first block on.
        let scales = self.scales.as_ptr().wrapping_add(group);
        prefetch_line(scales.wrapping_byte_add(self.bytes).cast());
    }
}

/// One instruction set's way with the 16 columns of a panel. Every method needs a CPU that has it.
pub trait Instructions {
    type Ints: Copy;
    type Floats: Pod;

    /// Each row's sums of products with a block of 4-bit weights.
    unsafe fn nibbles<const R: usize>(lines: &[Line; 4], rows: [&Block; R]) -> [Self::Ints; R];

    /// The same with 8-bit weights.
    unsafe fn bytes<const R: usize>(lines: &[Line; 8], rows: [&Block; R]) -> [Self::Ints; R];

    unsafe fn widen(scales: &GroupScales) -> Self::Floats;

    /// `sums * scales + totals`, rounded once.
    unsafe fn add_scaled(
        totals: Self::Floats,
        sums: Self::Ints,
        scales: Self::Floats,
    ) -> Self::Floats;
}

/// Sets each of `totals` to a row's sums of codes times scaled weights. The rows start `stride`
/// blocks apart.
pub fn multiply(cpu: Cpu, panel: Panel, rows: &[Block], stride: usize, totals: &mut [Floats]) {
    // SAFETY: a `Cpu` names only an instruction set that was detected.
    unsafe {
        match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => super::x86::avx2(panel, rows, stride, totals),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => super::x86::avx_vnni(panel, rows, stride, totals),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => super::x86::avx512_vnni(panel, rows, stride, totals),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => super::arm::neon(panel, rows, stride, totals),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm if totals.len() > 1 => super::arm::i8mm(panel, rows, stride, totals),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot | Isa::NeonI8mm => super::arm::dot(panel, rows, stride, totals),
            _ => multiply_with::<Scalar>(panel, rows, stride, totals),
        }
    }
}

/// # Safety
/// The CPU has the instructions.
#[inline(always)]
pub unsafe fn multiply_with<I: Instructions>(
    panel: Panel,
    rows: &[Block],
    stride: usize,
    totals: &mut [Floats],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (panel.bits, totals.len()) {
            (Bits::Four, 1) => tile::<I, 1, 4>(panel, rows, stride, totals),
            (Bits::Four, 2) => tile::<I, 2, 4>(panel, rows, stride, totals),
            (Bits::Four, 3) => tile::<I, 3, 4>(panel, rows, stride, totals),
            (Bits::Four, _) => tile::<I, TILE_ROWS, 4>(panel, rows, stride, totals),
            (Bits::Eight, 1) => tile::<I, 1, 8>(panel, rows, stride, totals),
            (Bits::Eight, 2) => tile::<I, 2, 8>(panel, rows, stride, totals),
            (Bits::Eight, 3) => tile::<I, 3, 8>(panel, rows, stride, totals),
            (Bits::Eight, _) => tile::<I, TILE_ROWS, 8>(panel, rows, stride, totals),
        }
    }
}

/// `R` rows with blocks of `LINES` lines.
///
/// # Safety
/// The CPU has the instructions.
#[inline(always)]
unsafe fn tile<I: Instructions, const R: usize, const LINES: usize>(
    panel: Panel,
    rows: &[Block],
    stride: usize,
    output: &mut [Floats],
) {
    let blocks = panel.lines.as_chunks::<LINES>().0;
    assert!(rows.len() >= (R - 1) * stride + blocks.len());
    assert_eq!(panel.scales.len() * panel.blocks_per_group, blocks.len());
    let mut totals = [I::Floats::zeroed(); R];
    let mut group = 0;
    let mut left_in_group = panel.blocks_per_group;
    for (index, lines) in blocks.iter().enumerate() {
        if R == 1 {
            panel.prefetch(index * LINES, LINES, group);
        }
        // SAFETY: the lengths were checked above, and the instructions are the caller's promise.
        unsafe {
            let mut codes = [rows.get_unchecked(index); R];
            for (row, codes) in codes.iter_mut().enumerate() {
                *codes = rows.get_unchecked(row * stride + index);
            }
            let sums = match LINES {
                4 => I::nibbles(&lines.as_chunks().0[0], codes),
                _ => I::bytes(&lines.as_chunks().0[0], codes),
            };
            let scales = I::widen(panel.scales.get_unchecked(group));
            for (totals, sums) in totals.iter_mut().zip(sums) {
                *totals = I::add_scaled(*totals, sums, scales);
            }
        }
        left_in_group -= 1;
        if left_in_group == 0 {
            group += 1;
            left_in_group = panel.blocks_per_group;
        }
    }
    for (output, totals) in output.iter_mut().zip(totals) {
        *output = bytemuck::cast(totals);
    }
}

/// Portable code, the reference for the others.
struct Scalar;

impl Scalar {
    /// Has `weights` unpack the four bytes that a line has of each column.
    fn sums<const N: usize>(
        lines: &[Line],
        row: &Block,
        weights: fn([u8; 4]) -> [i8; N],
    ) -> [i32; PANEL] {
        let mut sums = [0; PANEL];
        for (line, codes) in lines.iter().zip(row.codes.as_chunks::<N>().0) {
            for (sum, &word) in sums.iter_mut().zip(line.as_chunks().0) {
                for (&weight, &code) in weights(word).iter().zip(codes) {
                    *sum += i32::from(weight) * i32::from(code);
                }
            }
        }
        sums
    }
}

impl Instructions for Scalar {
    type Ints = [i32; PANEL];
    type Floats = Floats;

    unsafe fn nibbles<const R: usize>(lines: &[Line; 4], rows: [&Block; R]) -> [Self::Ints; R] {
        let weights =
            |word: [u8; 4]| std::array::from_fn(|at| (word[at % 4] >> (at / 4 * 4) & 15) as i8 - 8);
        rows.map(|row| Self::sums::<8>(lines, row, weights))
    }

    unsafe fn bytes<const R: usize>(lines: &[Line; 8], rows: [&Block; R]) -> [Self::Ints; R] {
        rows.map(|row| Self::sums(lines, row, |word| word.map(|byte| byte as i8)))
    }

    unsafe fn widen(scales: &GroupScales) -> Floats {
        scales.map(|scale| f32::from_bits(u32::from(scale) << 16))
    }

    unsafe fn add_scaled(totals: Floats, sums: Self::Ints, scales: Floats) -> Floats {
        std::array::from_fn(|at| (sums[at] as f32).mul_add(scales[at], totals[at]))
    }
}
