//! AVX2. Its byte multiplication saturates, so values widen to 16 bits and meet whole codes.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::dot::{BytePanels, DEPTH_STEP, LINE, NibblePanel, PANEL, Tile, WIDE_RUN};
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

/// # Safety
/// `rows` holds `R` rows, and `panels` passed the checks of `Cpu::dot_bytes`.
#[target_feature(enable = "avx2")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
pub unsafe fn dot_bytes<const R: usize>(rows: &[u16], panels: BytePanels, tile: &mut Tile) {
    let row_stride = panels.depth / 2;
    for panel in 0..panels.count {
        let lines = &panels.lines[panel * panels.stride..][..panels.depth * PANEL];
        let mut codes = rows.as_ptr().cast::<i32>();
        let mut totals = [Split::zero(); R];
        for run in lines.as_chunks::<LINE>().0.chunks(2 * WIDE_RUN) {
            let mut sums = [[_mm256_setzero_si256(); 2]; R];
            for line in run {
                if R == 1 && panels.streamed {
                    prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                }
                let halves: [__m256i; 2] = cast(*line);
                let widen = |v| {
                    [
                        _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(v)),
                        _mm256_srai_epi16::<8>(v),
                    ]
                };
                let values = [widen(halves[0]), widen(halves[1])];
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
fn widen_multipliers(multipliers: &[u8; PANEL]) -> [__m256i; 2] {
    let [first, second]: [i64; 2] = cast(*multipliers);
    let widen = |eight| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(eight));
    [widen(first), widen(second)]
}

/// # Safety
/// `row` has eight codes for each line of `panel`.
#[target_feature(enable = "avx2")]
pub unsafe fn dot_nibbles(
    row: &[u16],
    panel: NibblePanel,
    low: &mut [i32; PANEL],
    high: &mut [i32; PANEL],
) {
    let mut totals = Split::zero();
    let mut codes = row.as_ptr().cast::<[i32; 4]>();
    for (multipliers, lines) in panel.blocks() {
        let multipliers = widen_multipliers(multipliers);
        for run in lines.chunks(WIDE_RUN) {
            let mut sums = [_mm256_setzero_si256(); 2];
            for line in run {
                prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                // SAFETY: the row has four words for each line.
                let pairs = unsafe { codes.read_unaligned() };
                let halves: [__m256i; 2] = cast(*line);
                for (sum, half) in sums.iter_mut().zip(halves) {
                    let signed = _mm256_xor_si256(half, _mm256_set1_epi8(0x88_u8 as i8));
                    let top = |nibbles, pair| {
                        _mm256_madd_epi16(_mm256_srai_epi16::<12>(nibbles), _mm256_set1_epi32(pair))
                    };
                    let first = _mm256_add_epi32(
                        top(_mm256_slli_epi16::<12>(signed), pairs[0]),
                        top(_mm256_slli_epi16::<4>(signed), pairs[1]),
                    );
                    let second = _mm256_add_epi32(
                        top(_mm256_slli_epi16::<8>(signed), pairs[2]),
                        top(signed, pairs[3]),
                    );
                    *sum = _mm256_add_epi32(*sum, _mm256_add_epi32(first, second));
                }
                codes = codes.wrapping_add(1);
            }
            totals.add(0, _mm256_mullo_epi32(sums[0], multipliers[0]));
            totals.add(1, _mm256_mullo_epi32(sums[1], multipliers[1]));
        }
    }
    (*low, *high) = (cast(totals.low), cast(totals.high));
}

#[target_feature(enable = "avx2")]
pub fn expand(panel: NibblePanel, pairs: &mut [[[u8; LINE]; 2]]) {
    let mut pairs = pairs.iter_mut();
    for (multipliers, lines) in panel.blocks() {
        let twice = |m| _mm256_or_si256(m, _mm256_slli_epi32::<16>(m));
        let [left, right] = widen_multipliers(multipliers);
        let (left, right) = (twice(left), twice(right));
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
