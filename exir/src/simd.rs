//! Runs plain loops on the widest vectors that the CPU has, and on all cores.
//!
//! The loops use no fused multiply-add and a fixed order of summation, so every CPU gives the
//! same result.

pub(crate) use ptero_linalg::vectorized;
use rayon::prelude::*;

/// Elements in one parallel task: enough to pay for the task, and few enough to stay in cache.
const TASK_ELEMENTS: usize = 1 << 14;
const LANES: usize = 32;

/// Calls `work(offset, piece)` on pieces of `out` that are whole multiples of `unit` elements, in
/// parallel if there are many.
pub(crate) fn for_pieces<T: Send>(
    out: &mut [T],
    unit: usize,
    work: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    if out.len() <= 4 * TASK_ELEMENTS {
        return work(0, out);
    }
    let length = TASK_ELEMENTS.next_multiple_of(unit);
    out.par_chunks_mut(length)
        .enumerate()
        .for_each(|(index, piece)| work(index * length, piece));
}

/// `convert` applied to every element.
#[inline(always)]
pub(crate) fn map<A: Copy + Sync, B: Copy + Default + Send>(
    source: &[A],
    convert: impl Fn(A) -> B + Sync + Copy,
) -> Vec<B> {
    let mut out = vec![B::default(); source.len()];
    for_pieces(&mut out, 1, &|offset, piece| {
        let source = &source[offset..];
        vectorized(
            #[inline(always)]
            move || {
                for (out, &value) in piece.iter_mut().zip(source) {
                    *out = convert(value);
                }
            },
        )
    });
    out
}

/// Combines `term` of every element, in independent lanes so that the loop vectorizes.
#[inline(always)]
pub(crate) fn reduce(
    values: &[f32],
    identity: f32,
    term: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [identity; LANES];
    let (blocks, rest) = values.as_chunks::<LANES>();
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(block[lane]));
        }
    }
    let mut total = identity;
    for lane in lanes {
        total = combine(total, lane);
    }
    for &value in rest {
        total = combine(total, term(value));
    }
    total
}

/// `eˣ` to about one part in ten million, for `x` up to 60, and zero below -60.
///
/// The cut keeps denormal numbers, which are very slow, out of this and later operators.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LIMIT: f32 = 60.0;
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, the first of which has exact products with small integers.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let clamped = x.clamp(-LIMIT, LIMIT);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = clamped - power * LN_2[0] - power * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -LIMIT { 0.0 } else { series * scale }
}
