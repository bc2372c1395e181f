//! Rounds rows of floats to 8 bits, as XNNPACK does.

use bytemuck::{Pod, Zeroable};
use ptero_cpu::{float, vectorized};

use super::BLOCK;
use crate::graph::Bits;

/// The codes of 32 depths. For weights of 4 bits, each eight are in the order of a line's nibbles:
/// the even depths, then the odd ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub codes: [i8; BLOCK],
    /// What to add to a sum of products with weights that were made unsigned.
    pub offset: i32,
}

impl Block {
    /// Takes the codes in the order of their depths.
    #[inline(always)]
    pub(super) fn new(bits: Bits, mut codes: [i8; BLOCK]) -> Self {
        let sum: i32 = codes.iter().map(|&code| i32::from(code)).sum();
        if bits == Bits::Eight {
            return Self {
                codes,
                offset: -128 * sum,
            };
        }
        for eight in codes.as_chunks_mut().0 {
            let [a, b, c, d, e, f, g, h] = *eight;
            *eight = [a, c, e, g, b, d, f, h];
        }
        Self {
            codes,
            offset: -8 * sum,
        }
    }
}

/// What a row's codes stand for. It follows the row's blocks, in the room of one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Encoding {
    pub scale: f32,
    pub zero_point: f32,
    unused: [u32; 7],
}

#[inline(always)]
fn round(x: f32, factor: f32, zero_point: i32) -> i8 {
    // Adding this rounds to the nearest even integer, and leaves it in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    let steps = (x * factor + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32;
    steps.wrapping_add(zero_point).clamp(-128, 127) as i8
}

vectorized! {
    /// Writes a row's blocks, and then its encoding.
    pub fn stage_row(bits: Bits, row: &[f32], staged: &mut [Block]) {
        let (low, high) = float::range(0.0, row);
        let factor = 255.0 / (high - low);
        let factor = if factor.is_finite() { factor } else { 1.0 };
        // Either end of the range gives the zero point, and XNNPACK chooses like this.
        let zero_point = match (low * factor - 128.0) + (high * factor + 127.0) > 0.0 {
            true => -128.0 - low * factor,
            false => 127.0 - high * factor,
        };
        let zero_point = zero_point.clamp(-128.0, 127.0).round_ties_even();
        let (whole, rest) = row.as_chunks::<BLOCK>();
        for (block, floats) in staged.iter_mut().zip(whole) {
            let mut codes = [0; BLOCK];
            for (code, &x) in codes.iter_mut().zip(floats) {
                *code = round(x, factor, zero_point as i32);
            }
            *block = Block::new(bits, codes);
        }
        if !rest.is_empty() {
            let mut codes = [0; BLOCK];
            for (code, &x) in codes.iter_mut().zip(rest) {
                *code = round(x, factor, zero_point as i32);
            }
            staged[whole.len()] = Block::new(bits, codes);
        }
        let encoding = Encoding { scale: 1.0 / factor, zero_point, unused: [0; 7] };
        staged[row.len().div_ceil(BLOCK)] = bytemuck::cast(encoding);
    }
}
