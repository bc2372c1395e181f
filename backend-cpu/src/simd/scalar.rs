//! The portable dot products, which define what the others must give.

use super::dot::{BytePanels, DEPTH_STEP, LINE, NibblePanel, PANEL, Tile};

type Lanes = [i32; PANEL];

fn accumulate(codes: &[u16], line: &[u8; LINE], low: &mut Lanes, high: &mut Lanes) {
    for (column, values) in line.as_chunks::<4>().0.iter().enumerate() {
        for (&code, &value) in codes.iter().zip(values) {
            let value = i32::from(value as i8);
            low[column] += i32::from(code & 0xff) * value;
            high[column] += i32::from(code >> 8) * value;
        }
    }
}

fn expand_line(line: &[u8; LINE], multipliers: &[u8; PANEL]) -> [[u8; LINE]; 2] {
    [0, 4].map(|shift| {
        std::array::from_fn(|i| {
            let code = (line[i] >> shift & 0xf).wrapping_sub(8);
            code.wrapping_mul(multipliers[i / 4])
        })
    })
}

pub fn dot_bytes(rows: &[u16], panels: BytePanels, tile: &mut Tile) {
    for (row, sums) in rows.chunks(panels.depth).zip(tile) {
        for panel in 0..panels.count {
            let (mut low, mut high) = ([0; PANEL], [0; PANEL]);
            let lines = panels.lines[panel * panels.stride..].as_chunks().0;
            for (codes, line) in row.chunks(4).zip(lines) {
                accumulate(codes, line, &mut low, &mut high);
            }
            sums.low.as_chunks_mut().0[panel] = low;
            sums.high.as_chunks_mut().0[panel] = high;
        }
    }
}

pub fn dot_nibbles(row: &[u16], panel: NibblePanel, low: &mut Lanes, high: &mut Lanes) {
    (*low, *high) = ([0; PANEL], [0; PANEL]);
    let mut steps = row.chunks(DEPTH_STEP);
    for (multipliers, lines) in panel.blocks() {
        for (line, codes) in lines.iter().zip(&mut steps) {
            let [first, second] = expand_line(line, multipliers);
            accumulate(&codes[..4], &first, low, high);
            accumulate(&codes[4..], &second, low, high);
        }
    }
}

pub fn expand(panel: NibblePanel, pairs: &mut [[[u8; LINE]; 2]]) {
    let mut pairs = pairs.iter_mut();
    for (multipliers, lines) in panel.blocks() {
        for (line, pair) in lines.iter().zip(&mut pairs) {
            *pair = expand_line(line, multipliers);
        }
    }
}
