//! AVX-VNNI: a row's two byte planes each meet half a line in one instruction.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::widen_multipliers;
use super::dot::{BytePanels, LINE, NibblePanel, PANEL, Tile};
use super::nibble_row::NibbleRow;
use super::prefetch::{PREFETCH_DISTANCE, prefetch_line};

/// # Safety
/// `rows` holds `R` rows, and `panels` passed the checks of `Cpu::dot_bytes`.
#[target_feature(enable = "avx2,avxvnni")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
pub unsafe fn dot_bytes<const R: usize>(rows: &[u16], panels: BytePanels, tile: &mut Tile) {
    let row_stride = panels.depth / 2;
    for panel in 0..panels.count {
        let lines = &panels.lines[panel * panels.stride..][..panels.depth * PANEL];
        let mut codes = rows.as_ptr().cast::<i32>();
        // A single row has registers to spare, and would wait for its own sums.
        let mut sums = [[[_mm256_setzero_si256(); 2]; 2]; 3];
        for pair in lines.as_chunks::<LINE>().0.as_chunks::<2>().0 {
            for index in 0..2 {
                if R == 1 && panels.streamed {
                    prefetch_line(pair[index].as_ptr().wrapping_add(PREFETCH_DISTANCE));
                }
                let halves: [__m256i; 2] = cast(pair[index]);
                for r in 0..R {
                    for plane in 0..2 {
                        // SAFETY: each of the `R` rows has four words for each pair of lines.
                        let word = unsafe {
                            codes
                                .add(r * row_stride + 2 * plane + index)
                                .read_unaligned()
                        };
                        let sums = &mut sums[if R == 1 { index } else { r }][plane];
                        for half in 0..2 {
                            sums[half] = _mm256_dpbusd_avx_epi32(
                                sums[half],
                                _mm256_set1_epi32(word),
                                halves[half],
                            );
                        }
                    }
                }
            }
            codes = codes.wrapping_add(4);
        }
        if R == 1 {
            sums[0] = [0, 1].map(|plane| {
                [0, 1].map(|half| _mm256_add_epi32(sums[0][plane][half], sums[1][plane][half]))
            });
        }
        for r in 0..R {
            tile[r].low.as_chunks_mut::<PANEL>().0[panel] = cast(sums[r][0]);
            tile[r].high.as_chunks_mut::<PANEL>().0[panel] = cast(sums[r][1]);
        }
    }
}

#[target_feature(enable = "avx2,avxvnni")]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
pub fn dot_nibbles(
    row: NibbleRow,
    panel: NibblePanel,
    low: &mut [i32; PANEL],
    high: &mut [i32; PANEL],
) {
    let (zero, mask) = (_mm256_setzero_si256(), _mm256_set1_epi8(0xf));
    let mut totals = [[zero; 2]; 2];
    let steps: &[[i32; 4]] = bytemuck::cast_slice(row.codes);
    let blocks = steps.chunks_exact(panel.lines_per_block).zip(row.starts);
    for ((multipliers, lines), (steps, starts)) in panel.blocks().zip(blocks) {
        let mut sums = starts.map(|start| [[_mm256_set1_epi32(start[0]), zero]; 2]);
        for (line, words) in lines.iter().zip(steps) {
            prefetch_line(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
            let halves: [__m256i; 2] = cast(*line);
            for half in 0..2 {
                let shifted = [halves[half], _mm256_srli_epi16::<4>(halves[half])];
                for index in 0..2 {
                    let nibbles = _mm256_and_si256(shifted[index], mask);
                    for plane in 0..2 {
                        let (sum, word) = (&mut sums[plane][half][index], words[2 * plane + index]);
                        *sum = _mm256_dpbusd_avx_epi32(*sum, _mm256_set1_epi32(word), nibbles);
                    }
                }
            }
        }
        let multipliers = widen_multipliers(multipliers);
        for plane in 0..2 {
            for half in 0..2 {
                let sum = _mm256_add_epi32(sums[plane][half][0], sums[plane][half][1]);
                let scaled = _mm256_mullo_epi32(sum, multipliers[half]);
                totals[plane][half] = _mm256_add_epi32(totals[plane][half], scaled);
            }
        }
    }
    (*low, *high) = (cast(totals[0]), cast(totals[1]));
}
