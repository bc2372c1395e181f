//! AVX2. Its byte multiplication saturates, so bytes widen to 16 bits and meet whole codes.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::dot::{BytePanels, DEPTH_STEP, LINE, NibblePanel, PANEL, Tile, WIDE_RUN};
use super::nibble_row::{NibbleRow, Starts};
use super::prefetch::{PREFETCH_DISTANCE, prefetch_line};

#[target_feature(enable = "avx2")]
pub fn stage(steps: &mut [[u16; DEPTH_STEP]], order: &[u8; 16], bias: u16) {
    let order = _mm256_broadcastsi128_si256(cast(*order));
    let bias = _mm256_set1_epi16(bias as i16);
    let staged = |codes| _mm256_shuffle_epi8(_mm256_xor_si256(codes, bias), order);
    let (pairs, rest) = steps.as_chunks_mut::<2>();
    for pair in pairs {
        *pair = cast(staged(cast(*pair)));
    }
    for step in rest {
        *step = cast::<_, [[u16; DEPTH_STEP]; 2]>(staged(cast([*step; 2])))[0];
    }
}

/// The sums of a panel's two halves, split into parts that cannot overflow.
#[derive(Clone, Copy)]
struct Split {
    low: [__m256i; 2],
    high: [__m256i; 2],
}

impl Split {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn zero() -> Self {
        let zero = [_mm256_setzero_si256(); 2];
        Split {
            low: zero,
            high: zero,
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add(&mut self, half: usize, sums: __m256i) {
        let low = _mm256_and_si256(sums, _mm256_set1_epi32(0xff));
        self.low[half] = _mm256_add_epi32(self.low[half], low);
        self.high[half] = _mm256_add_epi32(self.high[half], _mm256_srai_epi32::<8>(sums));
    }
}

/// For each half of a line, its even and its odd bytes as words.
#[inline]
#[target_feature(enable = "avx2")]
fn widened(line: &[u8; LINE]) -> [[__m256i; 2]; 2] {
    let [left, right]: [__m256i; 2] = cast(*line);
    let even = |half| _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(half));
    [
        [even(left), _mm256_srai_epi16::<8>(left)],
        [even(right), _mm256_srai_epi16::<8>(right)],
    ]
}

#[target_feature(enable = "avx2")]
pub fn widen(lines: &[[u8; LINE]], words: &mut [[u8; 2 * LINE]]) {
    for (words, line) in words.iter_mut().zip(lines) {
        *words = cast(widened(line));
    }
}

/// `SIZE` is 2 for widened panels, and else 1.
///
/// # Safety
/// `rows` holds `R` rows, and `panels` passed the checks of `Cpu::dot_bytes`.
#[target_feature(enable = "avx2")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
pub unsafe fn dot_bytes<const R: usize, const SIZE: usize>(
    rows: &[u16],
    panels: BytePanels,
    tile: &mut Tile,
) {
    let row_stride = panels.depth / 2;
    for panel in 0..panels.count {
        let lines = &panels.lines[panel * panels.stride..][..SIZE * panels.depth * PANEL];
        let mut codes = rows.as_ptr().cast::<i32>();
        let mut totals = [Split::zero(); R];
        for run in (lines.as_chunks::<LINE>().0.as_chunks::<SIZE>().0).chunks(2 * WIDE_RUN) {
            let mut sums = [[_mm256_setzero_si256(); 2]; R];
            for line in run {
                if R == 1 && panels.streamed {
                    prefetch_line(line[0].as_ptr().wrapping_add(PREFETCH_DISTANCE));
                }
                let values = match &line[..] {
                    [bytes] => widened(bytes),
                    words => bytemuck::pod_read_unaligned(words.as_flattened()),
                };
                for r in 0..R {
                    for parity in 0..2 {
                        // SAFETY: each of the `R` rows has two words for each line.
                        let pair = unsafe { codes.add(r * row_stride + parity).read_unaligned() };
                        for half in 0..2 {
                            let products =
                                _mm256_madd_epi16(_mm256_set1_epi32(pair), values[half][parity]);
                            sums[r][half] = _mm256_add_epi32(sums[r][half], products);
                        }
                    }
                }
                codes = codes.wrapping_add(2);
            }
            for r in 0..R {
                totals[r].add(0, sums[r][0]);
                totals[r].add(1, sums[r][1]);
            }
        }
        for r in 0..R {
            tile[r].low.as_chunks_mut::<PANEL>().0[panel] = cast(totals[r].low);
            tile[r].high.as_chunks_mut::<PANEL>().0[panel] = cast(totals[r].high);
        }
    }
}

/// A block's multipliers, one in each 32-bit lane of a panel's two halves.
#[inline]
#[target_feature(enable = "avx2")]
pub fn widen_multipliers(multipliers: &[u8; PANEL]) -> [__m256i; 2] {
    let [first, second]: [i64; 2] = cast(*multipliers);
    let widen = |eight| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(eight));
    [widen(first), widen(second)]
}

/// The lines whose products with a byte plane fit 16 bits, and divide a block.
fn run_length(lines_per_block: usize) -> usize {
    1 << lines_per_block.trailing_zeros().min(2)
}

/// Turns staged `steps` into byte `planes`, of which the high one is signed. Gives each run of
/// lines the starts of its 16-bit sums, and returns the number of runs.
#[target_feature(enable = "avx2")]
pub fn split_planes(
    steps: &[[u16; DEPTH_STEP]],
    lines_per_block: usize,
    planes: &mut [[u16; DEPTH_STEP]],
    starts: &mut [Starts],
) -> usize {
    const FROM_PAIRS: [u8; 16] = [0, 4, 2, 6, 8, 12, 10, 14, 1, 5, 3, 7, 9, 13, 11, 15];
    let length = run_length(lines_per_block);
    let runs = steps
        .chunks_exact(length)
        .zip(planes.chunks_exact_mut(length));
    for ((steps, planes), start) in runs.zip(starts) {
        let (mut low, mut high) = (_mm_setzero_si128(), _mm_setzero_si128());
        for (&step, planes) in steps.iter().zip(planes) {
            *planes = cast(_mm_shuffle_epi8(cast(step), cast(FROM_PAIRS)));
            low = _mm_add_epi16(low, _mm_and_si128(cast(step), _mm_set1_epi16(0xff)));
            high = _mm_add_epi16(high, _mm_srai_epi16::<8>(cast(step)));
        }
        // The first code of each pair goes to a column's first sum, and the second to its second.
        let folded = |sums| {
            let halves = _mm_add_epi16(sums, _mm_shuffle_epi32::<0b01_00_11_10>(sums));
            let all = _mm_add_epi16(halves, _mm_shuffle_epi32::<0b10_11_00_01>(halves));
            _mm_mullo_epi16(all, _mm_set1_epi16(-8))
        };
        *start = cast([folded(low), folded(high)]);
    }
    steps.len() / length
}

#[target_feature(enable = "avx2")]
pub fn dot_nibbles(
    row: NibbleRow,
    panel: NibblePanel,
    low: &mut [i32; PANEL],
    high: &mut [i32; PANEL],
) {
    [*low, *high] = cast(match run_length(panel.lines_per_block) {
        4 => dot_runs::<4, 2>([row; 2], panel),
        2 => dot_runs::<2, 2>([row; 2], panel),
        _ => dot_runs::<1, 2>([row; 2], panel),
    });
}

/// The sums with both planes of the first row, and with the low plane of the second. The panel's
/// blocks have a multiple of four lines.
#[target_feature(enable = "avx2")]
pub fn dot_three_planes(rows: [NibbleRow; 2], panel: NibblePanel) -> [[i32; PANEL]; 3] {
    cast(dot_runs::<4, 3>(rows, panel))
}

/// Nibbles are small enough for the byte multiplication. A run's sums may wrap on the way, and end
/// within 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
fn dot_runs<const LINES: usize, const PLANES: usize>(
    rows: [NibbleRow; 2],
    panel: NibblePanel,
) -> [[__m256i; 2]; PLANES] {
    let zeros = [[_mm256_setzero_si256(); 2]; PLANES];
    let (mask, mut totals) = (_mm256_set1_epi8(0xf), zeros);
    let runs_of = |index: usize| {
        let steps = bytemuck::cast_slice::<_, [i32; 4]>(rows[index].codes);
        steps.as_chunks::<LINES>().0.iter().zip(rows[index].starts)
    };
    let mut runs = (panel.lines.as_chunks::<LINES>().0.iter()).zip(runs_of(0).zip(runs_of(1)));
    for multipliers in panel.multipliers {
        let multipliers = twice(multipliers);
        for (lines, (first, second)) in runs.by_ref().take(panel.lines_per_block / LINES) {
            let (of_plane, mut sums) = ([first, first, second], zeros);
            for plane in 0..PLANES {
                sums[plane] = [_mm256_set1_epi32(of_plane[plane].1[plane % 2][0]); 2];
            }
            for (step, line) in lines.iter().enumerate() {
                prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                let halves: [__m256i; 2] = cast(*line);
                for index in 0..2 {
                    for half in 0..2 {
                        let shifted = [halves[half], _mm256_srli_epi16::<4>(halves[half])];
                        let nibbles = _mm256_and_si256(shifted[index], mask);
                        for plane in 0..PLANES {
                            let word = of_plane[plane].0[step][plane % 2 * 2 + index];
                            let products = match plane % 2 {
                                0 => _mm256_maddubs_epi16(_mm256_set1_epi32(word), nibbles),
                                _ => _mm256_maddubs_epi16(nibbles, _mm256_set1_epi32(word)),
                            };
                            sums[plane][half] = _mm256_add_epi16(sums[plane][half], products);
                        }
                    }
                }
            }
            for plane in 0..PLANES {
                for half in 0..2 {
                    let scaled = _mm256_madd_epi16(sums[plane][half], multipliers[half]);
                    totals[plane][half] = _mm256_add_epi32(totals[plane][half], scaled);
                }
            }
        }
    }
    totals
}

/// A block's multipliers, in both 16-bit halves of each column's lane.
#[inline]
#[target_feature(enable = "avx2")]
fn twice(multipliers: &[u8; PANEL]) -> [__m256i; 2] {
    const SPREAD: [[u8; 4]; PANEL] = spread_order();
    let all = _mm256_broadcastsi128_si256(cast(*multipliers));
    let [left, right]: [__m256i; 2] = cast(SPREAD);
    [
        _mm256_shuffle_epi8(all, left),
        _mm256_shuffle_epi8(all, right),
    ]
}

/// The shuffle that widens each column's byte to two 16-bit copies.
pub const fn spread_order() -> [[u8; 4]; PANEL] {
    let (mut order, mut column) = ([[0; 4]; PANEL], 0);
    while column < PANEL {
        order[column] = [column as u8, 0x80, column as u8, 0x80];
        column += 1;
    }
    order
}

#[target_feature(enable = "avx2")]
pub fn expand(panel: NibblePanel, pairs: &mut [[[u8; LINE]; 2]]) {
    let mut pairs = pairs.iter_mut();
    for (multipliers, lines) in panel.blocks() {
        let [left, right] = twice(multipliers);
        // A nibble times its multiplier is below 256, so one 16-bit product serves two bytes.
        let scale = |bytes, multipliers| {
            let nibbles = _mm256_and_si256(bytes, _mm256_set1_epi8(0xf));
            let offsets = _mm256_mullo_epi16(multipliers, _mm256_set1_epi16(0x0808));
            _mm256_sub_epi8(_mm256_mullo_epi16(nibbles, multipliers), offsets)
        };
        for (line, pair) in lines.iter().zip(&mut pairs) {
            let [a, b]: [__m256i; 2] = cast(*line);
            let (c, d) = (_mm256_srli_epi16::<4>(a), _mm256_srli_epi16::<4>(b));
            *pair = cast([
                scale(a, left),
                scale(b, right),
                scale(c, left),
                scale(d, right),
            ]);
        }
    }
}
