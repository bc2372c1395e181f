//! AVX-512 VNNI: a row's two byte planes each meet a whole line in one instruction.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::dot::{BytePanels, DEPTH_STEP, LINE, NibblePanel, PANEL, Sums, TILE_COLUMNS, Tile};
use super::prefetch::{PREFETCH_DISTANCE, prefetch_line};

/// # Safety
/// `rows` holds `R` rows, and `panels` passed the checks of `Cpu::dot_bytes`.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub unsafe fn dot_bytes<const R: usize>(rows: &[u16], panels: BytePanels, tile: &mut Tile) {
    // SAFETY: the caller's promise, and `C` is the number of panels.
    unsafe {
        match panels.count {
            _ if R == 1 && panels.streamed => dot_stream(rows, panels, &mut tile[0]),
            1 => dot_tile::<R, 1>(rows, panels, tile),
            2 => dot_tile::<R, 2>(rows, panels, tile),
            3 => dot_tile::<R, 3>(rows, panels, tile),
            _ => dot_tile::<R, 4>(rows, panels, tile),
        }
    }
}

/// # Safety
/// As for [`dot_bytes`], with `C` panels.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
unsafe fn dot_tile<const R: usize, const C: usize>(
    rows: &[u16],
    panels: BytePanels,
    tile: &mut Tile,
) {
    let mut low = [[_mm512_setzero_si512(); C]; R];
    let mut high = low;
    let (mut codes, mut lines) = (rows.as_ptr().cast::<i32>(), panels.lines.as_ptr());
    let row_stride = panels.depth / 2;
    for _ in 0..panels.depth / DEPTH_STEP {
        for half in 0..2 {
            let mut values = [_mm512_setzero_si512(); C];
            for c in 0..C {
                let line = lines.wrapping_add(c * panels.stride + half * LINE);
                // SAFETY: each of the `C` panels has two lines for each step.
                values[c] = unsafe { _mm512_loadu_si512(line.cast()) };
            }
            for r in 0..R {
                for (plane, sums) in [(0, &mut low[r]), (2, &mut high[r])] {
                    // SAFETY: each of the `R` rows has four words for each step.
                    let word = unsafe { codes.add(r * row_stride + plane + half).read_unaligned() };
                    for c in 0..C {
                        sums[c] = _mm512_dpbusd_epi32(sums[c], _mm512_set1_epi32(word), values[c]);
                    }
                }
            }
        }
        codes = codes.wrapping_add(4);
        lines = lines.wrapping_add(2 * LINE);
    }
    for r in 0..R {
        for c in 0..C {
            tile[r].low.as_chunks_mut::<PANEL>().0[c] = cast(low[r][c]);
            tile[r].high.as_chunks_mut::<PANEL>().0[c] = cast(high[r][c]);
        }
    }
}

/// Sums for one row and one panel: for each plane, one for each half of a step.
#[derive(Clone, Copy)]
struct RowSums([__m512i; 4]);

impl RowSums {
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn zero() -> Self {
        Self([_mm512_setzero_si512(); 4])
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn step(&mut self, codes: &[u16; DEPTH_STEP], values: [__m512i; 2]) {
        let words: [i32; 4] = cast(*codes);
        for (i, sum) in self.0.iter_mut().enumerate() {
            *sum = _mm512_dpbusd_epi32(*sum, _mm512_set1_epi32(words[i]), values[i % 2]);
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn planes(self) -> ([i32; PANEL], [i32; PANEL]) {
        let [a, b, c, d] = self.0;
        (cast(_mm512_add_epi32(a, b)), cast(_mm512_add_epi32(c, d)))
    }
}

/// Reads one panel after the other, as memory delivers a single stream fastest.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn dot_stream(row: &[u16], panels: BytePanels, out: &mut Sums) {
    for panel in 0..panels.count {
        let mut sums = RowSums::zero();
        let steps = panels.lines[panel * panels.stride..]
            .as_chunks::<{ 2 * LINE }>()
            .0;
        for (codes, lines) in row.as_chunks().0.iter().zip(steps) {
            prefetch_line(lines.as_ptr().wrapping_add(PREFETCH_DISTANCE));
            prefetch_line(lines.as_ptr().wrapping_add(PREFETCH_DISTANCE + LINE));
            sums.step(codes, cast(*lines));
        }
        (
            out.low.as_chunks_mut().0[panel],
            out.high.as_chunks_mut().0[panel],
        ) = sums.planes();
    }
}

/// A block's multipliers, ready to turn nibbles into signed bytes.
#[derive(Clone, Copy)]
struct Expander {
    multipliers: __m512i,
    offsets: __m512i,
}

impl Expander {
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn new(multipliers: &[u8; PANEL]) -> Self {
        const SPREAD: [[u8; 4]; PANEL] = super::avx2::spread_order();
        let multipliers =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*multipliers)), cast(SPREAD));
        let offsets = _mm512_mullo_epi16(multipliers, _mm512_set1_epi16(0x0808));
        Expander {
            multipliers,
            offsets,
        }
    }

    /// A nibble times its multiplier is below 256, so one 16-bit product serves two bytes.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn expand(self, line: &[u8; LINE]) -> [__m512i; 2] {
        let scale = |bytes| {
            let nibbles = _mm512_and_si512(bytes, _mm512_set1_epi8(0xf));
            _mm512_sub_epi8(_mm512_mullo_epi16(nibbles, self.multipliers), self.offsets)
        };
        let line = cast(*line);
        [scale(line), scale(_mm512_srli_epi16::<4>(line))]
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub fn dot_nibbles(
    row: &[u16],
    panel: NibblePanel,
    low: &mut [i32; PANEL],
    high: &mut [i32; PANEL],
) {
    let sums = match panel.lines_per_block {
        2 => dot_blocks::<2>(row, panel),
        4 => dot_blocks::<4>(row, panel),
        _ => dot_blocks::<0>(row, panel),
    };
    (*low, *high) = sums.planes();
}

/// `LINES` is the lines in a block, for an unrolled loop, or zero.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn dot_blocks<const LINES: usize>(row: &[u16], panel: NibblePanel) -> RowSums {
    let size = if LINES > 0 {
        LINES
    } else {
        panel.lines_per_block
    };
    let blocks = panel
        .lines
        .chunks_exact(size)
        .zip(row.as_chunks().0.chunks_exact(size));
    let mut sums = RowSums::zero();
    for (multipliers, (lines, codes)) in panel.multipliers.iter().zip(blocks) {
        let expander = Expander::new(multipliers);
        for (line, codes) in lines.iter().zip(codes) {
            prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
            sums.step(codes, expander.expand(line));
        }
    }
    sums
}

#[target_feature(enable = "avx512f,avx512bw")]
pub fn expand(panel: NibblePanel, pairs: &mut [[[u8; LINE]; 2]]) {
    let mut pairs = pairs.iter_mut();
    for (multipliers, lines) in panel.blocks() {
        let expander = Expander::new(multipliers);
        for (line, pair) in lines.iter().zip(&mut pairs) {
            *pair = cast(expander.expand(line));
        }
    }
}

/// Does the work of `Cpu::interleave` for 8-bit codes, 64 columns at a time.
#[target_feature(enable = "avx512f,avx512bw")]
pub fn interleave(source: super::Strided<u8>, panels: &mut [u8], stride: usize) {
    // Unpacking works within 128-bit lanes, so columns are first dealt out to the lanes.
    let deal = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    let ahead = source.lookahead();
    for row in (0..source.rows).step_by(4) {
        let codes = |i: usize| {
            let row = (row + i).min(source.rows - 1);
            &source.codes[row * source.stride..][..source.columns]
        };
        let rows = [codes(0), codes(1), codes(2), codes(3)];
        for first_column in (0..source.columns).step_by(TILE_COLUMNS) {
            let width = TILE_COLUMNS.min(source.columns - first_column);
            let load = |row: &[u8]| {
                let codes = row.as_ptr().wrapping_add(first_column);
                prefetch_line(codes.wrapping_add(ahead));
                prefetch_line(codes.wrapping_add(ahead + width - 1));
                // SAFETY: the mask enables only the `width` bytes that `row` has from there.
                let codes = unsafe {
                    _mm512_maskz_loadu_epi8(u64::MAX >> (TILE_COLUMNS - width), codes.cast())
                };
                _mm512_permutexvar_epi32(deal, _mm512_xor_si512(codes, _mm512_set1_epi8(-128)))
            };
            let (a, b, c, d) = (load(rows[0]), load(rows[1]), load(rows[2]), load(rows[3]));
            let (ab_low, ab_high) = (_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi8(c, d), _mm512_unpackhi_epi8(c, d));
            let lines = [
                _mm512_unpacklo_epi16(ab_low, cd_low),
                _mm512_unpackhi_epi16(ab_low, cd_low),
                _mm512_unpacklo_epi16(ab_high, cd_high),
                _mm512_unpackhi_epi16(ab_high, cd_high),
            ];
            for (i, line) in lines.into_iter().enumerate() {
                if i * PANEL < width {
                    let at = (first_column / PANEL + i) * stride + row * PANEL;
                    panels[at..][..LINE].copy_from_slice(&cast::<_, [u8; LINE]>(line));
                }
            }
        }
    }
}
