//! One row times a nibble panel with `smmla`, two lines at a time.
//!
//! Zipping two lines gives each column the eight nibbles that `smmla` wants, and the row's two byte
//! planes are its two rows. That takes 10 instructions for 64 weights, where `sdot` takes 12.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::dot::{DEPTH_STEP, LINE, NibblePanel, PANEL};
use super::neon::{QUARTERS, loaded, widened};
use super::nibble_row::{NibbleRow, Starts};
use super::prefetch::{PREFETCH_DISTANCE, prefetch_line};

type Step = [u16; DEPTH_STEP];
/// For each two of a quarter's columns: their low planes' sums, then their high planes'.
type Sums = [int32x4_t; 2];

/// Whether blocks have whole pairs of lines.
pub fn suit(lines_per_block: usize) -> bool {
    lines_per_block.is_multiple_of(2)
}

/// Puts the codes that meet the low nibbles of two lines before those that meet their high ones,
/// and the `starts` in the order of [`Sums`].
pub fn reorder(steps: &[Step], pairs: &mut [Step], starts: &mut [Starts]) {
    for (&both, pair) in steps.as_chunks::<2>().0.iter().zip(pairs.as_chunks_mut().0) {
        let [a, b]: [[u32; 4]; 2] = cast(both);
        *pair = cast::<_, [Step; 2]>([a[0], b[0], a[2], b[2], a[1], b[1], a[3], b[3]]);
    }
    for start in starts {
        let [[low, ..], [high, ..]] = *start;
        *start = [[low, low, high, high]; 2];
    }
}

#[target_feature(enable = "neon,i8mm")]
pub fn dot_nibbles(
    row: NibbleRow,
    panel: NibblePanel,
    low: &mut [i32; PANEL],
    high: &mut [i32; PANEL],
) {
    let totals = match panel.lines_per_block {
        2 => dot_pairs::<1>(row, panel),
        4 => dot_pairs::<2>(row, panel),
        _ => dot_pairs::<0>(row, panel),
    };
    let halves: [[[i32; 2]; 2]; PANEL / 2] = cast(totals);
    (*low, *high) = (cast(halves.map(|it| it[0])), cast(halves.map(|it| it[1])));
}

#[inline]
#[target_feature(enable = "neon,i8mm")]
fn step(sums: &mut Sums, lines: &[[u8; LINE]; 2], codes: [Step; 2], quarter: usize) {
    let of = |line: &[u8; LINE]| -> uint8x16_t { cast(line.as_chunks::<16>().0[quarter]) };
    let codes: [int8x16_t; 2] = cast(codes);
    // SAFETY: the instructions touch only the registers named.
    unsafe {
        // In one block, or the compiler unpacks all quarters first and runs out of registers.
        asm!(
            "zip1 {left:v}.4s, {first:v}.4s, {second:v}.4s",
            "zip2 {second:v}.4s, {first:v}.4s, {second:v}.4s",
            "and {first:v}.16b, {left:v}.16b, {mask:v}.16b",
            "ushr {left:v}.16b, {left:v}.16b, #4",
            "smmla {left_sums:v}.4s, {for_low:v}.16b, {first:v}.16b",
            "and {first:v}.16b, {second:v}.16b, {mask:v}.16b",
            "ushr {second:v}.16b, {second:v}.16b, #4",
            "smmla {right_sums:v}.4s, {for_low:v}.16b, {first:v}.16b",
            "smmla {left_sums:v}.4s, {for_high:v}.16b, {left:v}.16b",
            "smmla {right_sums:v}.4s, {for_high:v}.16b, {second:v}.16b",
            left_sums = inout(vreg) sums[0],
            right_sums = inout(vreg) sums[1],
            first = inout(vreg) of(&lines[0]) => _,
            second = inout(vreg) of(&lines[1]) => _,
            left = out(vreg) _,
            mask = in(vreg) vdupq_n_u8(0xf),
            for_low = in(vreg) codes[0],
            for_high = in(vreg) codes[1],
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// `PAIRS` is the pairs of lines in a block, for an unrolled loop, or zero.
#[inline(never)]
#[target_feature(enable = "neon,i8mm")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
fn dot_pairs<const PAIRS: usize>(row: NibbleRow, panel: NibblePanel) -> [Sums; QUARTERS] {
    /// Widens the multipliers of two columns, once for each plane.
    const WIDEN: [[u8; 4]; 2 * PANEL] = {
        let (mut order, mut lane) = ([[0xff; 4]; 2 * PANEL], 0);
        while lane < 2 * PANEL {
            order[lane][0] = (lane / 4 * 2 + lane % 2) as u8;
            lane += 1;
        }
        order
    };
    let size = match PAIRS {
        0 => panel.lines_per_block / 2,
        _ => PAIRS,
    };
    let codes = bytemuck::cast_slice::<_, [Step; 2]>(row.codes).chunks_exact(size);
    let lines = panel.lines.as_chunks::<2>().0.chunks_exact(size);
    let blocks = (lines.zip(codes)).zip(panel.multipliers.iter().zip(row.starts));
    let widen: [[uint8x16_t; 2]; QUARTERS] = std::hint::black_box(cast(WIDEN));
    let mut totals: [Sums; QUARTERS] = cast([0_i32; 2 * PANEL]);
    for ((pairs, codes), (multipliers, starts)) in blocks {
        let mut add = |sums: Sums, quarter: usize| {
            for half in 0..2 {
                let factors = widened(multipliers, widen[quarter][half]);
                totals[quarter][half] = vmlaq_s32(totals[quarter][half], sums[half], factors);
            }
        };
        let prefetch = |pair: &[[u8; LINE]; 2]| {
            for line in pair {
                prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
            }
        };
        if PAIRS > 0 {
            // A quarter at a time, as all four of an unrolled block overflow the registers.
            pairs.iter().for_each(prefetch);
            for quarter in 0..QUARTERS {
                let mut sums = loaded(starts);
                for (pair, &codes) in pairs.iter().zip(codes) {
                    step(&mut sums, pair, codes, quarter);
                }
                add(sums, quarter);
            }
        } else {
            let mut sums = [(); QUARTERS].map(|()| loaded(starts));
            for (pair, &codes) in pairs.iter().zip(codes) {
                prefetch(pair);
                for quarter in 0..QUARTERS {
                    step(&mut sums[quarter], pair, codes, quarter);
                }
            }
            for quarter in 0..QUARTERS {
                add(sums[quarter], quarter);
            }
        }
    }
    totals
}
