//! Float loops that give the same bits on every instruction set.
//!
//! Each sum has a fixed order, in eight lanes, and each product is fused with its addition. So a
//! result does not depend on the threads either, or on the other rows that are computed with it.

#![allow(unsafe_code)]

use crate::pool::Grid;
use crate::prefetch::prefetch;
use crate::vector::{LANES, Lanes, Vector, add_lanes};
use crate::{Cpu, Isa, Processor, vectorized};

/// The most rows in a [`Tile`].
pub const TILE_ROWS: usize = 4;
/// The most columns in a [`Tile`].
pub const TILE_COLUMNS: usize = 64;
/// A part of a matrix product.
pub type Tile = [[f32; TILE_COLUMNS]; TILE_ROWS];

/// Rows of equal length at equal distances.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The elements, from the start of the first row.
    pub data: &'a [f32],
    /// The number of rows.
    pub count: usize,
    /// The elements in a row.
    pub len: usize,
    /// The distance between the starts of two rows.
    pub stride: usize,
}

impl<'a> Rows<'a> {
    /// Rows without gaps.
    pub fn dense(data: &'a [f32], count: usize, len: usize) -> Self {
        Self {
            data,
            count,
            len,
            stride: len,
        }
    }

    /// One row.
    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.data[index * self.stride..][..self.len]
    }

    /// Asks for all rows at once, as the processor does not follow a wide stride by itself.
    pub fn prefetch(&self) {
        (0..self.count).for_each(|index| prefetch(self.row(index)));
    }

    /// At most `count` rows from `start` on.
    pub fn rows(self, start: usize, count: usize) -> Self {
        Self {
            data: &self.data[start * self.stride..],
            count: count.min(self.count - start),
            ..self
        }
    }

    /// At most `len` columns from `start` on.
    pub fn columns(self, start: usize, len: usize) -> Self {
        Self {
            data: self.data.get(start..).unwrap_or_default(),
            len: len.min(self.len - start),
            ..self
        }
    }
}

/// The sum of `values`.
#[inline]
pub fn sum(values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for chunk in whole {
        for lane in 0..LANES {
            lanes[lane] += chunk[lane];
        }
    }
    rest.iter().fold(add_lanes(lanes), |sum, value| sum + value)
}

/// The least and the greatest of `start` and `values`, without regard to NaN.
#[inline(always)]
pub fn range(start: f32, values: &[f32]) -> (f32, f32) {
    let lesser = |a: f32, b: &f32| if *b < a { *b } else { a };
    let greater = |a: f32, b: &f32| if *b > a { *b } else { a };
    let (whole, rest) = values.as_chunks::<{ 2 * LANES }>();
    let mut low = [start; 2 * LANES];
    let mut high = [start; 2 * LANES];
    for chunk in whole {
        for lane in 0..2 * LANES {
            low[lane] = lesser(low[lane], &chunk[lane]);
        }
    }
    for chunk in whole {
        for lane in 0..2 * LANES {
            high[lane] = greater(high[lane], &chunk[lane]);
        }
    }
    let low = rest.iter().fold(low.iter().fold(start, lesser), lesser);
    let high = rest.iter().fold(high.iter().fold(start, greater), greater);
    (low, high)
}

/// `e` to the power of `x`, which is not positive, within two units in the last place. Results
/// below the least normal number are zero.
#[inline(always)]
pub fn exp_of_negative(x: f32) -> f32 {
    // Adding this leaves a biased exponent in the low bits.
    const SHIFT: f32 = 12_582_912.0 + 127.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, SHIFT);
    let power = shifted - SHIFT;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, x));
    let mut series: f32 = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let result = series * f32::from_bits(shifted.to_bits() << 23);
    if x < -87.0 { 0.0 } else { result }
}

vectorized! {
    /// The logistic function of each element.
    pub fn sigmoid(input: &[f32], output: &mut [f32]) {
        for (output, &x) in output.iter_mut().zip(input) {
            let small = exp_of_negative(-x.abs());
            *output = if x < 0.0 { small } else { 1.0 } / (1.0 + small);
        }
    }
}

vectorized! {
    /// The softmax of one row.
    pub fn softmax(input: &[f32], output: &mut [f32]) {
        let (_, greatest) = range(f32::NEG_INFINITY, input);
        for (output, &x) in output.iter_mut().zip(input) {
            *output = exp_of_negative(x - greatest);
        }
        let scale = 1.0 / sum(output);
        output.iter_mut().for_each(|output| *output *= scale);
    }
}

/// The dot products of the `R` rows of `a` with every row of `b`, four of those at a time.
///
/// # Safety
/// The CPU has the vector's instructions.
#[inline(always)]
unsafe fn dot_rows<V: Vector, const R: usize>(a: Rows, b: Rows, tile: &mut [[f32; TILE_COLUMNS]]) {
    let steps = a.len / LANES;
    let mut left: [&[Lanes]; R] = [&[]; R];
    for (index, row) in left.iter_mut().enumerate() {
        *row = &a.row(index).as_chunks().0[..steps];
    }
    for first in (0..b.count).step_by(4) {
        let mut right: [&[Lanes]; 4] = [&[]; 4];
        for (index, row) in right.iter_mut().enumerate() {
            // The last row stands in for those that are missing.
            *row = &b.row((first + index).min(b.count - 1)).as_chunks().0[..steps];
        }
        let mut sums = [[V::zeroed(); 4]; R];
        // SAFETY: every row was cut to `steps` above, and the instructions are the caller's promise.
        unsafe {
            for step in 0..steps {
                for (sums, left) in sums.iter_mut().zip(&left) {
                    let x: V = bytemuck::cast(*left.get_unchecked(step));
                    for (sum, right) in sums.iter_mut().zip(&right) {
                        *sum = x.mul_add(bytemuck::cast(*right.get_unchecked(step)), *sum);
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                tile[row][first..][..4].copy_from_slice(&V::sums(*sums));
            }
        }
    }
}

/// # Safety
/// The CPU has the vector's instructions.
#[inline(always)]
unsafe fn dots_with<V: Vector>(a: Rows, b: Rows, tile: &mut Tile) {
    // SAFETY: the caller's promise.
    unsafe {
        match a.count {
            1 => dot_rows::<V, 1>(a, b, tile),
            3 => dot_rows::<V, 3>(a, b, tile),
            // Four rows at once would not fit AVX2's registers.
            _ => {
                for top in (0..a.count).step_by(2) {
                    dot_rows::<V, 2>(a.rows(top, 2), b, &mut tile[top..]);
                }
            }
        }
    }
    for at in a.len - a.len % LANES..a.len {
        for (row, sums) in tile[..a.count].iter_mut().enumerate() {
            for (column, sum) in sums[..b.count].iter_mut().enumerate() {
                *sum = a.row(row)[at].mul_add(b.row(column)[at], *sum);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn dots_avx2(a: Rows, b: Rows, tile: &mut Tile) {
    // SAFETY: this function has the instructions.
    unsafe { dots_with::<std::arch::x86_64::__m256>(a, b, tile) }
}

/// Sets the tile to `a` times the transpose of `b`. Its further columns may get anything.
pub fn dots(cpu: Cpu, a: Rows, b: Rows, tile: &mut Tile) {
    // SAFETY: a `Cpu` names only an instruction set that was detected, and all of x86's have AVX2.
    unsafe {
        match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 | Isa::AvxVnni | Isa::Avx512Vnni => dots_avx2(a, b, tile),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon | Isa::NeonDot | Isa::NeonI8mm => {
                dots_with::<[std::arch::aarch64::float32x4_t; 2]>(a, b, tile)
            }
            _ => dots_with::<Lanes>(a, b, tile),
        }
    }
}

/// Adds to `W` columns of the tile from `first` on.
#[inline(always)]
fn add_block<const R: usize, const W: usize>(a: Rows, b: Rows, first: usize, tile: &mut Tile) {
    let mut left: [&[f32]; R] = [&[]; R];
    let mut sums = [[0.0; W]; R];
    for row in 0..R {
        left[row] = &a.row(row)[..b.count];
        sums[row].copy_from_slice(&tile[row][first..][..W]);
    }
    for depth in 0..b.count {
        let right = &b.data[depth * b.stride + first..][..W];
        for (sums, left) in sums.iter_mut().zip(left) {
            let factor = left[depth];
            for column in 0..W {
                sums[column] = factor.mul_add(right[column], sums[column]);
            }
        }
    }
    for row in 0..R {
        tile[row][first..][..W].copy_from_slice(&sums[row]);
    }
}

#[inline(always)]
fn add_rows<const R: usize, const W: usize>(a: Rows, b: Rows, tile: &mut Tile) {
    let wide = b.len - b.len % W;
    let narrow = b.len - b.len % LANES;
    for first in (0..wide).step_by(W) {
        add_block::<R, W>(a, b, first, tile);
    }
    for first in (wide..narrow).step_by(LANES) {
        add_block::<R, LANES>(a, b, first, tile);
    }
    for first in narrow..b.len {
        add_block::<R, 1>(a, b, first, tile);
    }
}

vectorized! {
    /// Adds `a` times `b` to the tile.
    pub fn add_product(a: Rows, b: Rows, tile: &mut Tile) {
        match a.count {
            1 => add_rows::<1, 64>(a, b, tile),
            2 => add_rows::<2, 32>(a, b, tile),
            3 => add_rows::<3, 16>(a, b, tile),
            _ => add_rows::<TILE_ROWS, 16>(a, b, tile),
        }
    }
}

/// The right side of a matrix product.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    /// A row for each step of the sum.
    Plain(Rows<'a>),
    /// A row for each column of the result, as a linear layer keeps its weights.
    Transposed(Rows<'a>),
}

/// Writes `a` times `b` to `output`, row after row.
pub fn multiply(processor: &Processor, a: Rows, b: Factor, output: &mut [f32]) {
    /// The rows that meet a part of `b` while it is in the cache.
    const BAND: usize = 32;
    let columns = match b {
        Factor::Plain(b) => b.len,
        Factor::Transposed(b) => b.count,
    };
    let cpu = processor.cpu();
    let grid = Grid::new(output, columns, 0..a.count, [BAND, TILE_COLUMNS]);
    processor.pool().crew().for_each(grid, |mut block| {
        let first = block.columns.start;
        let width = block.columns.len();
        for top in block.rows.clone().step_by(TILE_ROWS) {
            let rows = a.rows(top, TILE_ROWS);
            let mut tile = [[0.0; TILE_COLUMNS]; TILE_ROWS];
            match b {
                Factor::Plain(b) => add_product(cpu, rows, b.columns(first, width), &mut tile),
                Factor::Transposed(b) => dots(cpu, rows, b.rows(first, width), &mut tile),
            }
            for (row, sums) in tile[..rows.count].iter().enumerate() {
                block.row(top + row).copy_from_slice(&sums[..width]);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn the_exponential_is_close_to_the_true_one() {
        for step in 0..87_000 {
            let x = step as f32 / -1000.0;
            let ratio = f64::from(exp_of_negative(x)) / f64::from(x).exp();
            assert!((ratio - 1.0).abs() < 2.4e-7, "at {x}");
        }
        assert_eq!(exp_of_negative(f32::NEG_INFINITY), 0.0);
        assert!(exp_of_negative(f32::NAN).is_nan());
    }

    #[test]
    fn products_are_right_and_the_same_on_every_instruction_set() {
        let data: Vec<f32> = (0..3000).map(|at| (at as f32 * 0.7).sin()).collect();
        for [rows, depth, columns] in [[1, 19, 70], [2, 8, 43], [7, 33, 9], [37, 3, 5], [2, 0, 3]] {
            let a = Rows::dense(&data, rows, depth);
            let plain = Rows::dense(&data[5..], depth, columns);
            let transposed = Rows::dense(&data[5..], columns, depth);
            for b in [Factor::Plain(plain), Factor::Transposed(transposed)] {
                let run = |isa| {
                    let options = Options::default().with_isa(isa).with_threads(2);
                    let mut output = vec![f32::NAN; rows * columns];
                    multiply(&Processor::new(options).unwrap(), a, b, &mut output);
                    output
                };
                let scalar = run(Isa::Scalar);
                Isa::available().for_each(|isa| assert_eq!(run(isa), scalar, "{isa}"));
                for (at, found) in scalar.iter().enumerate() {
                    let right = |step| match b {
                        Factor::Plain(b) => b.row(step)[at % columns],
                        Factor::Transposed(b) => b.row(at % columns)[step],
                    };
                    let terms = (0..depth).map(|step| a.row(at / columns)[step] * right(step));
                    assert!((found - terms.sum::<f32>()).abs() < 1e-4);
                }
            }
        }
    }
}
