//! Each kernel of each instruction set that this CPU has, against plain arithmetic.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::dot::{
    BytePanels, DEPTH_STEP, LINE, MAX_DEPTH, PANEL, Sums, TILE_COLUMNS, TILE_PANELS, TILE_ROWS,
};
use super::finish::{Scaling, Target, Terms};
use super::lanes::{self, Term};
use super::lattice::GroupSums;
use super::nibble_row::NibbleRow;
use super::{Cpu, Isa, Strided};
use crate::code::{Code, Encoding};
use crate::weights::{Channel, Lattice, Layout, Packing};

fn for_seeds(seeds: u64, test: impl Fn(&mut ChaCha8Rng)) {
    (0..seeds).for_each(|seed| test(&mut ChaCha8Rng::seed_from_u64(seed)));
}

/// Values from all of `low..=high`, or only from its ends, where sums overflow first.
fn values(rng: &mut ChaCha8Rng, len: usize, low: i32, high: i32) -> Vec<i32> {
    let kind = rng.random_range(0..5);
    let mut value = || match kind {
        0 => low,
        1 => high,
        2 => [low, high][rng.random_range(0..2)],
        _ => rng.random_range(low..=high),
    };
    (0..len).map(|_| value()).collect()
}

fn codes(rng: &mut ChaCha8Rng, len: usize) -> Vec<u16> {
    let values = values(rng, len, 0, 0xffff).into_iter();
    values.map(|code| code as u16).collect()
}

fn encoding(rng: &mut ChaCha8Rng) -> Encoding {
    let max = *[0xff, 0xffff, 0xffff].choose(rng).unwrap();
    Encoding {
        scale: rng.random_range(1.0..30.0) / f32::from(max),
        zero: rng.random_range(0..=max),
        max,
    }
}

fn staged(cpu: Cpu, codes: &[u16]) -> Vec<u16> {
    let mut staged = codes.to_vec();
    cpu.stage(&mut staged);
    staged
}

fn dot(cpu: Cpu, row: &[u16], column: impl Iterator<Item = i32>) -> f64 {
    let steps = row.iter().map(|&c| i64::from(c) - i64::from(cpu.bias()));
    let products = steps.zip(column).map(|(a, b)| a * i64::from(b));
    products.sum::<i64>() as f64
}

fn pack(layout: Layout, values: &[i32], multipliers: &[u8]) -> Vec<u8> {
    let blocks = multipliers.len() / layout.channels;
    let mut channels = values
        .chunks(layout.depth)
        .enumerate()
        .map(|(index, values)| Channel {
            values,
            multipliers: &multipliers[index * blocks..][..blocks],
            scale: 1.0,
        });
    let mut packed = vec![0; layout.bytes()];
    for panel in packed.chunks_exact_mut(layout.stride) {
        layout.pack(channels.by_ref().take(PANEL), panel);
    }
    packed
}

/// `columns` holds one column after the other.
fn check_bytes(rows: &[u16], columns: &[i32], depth: usize, streamed: bool) {
    let layout = Layout::new(Packing::Bytes, columns.len() / depth, depth);
    let packed = pack(layout, columns, &[]);
    let panels = BytePanels {
        lines: &packed[layout.header..],
        stride: layout.stride,
        count: layout.panels(),
        depth,
        streamed,
        widened: false,
    };
    for (cpu, widens) in Cpu::all().flat_map(|cpu| [(cpu, false), (cpu, true)]) {
        let (mut tile, mut room) = ([Sums::ZERO; TILE_ROWS], vec![1; 2 * packed.len()]);
        let panels = if widens {
            cpu.widen(panels, &mut room)
        } else {
            panels
        };
        cpu.dot_bytes(&staged(cpu, rows), panels, &mut tile);
        for (row, sums) in rows.chunks(depth).zip(&tile) {
            for (index, column) in columns.chunks(depth).enumerate() {
                let expected = dot(cpu, row, column.iter().copied());
                assert_eq!(sums.total(index), expected, "{cpu:?}, depth {depth}");
            }
        }
    }
}

/// Checks the product with one panel, and its expansion to bytes.
fn check_nibbles(row: &[u16], columns: &[i32], multipliers: &[u8], block: usize) {
    let depth = row.len();
    let layout = Layout::new(Packing::Nibbles { block }, columns.len() / depth, depth);
    let packed = pack(layout, columns, multipliers);
    let products: Vec<i32> = (columns.iter().enumerate())
        .map(|(index, &value)| value * i32::from(multipliers[index / block]))
        .collect();
    let byte_layout = Layout::new(Packing::Bytes, layout.channels, depth);
    let bytes = pack(byte_layout, &products, &[]);
    for cpu in Cpu::all() {
        let (mut sums, panel) = (Sums::ZERO, layout.nibbles(&packed, block));
        let (staged, mut room) = (staged(cpu, row), vec![[[1; 4]; 2]; NibbleRow::room(depth)]);
        let ready = cpu.nibble_row(&staged, panel.lines_per_block, &mut room);
        cpu.dot_nibbles(ready, panel, &mut sums, 1);
        for (index, column) in products.chunks(depth).enumerate() {
            let expected = dot(cpu, row, column.iter().copied());
            assert_eq!(sums.total(PANEL + index), expected, "{cpu:?}, {layout:?}");
        }
        let mut expanded = vec![1; depth * PANEL];
        cpu.expand(panel, &mut expanded);
        assert!(expanded == bytes[byte_layout.header..], "{cpu:?}");
    }
}

#[test]
fn products_with_lattices_are_exact() {
    for_seeds(60, |rng| {
        let generators = [
            [1, 4, 1, 4, 1, 4, 1, 4],
            [1, 3, 5, 7, 1, 3, 5, 7],
            [1, 2, 2, 3, 3, 4, 4, 5],
        ];
        let (group, generator) = *Vec::from_iter([2, 4, 8].into_iter().zip(generators))
            .choose(rng)
            .unwrap();
        let (lattice, depth) = (
            Lattice { group, generator },
            Lattice::TILE * rng.random_range(1..24),
        );
        let layout = Layout::new(Packing::Lattice(lattice), 1, depth);
        // With these coarse codes, every shift leaves a value within its byte.
        let nibbles = [values(rng, depth, -4, 4), values(rng, depth / group, -8, 7)].concat();
        let channel = Channel {
            values: &nibbles,
            multipliers: &[],
            scale: 1.0,
        };
        let mut packed = vec![0; layout.bytes()];
        layout.pack([channel].into_iter(), &mut packed);
        let value = |at: usize| {
            16 * nibbles[at] + i32::from(generator[at % 8]) * nibbles[depth + at / group]
        };
        let (row, panel) = (codes(rng, depth), layout.lattice(&packed, lattice));
        for cpu in Cpu::all() {
            let [mut for_row, mut for_groups] =
                [NibbleRow::room(depth), GroupSums::room(lattice, depth)]
                    .map(|it| vec![[[1; 4]; 2]; it]);
            let (staged, [mut sums, mut spare]) = (staged(cpu, &row), [Sums::ZERO; 2]);
            let ready = cpu.nibble_row(&staged, depth / DEPTH_STEP, &mut for_row);
            let groups = cpu.group_sums(lattice, &row, &mut for_groups);
            cpu.dot_lattice((ready, groups), panel, [&mut sums, &mut spare], 2);
            assert_eq!(
                sums.total(2 * PANEL),
                dot(cpu, &row, (0..depth).map(value)),
                "{cpu:?}"
            );
            let mut bytes = vec![0; depth * PANEL];
            cpu.expand_lattice(panel, &mut bytes);
            assert!(
                (0..depth).all(|at| bytes[at / 4 * LINE + at % 4] == value(at) as u8),
                "{cpu:?}"
            );
        }
    });
}

/// QEMU's CPU models must really select the kernels that they are there to test.
#[test]
fn the_best_instruction_set_is_the_last_or_the_one_named() {
    let last = Isa::available().last().unwrap().to_string();
    let expected = std::env::var("PTERO_TEST_ISA").unwrap_or(last);
    assert_eq!(Isa::best().to_string(), expected);
}

#[test]
fn products_with_bytes_are_exact() {
    for_seeds(80, |rng| {
        let depth = DEPTH_STEP * rng.random_range(1..80);
        let rows = rng.random_range(1..=TILE_ROWS);
        let columns = rng.random_range(1..=TILE_PANELS * PANEL);
        let rows = codes(rng, rows * depth);
        let columns = values(rng, columns * depth, -128, 127);
        check_bytes(&rows, &columns, depth, rng.random());
    });
}

#[test]
fn products_with_nibbles_are_exact() {
    for_seeds(80, |rng| {
        let block = *[8, 16, 24, 32, 32, 64, 128, 576].choose(rng).unwrap();
        let (blocks, columns) = (rng.random_range(1..8), rng.random_range(1..=PANEL));
        let multipliers = values(rng, columns * blocks, 1, 16).into_iter();
        let multipliers: Vec<u8> = multipliers.map(|value| value as u8).collect();
        let row = codes(rng, blocks * block);
        let columns = values(rng, columns * row.len(), -8, 7);
        check_nibbles(&row, &columns, &multipliers, block);
    });
}

#[test]
fn the_longest_products_do_not_overflow() {
    for code in [0, 0xffff] {
        let row = vec![code; MAX_DEPTH];
        let ends = |low, high| [vec![low; MAX_DEPTH], vec![high; MAX_DEPTH]].concat();
        check_bytes(&row, &ends(-128, 127), MAX_DEPTH, false);
        for block in [32, MAX_DEPTH] {
            check_nibbles(&row, &ends(-8, 7), &vec![16; 2 * MAX_DEPTH / block], block);
        }
    }
}

fn check_interleave<T: Code>(rng: &mut ChaCha8Rng) {
    let (rows, columns) = (rng.random_range(1..20), rng.random_range(1..150));
    let stride = columns + rng.random_range(0..3_usize);
    let codes: Vec<T> = (0..(rows - 1) * stride + columns)
        .map(|_| T::narrow(rng.random()))
        .collect();
    let source = Strided {
        codes: &codes,
        stride,
        rows,
        columns,
    };
    let panel_stride = rows.div_ceil(4) * LINE;
    for (cpu, byte) in Cpu::all().flat_map(|cpu| (0..size_of::<T>()).map(move |b| (cpu, b))) {
        let mut panels = vec![0; columns.div_ceil(PANEL) * panel_stride];
        cpu.interleave(source, byte as u32, &mut panels, panel_stride);
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |c| (row, c))) {
            let at = column / PANEL * panel_stride + row / 4 * LINE + column % PANEL * 4 + row % 4;
            let expected = codes[row * stride + column].widen().to_le_bytes()[byte] ^ 0x80;
            assert_eq!(panels[at], expected, "{cpu:?}, {rows} by {columns}");
        }
    }
}

#[test]
fn interleaving_puts_each_byte_in_its_place() {
    for_seeds(40, check_interleave::<u8>);
    for_seeds(40, check_interleave::<u16>);
}

/// `out` is the rounding of `steps`, give or take the error of `f32`.
fn assert_rounded(out: u16, steps: f64, to: Encoding, context: impl std::fmt::Debug) {
    let exact = (steps + f64::from(to.zero)).clamp(0.0, to.max.into());
    assert!(
        (f64::from(out) - exact).abs() < 0.53,
        "{out} for {exact}: {context:?}"
    );
}

#[test]
fn sums_become_the_same_codes_whatever_the_bias() {
    for_seeds(100, |rng| {
        let (depth, count) = (
            DEPTH_STEP * rng.random_range(1..9),
            rng.random_range(1..=TILE_COLUMNS),
        );
        let (row, columns) = (codes(rng, depth), values(rng, count * depth, -128, 127));
        let layout = Layout::new(Packing::Bytes, count, depth);
        let packed = pack(layout, &columns, &[]);
        let panels = BytePanels {
            widened: false,
            lines: &packed[layout.header..],
            stride: layout.stride,
            count: layout.panels(),
            depth,
            streamed: false,
        };
        let anywhere = rng.random();
        let scaling = Scaling {
            zero: *[0, 0x8000, 0x8080, anywhere].choose(rng).unwrap(),
            coarse: rng.random(),
            dropped_bits: 0,
            factor: *[1e-2, 1e-3, 1e-5].choose(rng).unwrap(),
            to: encoding(rng),
        };
        let out = agreed(|cpu| {
            let mut terms: [Terms; TILE_PANELS] = bytemuck::Zeroable::zeroed();
            for (panel, terms) in packed.chunks(layout.stride).zip(&mut terms) {
                let sums: [i32; PANEL] = bytemuck::pod_read_unaligned(&panel[..LINE]);
                let sums = sums.map(|sum| sum * i32::from(scaling.needs_sums(cpu)));
                scaling.terms(cpu, &sums, &[1.0; PANEL], terms);
            }
            let (mut tile, mut out) = ([Sums::ZERO; TILE_ROWS], vec![0; count]);
            cpu.dot_bytes(&staged(cpu, &row), panels, &mut tile);
            let target = Target {
                rows: &mut [&mut out],
                bias: None,
            };
            scaling.finish(cpu, (&tile, None), &terms, &[0.0], target);
            out
        });
        for (out, column) in out.into_iter().zip(columns.chunks(depth)) {
            let scalar = Cpu::new(Isa::Scalar).unwrap();
            let products = dot(scalar, &row, column.iter().copied()) as i64;
            let offset = i64::from(scaling.zero) * i64::from(column.iter().sum::<i32>());
            let sum = match scaling.coarse {
                true => (products & !255) + ((127 - offset) & !255),
                false => products - offset,
            };
            assert_rounded(
                out,
                sum as f64 * f64::from(scaling.factor),
                scaling.to,
                scaling,
            );
        }
    });
}

/// What `run` gives, after checking that it is the same for every instruction set.
fn agreed<T: PartialEq + std::fmt::Debug>(run: impl Fn(Cpu) -> T) -> T {
    let reference = run(Cpu::new(Isa::Scalar).unwrap());
    Cpu::all().for_each(|cpu| assert_eq!(run(cpu), reference, "{cpu:?}"));
    reference
}

#[test]
fn loops_over_codes_agree_and_round_as_stated() {
    for_seeds(60, |rng| {
        let len = rng.random_range(1..200);
        let (a, b) = (codes(rng, len), codes(rng, len));
        let (from, to) = ([encoding(rng), encoding(rng)], encoding(rng));
        let factor: f32 = rng.random_range(0.01..1.5);
        let terms = from.map(|encoding| Term { encoding, factor });
        let check = |run: &dyn Fn(Cpu, &mut [u16]), steps: &dyn Fn(f64, f64) -> f64| {
            let out = agreed(|cpu| {
                let mut out = vec![0; len];
                run(cpu, &mut out);
                out
            });
            for (i, out) in out.into_iter().enumerate() {
                let (a, b) = (from[0].steps(a[i]), from[1].steps(b[i]));
                assert_rounded(out, steps(a.into(), b.into()), to, (a, b));
            }
        };
        let (wide, exact) = (f64::from(to.is_wide()), f64::from(factor));
        let sum = |a, b| (a + b) * exact;
        check(&|cpu, out| lanes::add(cpu, &a, &b, terms, to, out), &sum);
        let exact_terms = from.map(|encoding| Term {
            encoding,
            factor: exact,
        });
        check(
            &|cpu, out| lanes::add_f64(cpu, &a, &b, exact_terms, to, out),
            &sum,
        );
        let small = factor / 65536.0;
        let product = |a, b| a * b * f64::from(small);
        check(
            &|cpu, out| lanes::multiply(cpu, &a, &b, from, small, to, out),
            &product,
        );
        check(
            &|cpu, out| lanes::multiply_down(cpu, &a, &b, from, small, to, out),
            &|a, b| product(a, b) - 0.5 * wide,
        );
        check(
            &|cpu, out| lanes::requantize(cpu, &a, from[0].zero, terms[0], to, out),
            &|a, _| a.max(0.0) * exact,
        );
        let slope = Term {
            factor: factor / 1024.0,
            ..terms[0]
        };
        check(
            &|cpu, out| lanes::sigmoid(cpu, &a, slope, to.max.into(), to, out),
            &|a, _| f64::from(to.max) / (1.0 + (-a * exact / 1024.0).exp2()) - wide,
        );
    });
}

#[test]
fn reductions_and_exponentials_agree_and_are_right() {
    for_seeds(60, |rng| {
        let (len, zero): (usize, u16) = (rng.random_range(1..300), rng.random());
        let codes = codes(rng, len);
        let each = || codes.iter().map(|&code| u64::from(code));
        let max = agreed(|cpu| lanes::max(cpu, &codes));
        assert_eq!(each().max(), Some(max.into()));
        assert_eq!(
            each().sum::<u64>(),
            agreed(|cpu| lanes::sum(cpu, &codes)).into()
        );
        let squares = each().map(|code| code.abs_diff(zero.into()).pow(2));
        assert_eq!(
            squares.sum::<u64>(),
            agreed(|cpu| lanes::sum_of_squares(cpu, &codes, zero))
        );

        let halvings: f32 = rng.random_range(1e-5..1e-3);
        let (sum, powers) = agreed(|cpu| {
            let mut powers = codes.clone();
            (lanes::exponentials(cpu, &mut powers, max, halvings), powers)
        });
        assert_eq!(sum, powers.iter().map(|&power| u32::from(power)).sum());
        for (&power, &code) in powers.iter().zip(&codes) {
            let exact = (15.0 - f64::from(max - code) * f64::from(halvings)).exp2();
            assert!(
                (-0.03..1.03).contains(&(exact - f64::from(power))),
                "{power} for {exact}"
            );
        }
    });
}
