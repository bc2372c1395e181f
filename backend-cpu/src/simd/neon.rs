//! NEON in three strengths: widening multiplies, `sdot` and `smmla`.
//!
//! The last two have no stable intrinsics, so they are written as `asm!`.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::Range;

use bytemuck::cast;

use super::dot::{BytePanels, DEPTH_STEP, LINE, NibblePanel, PANEL, Tile, WIDE_RUN};
use super::nibble_row::{NibbleRow, Starts};
use super::prefetch::{PREFETCH_DISTANCE, prefetch_line};

/// A register holds a quarter of a line: four columns.
pub(super) const QUARTERS: usize = 4;

type Lanes = [i32; PANEL];
type Accumulator = [int32x4_t; 2];

/// One way to multiply eight staged codes with four columns.
trait Multiply {
    /// Steps that an accumulator can take without overflowing.
    const RUN: usize;
    /// The most rows whose sums for a whole panel leave a step the registers that it needs.
    const ROWS: usize = 3;

    /// # Safety
    /// The CPU has the instructions.
    unsafe fn step(sums: &mut Accumulator, codes: int8x16_t, values: [int8x16_t; 2]);

    /// The low and high parts of the four columns' sums.
    ///
    /// # Safety
    /// The CPU has NEON.
    unsafe fn split(sums: Accumulator) -> [int32x4_t; 2];
}

/// Whole codes times values widened to 16 bits. Each column has two neighbouring lanes.
struct Plain;

impl Multiply for Plain {
    const RUN: usize = WIDE_RUN;

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn step(sums: &mut Accumulator, codes: int8x16_t, values: [int8x16_t; 2]) {
        let mut add = |values: int16x8_t, pair: int32x4_t| {
            let pair = vreinterpretq_s16_s32(pair);
            sums[0] = vmlal_s16(sums[0], vget_low_s16(values), vget_low_s16(pair));
            sums[1] = vmlal_high_s16(sums[1], values, pair);
        };
        let even = |v| vshrq_n_s16::<8>(vshlq_n_s16::<8>(vreinterpretq_s16_s8(v)));
        let odd = |v| vshrq_n_s16::<8>(vreinterpretq_s16_s8(v));
        let pairs = vreinterpretq_s32_s8(codes);
        add(even(values[0]), vdupq_laneq_s32::<0>(pairs));
        add(odd(values[0]), vdupq_laneq_s32::<1>(pairs));
        add(even(values[1]), vdupq_laneq_s32::<2>(pairs));
        add(odd(values[1]), vdupq_laneq_s32::<3>(pairs));
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn split(sums: Accumulator) -> [int32x4_t; 2] {
        let sums = vpaddq_s32(sums[0], sums[1]);
        [vandq_s32(sums, vdupq_n_s32(0xff)), vshrq_n_s32::<8>(sums)]
    }
}

/// Each byte plane has its own register.
struct Sdot;

impl Multiply for Sdot {
    const RUN: usize = usize::MAX;

    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn step(sums: &mut Accumulator, codes: int8x16_t, values: [int8x16_t; 2]) {
        // SAFETY: the instructions touch only the registers named.
        unsafe {
            asm!(
                "sdot {low:v}.4s, {first:v}.16b, {codes:v}.4b[0]",
                "sdot {high:v}.4s, {first:v}.16b, {codes:v}.4b[2]",
                "sdot {low:v}.4s, {second:v}.16b, {codes:v}.4b[1]",
                "sdot {high:v}.4s, {second:v}.16b, {codes:v}.4b[3]",
                low = inout(vreg) sums[0],
                high = inout(vreg) sums[1],
                first = in(vreg) values[0],
                second = in(vreg) values[1],
                codes = in(vreg) codes,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }

    #[inline]
    unsafe fn split(sums: Accumulator) -> [int32x4_t; 2] {
        sums
    }
}

/// The two byte planes are the rows of a 2 by 8 matrix, and meet two columns at a time.
struct Smmla;

impl Multiply for Smmla {
    const RUN: usize = usize::MAX;
    const ROWS: usize = 2;

    #[inline]
    #[target_feature(enable = "neon,i8mm")]
    unsafe fn step(sums: &mut Accumulator, codes: int8x16_t, values: [int8x16_t; 2]) {
        let first = vreinterpretq_s32_s8(values[0]);
        let second = vreinterpretq_s32_s8(values[1]);
        // SAFETY: the instructions touch only the registers named.
        unsafe {
            asm!(
                "smmla {left_sums:v}.4s, {codes:v}.16b, {left:v}.16b",
                "smmla {right_sums:v}.4s, {codes:v}.16b, {right:v}.16b",
                left_sums = inout(vreg) sums[0],
                right_sums = inout(vreg) sums[1],
                left = in(vreg) vzip1q_s32(first, second),
                right = in(vreg) vzip2q_s32(first, second),
                codes = in(vreg) codes,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn split([left, right]: Accumulator) -> [int32x4_t; 2] {
        [
            vcombine_s32(vget_low_s32(left), vget_low_s32(right)),
            vcombine_s32(vget_high_s32(left), vget_high_s32(right)),
        ]
    }
}

/// Adds a panel's accumulators to its sums.
///
/// # Safety
/// The CPU has NEON.
#[inline(always)]
unsafe fn flush<M: Multiply>(sums: [Accumulator; QUARTERS], low: &mut Lanes, high: &mut Lanes) {
    let (low, high) = (low.as_chunks_mut::<4>().0, high.as_chunks_mut::<4>().0);
    for quarter in 0..QUARTERS {
        // SAFETY: the caller's promise.
        unsafe {
            let parts = M::split(sums[quarter]);
            low[quarter] = cast(vaddq_s32(cast(low[quarter]), parts[0]));
            high[quarter] = cast(vaddq_s32(cast(high[quarter]), parts[1]));
        }
    }
}

/// # Safety
/// The CPU has `M`'s instructions, `rows` holds `R` rows, and `panels` passed the checks of
/// `Cpu::dot_bytes`.
#[inline(always)]
unsafe fn dot_bytes<M: Multiply, const R: usize>(
    rows: &[u16],
    panels: BytePanels,
    tile: &mut Tile,
) {
    for panel in 0..panels.count {
        let lines = &panels.lines[panel * panels.stride..][..panels.depth * PANEL];
        for sums in &mut tile[..R] {
            sums.low.as_chunks_mut().0[panel] = [0; PANEL];
            sums.high.as_chunks_mut().0[panel] = [0; PANEL];
        }
        // SAFETY: the caller's promise.
        unsafe {
            if R <= M::ROWS {
                dot_quarters::<M, R>(rows, panels, panel, lines, 0..QUARTERS, tile);
            } else {
                dot_quarters::<M, R>(rows, panels, panel, lines, 0..2, tile);
                dot_quarters::<M, R>(rows, panels, panel, lines, 2..QUARTERS, tile);
            }
        }
    }
}

/// Adds the sums of some `quarters` of one `panel`, whose `lines` these are, to `tile`.
///
/// # Safety
/// As for [`dot_bytes`].
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
unsafe fn dot_quarters<M: Multiply, const R: usize>(
    rows: &[u16],
    panels: BytePanels,
    panel: usize,
    lines: &[u8],
    quarters: Range<usize>,
    tile: &mut Tile,
) {
    let mut codes = rows.as_ptr();
    for run in lines.as_chunks::<{ 2 * LINE }>().0.chunks(M::RUN) {
        let mut sums: [[Accumulator; QUARTERS]; R] = [cast([0_i32; 2 * PANEL]); R];
        for pair in run {
            if R == 1 && panels.streamed {
                prefetch_line(pair.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                prefetch_line(pair.as_ptr().wrapping_add(PREFETCH_DISTANCE + LINE));
            }
            let values = pair.as_chunks::<16>().0;
            for quarter in quarters.clone() {
                let values = [cast(values[quarter]), cast(values[QUARTERS + quarter])];
                for r in 0..R {
                    // SAFETY: each of the `R` rows has eight codes for each pair of lines.
                    unsafe {
                        let codes = vld1q_s8(codes.add(r * panels.depth).cast());
                        M::step(&mut sums[r][quarter], codes, values);
                    }
                }
            }
            codes = codes.wrapping_add(DEPTH_STEP);
        }
        for r in 0..R {
            let low = &mut tile[r].low.as_chunks_mut().0[panel];
            let high = &mut tile[r].high.as_chunks_mut().0[panel];
            // SAFETY: the caller's promise.
            unsafe { flush::<M>(sums[r], low, high) };
        }
    }
}

/// A block's multipliers, each repeated for its column's four bytes.
#[inline]
#[target_feature(enable = "neon")]
fn spread(multipliers: &[u8; PANEL]) -> [int8x16_t; QUARTERS] {
    let all: int8x16_t = cast(*multipliers);
    let (left, right) = (vzip1q_s8(all, all), vzip2q_s8(all, all));
    [
        vzip1q_s8(left, left),
        vzip2q_s8(left, left),
        vzip1q_s8(right, right),
        vzip2q_s8(right, right),
    ]
}

#[inline]
#[target_feature(enable = "neon")]
fn expand_quarter(bytes: [u8; 16], multipliers: int8x16_t) -> [int8x16_t; 2] {
    let scale = |nibbles| {
        vmulq_s8(
            vsubq_s8(vreinterpretq_s8_u8(nibbles), vdupq_n_s8(8)),
            multipliers,
        )
    };
    let bytes = cast(bytes);
    [
        scale(vandq_u8(bytes, vdupq_n_u8(0xf))),
        scale(vshrq_n_u8::<4>(bytes)),
    ]
}

/// # Safety
/// `row` has eight codes for each line of `panel`.
#[target_feature(enable = "neon")]
pub unsafe fn dot_nibbles_plain(
    row: &[u16],
    panel: NibblePanel,
    low: &mut Lanes,
    high: &mut Lanes,
) {
    let zero: [Accumulator; QUARTERS] = cast([0_i32; 2 * PANEL]);
    let (mut sums, mut steps) = (zero, 0);
    let mut codes = row.as_ptr();
    (*low, *high) = ([0; PANEL], [0; PANEL]);
    // SAFETY: the caller's promise.
    unsafe {
        for (multipliers, lines) in panel.blocks() {
            let multipliers = spread(multipliers);
            for line in lines {
                prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                let staged = vld1q_s8(codes.cast());
                for quarter in 0..QUARTERS {
                    let values = expand_quarter(line.as_chunks().0[quarter], multipliers[quarter]);
                    Plain::step(&mut sums[quarter], staged, values);
                }
                codes = codes.add(DEPTH_STEP);
                steps += 1;
                if steps == Plain::RUN {
                    flush::<Plain>(sums, low, high);
                    (sums, steps) = (zero, 0);
                }
            }
        }
        flush::<Plain>(sums, low, high);
    }
}

#[target_feature(enable = "dotprod")]
pub fn dot_nibbles_sdot(row: NibbleRow, panel: NibblePanel, low: &mut Lanes, high: &mut Lanes) {
    let totals = match panel.lines_per_block {
        2 => dot_blocks::<2>(row, panel),
        4 => dot_blocks::<4>(row, panel),
        _ => dot_blocks::<0>(row, panel),
    };
    (*low, *high) = (cast(totals.map(|it| it[0])), cast(totals.map(|it| it[1])));
}

/// `LINES` is the lines in a block, for an unrolled loop, or zero.
#[inline(never)]
#[target_feature(enable = "dotprod")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
fn dot_blocks<const LINES: usize>(row: NibbleRow, panel: NibblePanel) -> [Accumulator; QUARTERS] {
    const WIDEN: [[u8; 4]; PANEL] = {
        let (mut order, mut column) = ([[0xff; 4]; PANEL], 0);
        while column < PANEL {
            order[column][0] = column as u8;
            column += 1;
        }
        order
    };
    let size = if LINES > 0 {
        LINES
    } else {
        panel.lines_per_block
    };
    let steps = row.codes.as_chunks::<DEPTH_STEP>().0.chunks_exact(size);
    let blocks =
        (panel.lines.chunks_exact(size).zip(steps)).zip(panel.multipliers.iter().zip(row.starts));
    let widen: [uint8x16_t; QUARTERS] = std::hint::black_box(cast(WIDEN));
    let mut totals: [Accumulator; QUARTERS] = cast([0_i32; 2 * PANEL]);
    for ((lines, steps), (multipliers, starts)) in blocks {
        let step = |sums: &mut Accumulator, line: &[u8; LINE], codes, quarter: usize| {
            let bytes: uint8x16_t = cast(line.as_chunks::<16>().0[quarter]);
            // SAFETY: the instructions touch only the registers named.
            unsafe {
                // In one block, or the compiler unpacks all quarters first and runs out of registers.
                asm!(
                    "and {first:v}.16b, {second:v}.16b, {mask:v}.16b",
                    "ushr {second:v}.16b, {second:v}.16b, #4",
                    "sdot {low:v}.4s, {first:v}.16b, {codes:v}.4b[0]",
                    "sdot {high:v}.4s, {first:v}.16b, {codes:v}.4b[2]",
                    "sdot {low:v}.4s, {second:v}.16b, {codes:v}.4b[1]",
                    "sdot {high:v}.4s, {second:v}.16b, {codes:v}.4b[3]",
                    low = inout(vreg) sums[0],
                    high = inout(vreg) sums[1],
                    first = out(vreg) _,
                    second = inout(vreg) bytes => _,
                    mask = in(vreg) vdupq_n_u8(0xf),
                    codes = in(vreg) cast::<[u16; DEPTH_STEP], int8x16_t>(codes),
                    options(nomem, nostack, preserves_flags),
                );
            }
        };
        let mut add = |sums: Accumulator, quarter: usize| {
            let factors = widened(multipliers, widen[quarter]);
            for plane in 0..2 {
                totals[quarter][plane] = vmlaq_s32(totals[quarter][plane], sums[plane], factors);
            }
        };
        let prefetch =
            |line: &[u8; LINE]| prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        if LINES > 0 {
            // A quarter at a time, as all four of an unrolled block overflow the registers.
            lines.iter().for_each(prefetch);
            for quarter in 0..QUARTERS {
                let mut sums = loaded(starts);
                for (line, &codes) in lines.iter().zip(steps) {
                    step(&mut sums, line, codes, quarter);
                }
                add(sums, quarter);
            }
        } else {
            let mut sums = [(); QUARTERS].map(|()| loaded(starts));
            for (line, &codes) in lines.iter().zip(steps) {
                prefetch(line);
                for quarter in 0..QUARTERS {
                    step(&mut sums[quarter], line, codes, quarter);
                }
            }
            for quarter in 0..QUARTERS {
                add(sums[quarter], quarter);
            }
        }
    }
    totals
}

/// The `multipliers` that `order` picks. As `asm!` it is not moved ahead, where it would hold a register.
#[inline(always)]
pub(super) fn widened(multipliers: &[u8; PANEL], order: uint8x16_t) -> int32x4_t {
    let factors;
    // SAFETY: the instruction touches only the registers named.
    unsafe {
        asm!(
            "tbl {factors:v}.16b, {{{all:v}.16b}}, {order:v}.16b",
            factors = lateout(vreg) factors,
            all = in(vreg) cast::<_, uint8x16_t>(*multipliers),
            order = in(vreg) order,
            options(nomem, nostack, preserves_flags),
        );
    }
    factors
}

/// A load of its own for each accumulator, as a copy would take a slot of the vector units.
#[inline(always)]
pub(super) fn loaded(starts: &Starts) -> Accumulator {
    let (low, high);
    // SAFETY: it reads the 32 bytes of `starts`.
    unsafe {
        asm!(
            "ldp {low:q}, {high:q}, [{starts}]",
            low = out(vreg) low,
            high = out(vreg) high,
            starts = in(reg) starts,
            options(readonly, nostack, preserves_flags),
        );
    }
    [low, high]
}

/// Gives a generic kernel an entry point in which its instructions may be inlined.
macro_rules! entry {
    ($name:ident, $feature:literal, $multiply:ty) => {
        /// # Safety
        /// As for [`dot_bytes`].
        #[target_feature(enable = $feature)]
        pub unsafe fn $name<const R: usize>(rows: &[u16], panels: BytePanels, tile: &mut Tile) {
            // SAFETY: the caller's promise.
            unsafe { dot_bytes::<$multiply, R>(rows, panels, tile) }
        }
    };
}

entry!(dot_bytes_plain, "neon", Plain);
entry!(dot_bytes_sdot, "dotprod", Sdot);
entry!(dot_bytes_smmla, "i8mm", Smmla);

#[target_feature(enable = "neon")]
pub fn stage(steps: &mut [[u16; DEPTH_STEP]], order: &[u8; 16], bias: u16) {
    for step in steps {
        let codes = vreinterpretq_u8_u16(veorq_u16(cast(*step), vdupq_n_u16(bias)));
        *step = cast(vqtbl1q_u8(codes, cast(*order)));
    }
}

#[target_feature(enable = "neon")]
pub fn expand(panel: NibblePanel, pairs: &mut [[[u8; LINE]; 2]]) {
    let mut pairs = pairs.iter_mut();
    for (multipliers, lines) in panel.blocks() {
        let multipliers = spread(multipliers);
        for (line, [first, second]) in lines.iter().zip(&mut pairs) {
            for (quarter, multipliers) in multipliers.into_iter().enumerate() {
                let values = expand_quarter(line.as_chunks().0[quarter], multipliers);
                first.as_chunks_mut::<16>().0[quarter] = cast(values[0]);
                second.as_chunks_mut::<16>().0[quarter] = cast(values[1]);
            }
        }
    }
}
