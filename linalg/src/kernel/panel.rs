//! Packs rows of an operand side by side, one to a lane, so that the kernel reads them in order.
//!
//! All of it is inlined into a function with the CPU's features, where its loops become vector code.

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use ndarray::ArrayView2;

use super::Form;
use super::tile::prefetch_line;

/// The longest that a row of integers may be as a vector: no dot product of two such leaves `i32`.
const LONGEST: f32 = 46_000.0;
const LARGEST_CODE: f32 = 32_000.0;
/// Adding this rounds a small number, and leaves it in the low bits as an integer.
const ROUNDER: f32 = 12_582_912.0;

/// Transposes a square of SIMD registers of `LANES` words.
pub(super) trait Transpose<V, const LANES: usize>: Fn([V; LANES]) -> [V; LANES] {}
impl<V, const LANES: usize, F: Fn([V; LANES]) -> [V; LANES]> Transpose<V, LANES> for F {}

/// Packs up to `ROWS` rows of `source` into `words`, with zeros in the other lanes. Returns what
/// each lane's sums are to be multiplied with. `staging` has room for one word for each column.
#[inline(always)]
pub(super) fn pack<V: Pod, const LANES: usize, const ROWS: usize>(
    form: Form,
    words: &mut [[f32; ROWS]],
    source: ArrayView2<f32>,
    staging: &mut [f32],
    transpose: &impl Transpose<V, LANES>,
) -> [f32; ROWS] {
    if form == Form::Float {
        gather(words, source, transpose);
        return [1.0; ROWS];
    }
    let staging = staging.as_chunks_mut::<ROWS>().0;
    gather(staging, source, transpose);
    let depth = source.ncols();
    if depth % 2 == 1 {
        staging[depth] = [0.0; ROWS];
    }
    let values = &staging[..depth.next_multiple_of(2)];
    let scales = integer_scales(values);
    pair(words, values, |value, lane| {
        value.mul_add(scales[lane], ROUNDER).to_bits() & 0xffff
    });
    let mut steps = scales;
    steps.iter_mut().for_each(|step| *step = step.recip());
    steps
}

#[inline(always)]
fn pair<const ROWS: usize>(
    words: &mut [[f32; ROWS]],
    values: &[[f32; ROWS]],
    half: impl Fn(f32, usize) -> u32,
) {
    for (word, [even, odd]) in words.iter_mut().zip(values.as_chunks().0) {
        for lane in 0..ROWS {
            word[lane] = f32::from_bits(half(even[lane], lane) | half(odd[lane], lane) << 16);
        }
    }
}

/// The largest factor that each lane can take, or NaN for a lane that is not finite.
#[inline(always)]
fn integer_scales<const ROWS: usize>(values: &[[f32; ROWS]]) -> [f32; ROWS] {
    let mut peaks = [1e-33_f32; ROWS];
    for word in values {
        for lane in 0..ROWS {
            let (size, peak) = (word[lane].abs(), peaks[lane]);
            peaks[lane] = if size > peak { size } else { peak };
        }
    }
    // Lengths are taken relative to the peak, where squares neither overflow nor vanish.
    let (mut scales, mut squares) = ([0.0; ROWS], [0.0; ROWS]);
    for lane in 0..ROWS {
        scales[lane] = peaks[lane].recip();
    }
    for word in values {
        for lane in 0..ROWS {
            let relative = word[lane] * scales[lane];
            squares[lane] = relative.mul_add(relative, squares[lane]);
        }
    }
    for lane in 0..ROWS {
        let code = LONGEST / squares[lane].sqrt();
        // Unlike `min`, this hands a NaN on.
        scales[lane] *= if code > LARGEST_CODE {
            LARGEST_CODE
        } else {
            code
        };
    }
    scales
}

/// Copies each row of `source` to a lane of `words`, and zeros to the other lanes.
#[inline(always)]
fn gather<V: Pod, const LANES: usize, const ROWS: usize>(
    words: &mut [[f32; ROWS]],
    source: ArrayView2<f32>,
    transpose: &impl Transpose<V, LANES>,
) {
    if source.strides()[1] != 1 {
        // The CPU does not follow so wide a stride by itself.
        let ahead = 16 * source.strides()[1];
        for (word, column) in words.iter_mut().zip(source.columns()) {
            for lane in (0..ROWS + 15).step_by(16) {
                prefetch_line(column.as_ptr().wrapping_offset(ahead).wrapping_add(lane));
            }
            if let Some(whole) = column.to_slice().and_then(<[f32]>::first_chunk) {
                *word = *whole;
            } else {
                *word = [0.0; ROWS];
                (word.iter_mut().zip(column)).for_each(|(lane, &value)| *lane = value);
            }
        }
        return;
    }
    let mut rows = source.rows().into_iter();
    for first_lane in (0..ROWS).step_by(LANES) {
        let rows: [&[f32]; LANES] =
            std::array::from_fn(|_| rows.next().and_then(|row| row.to_slice()).unwrap_or(&[]));
        let squares = words.as_chunks_mut::<LANES>().0.iter_mut();
        for (square, first) in squares.zip((0..source.ncols()).step_by(LANES)) {
            let mut vectors = [V::zeroed(); LANES];
            // The last row is the first to be missing.
            if rows[LANES - 1].len() < first + LANES {
                vectors = padded(&rows, first);
            } else {
                for lane in 0..LANES {
                    vectors[lane] =
                        pod_read_unaligned(cast_slice(&rows[lane][first..first + LANES]));
                }
            }
            let vectors = transpose(vectors);
            for step in 0..LANES {
                square[step][first_lane..][..LANES].copy_from_slice(cast_slice(&[vectors[step]]));
            }
        }
    }
}

/// The square at the edge of `rows` that starts at `first`.
#[cold]
fn padded<V: Pod, const LANES: usize>(rows: &[&[f32]; LANES], first: usize) -> [V; LANES] {
    let mut vectors = [V::zeroed(); LANES];
    for (vector, row) in cast_slice_mut(&mut vectors).chunks_mut(LANES).zip(rows) {
        let rest = row.get(first..).unwrap_or(&[]);
        let count = rest.len().min(LANES);
        vector[..count].copy_from_slice(&rest[..count]);
    }
    vectors
}
