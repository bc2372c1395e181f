//! Operators that copy elements, whatever their kind. No output here is empty.

use super::walk;
use crate::PadMode;
use crate::simd::for_pieces;

pub(super) fn transpose<T: Copy + Default + Send + Sync>(
    x: &[T],
    shape: &[usize],
    permutation: &[usize],
) -> Vec<T> {
    /// Rows of the output that are filled together, so that each line of input is fetched once.
    const BAND: usize = 16;

    let permuted = |sizes: &[usize]| {
        permutation
            .iter()
            .map(|&axis| sizes[axis])
            .collect::<Vec<_>>()
    };
    let steps = walk::merge(&permuted(shape), [&permuted(&walk::strides(shape))]);
    let (width, [stride]) = (steps[0].size, steps[0].strides);
    let mut out = vec![T::default(); x.len()];
    for_pieces(&mut out, width * BAND, &|offset, piece| {
        for (index, band) in piece.chunks_mut(width * BAND).enumerate() {
            let first_row = offset / width + index * BAND;
            let mut starts = [0; BAND];
            for (row, start) in starts.iter_mut().enumerate().take(band.len() / width) {
                [*start] = walk::offsets(&steps[1..], first_row + row);
            }
            if stride == 1 {
                for (row, start) in band.chunks_exact_mut(width).zip(starts) {
                    row.copy_from_slice(&x[start..][..width]);
                }
                continue;
            }
            for first in (0..width).step_by(BAND) {
                for (row, start) in band.chunks_exact_mut(width).zip(starts) {
                    for column in first..width.min(first + BAND) {
                        row[column] = x[start + column * stride];
                    }
                }
            }
        }
    });
    out
}

pub(super) fn slice<T: Copy>(
    x: &[T],
    shape: &[usize],
    axis: usize,
    start: usize,
    end: usize,
) -> Vec<T> {
    let inner: usize = shape[axis + 1..].iter().product();
    let mut out = Vec::with_capacity(x.len() / shape[axis] * (end - start));
    for block in x.chunks_exact(shape[axis] * inner) {
        out.extend_from_slice(&block[start * inner..end * inner]);
    }
    out
}

/// `blocks` is the product of the sizes in front of the axis that grows.
pub(super) fn concat<T: Copy>(parts: &[&[T]], blocks: usize) -> Vec<T> {
    let mut out = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    let lengths: Vec<usize> = parts.iter().map(|part| part.len() / blocks).collect();
    for block in 0..blocks {
        for (part, &length) in parts.iter().zip(&lengths) {
            out.extend_from_slice(&part[block * length..][..length]);
        }
    }
    out
}

/// Extends one axis after the other.
pub(super) fn pad<T: Copy>(
    x: &[T],
    shape: &[usize],
    mode: PadMode,
    widths: &[[usize; 2]],
    zero: T,
) -> Vec<T> {
    let mut values = x.to_vec();
    let mut inner = 1;
    for (axis, &[before, after]) in widths.iter().enumerate().rev() {
        let size = shape[axis];
        let padded = before + size + after;
        if padded > size {
            let blocks: usize = shape[..axis].iter().product();
            let mut out = Vec::with_capacity(blocks * padded * inner);
            for block in 0..blocks {
                for index in 0..padded {
                    match source_index(mode, index, before, size) {
                        Some(at) => out.extend(&values[(block * size + at) * inner..][..inner]),
                        None => out.resize(out.len() + inner, zero),
                    }
                }
            }
            values = out;
        }
        inner *= padded;
    }
    values
}

/// What `index` of a padded axis copies, unless it holds zero.
fn source_index(mode: PadMode, index: usize, before: usize, size: usize) -> Option<usize> {
    match mode {
        PadMode::Zero => index.checked_sub(before).filter(|&at| at < size),
        PadMode::Edge => Some(index.saturating_sub(before).min(size - 1)),
        PadMode::Reflect => Some(size - 1 - index.abs_diff(before).abs_diff(size - 1)),
    }
}

/// The indices are known to be in range.
pub(super) fn gather<T: Copy>(table: &[T], width: usize, indices: &[i32]) -> Vec<T> {
    let mut out = Vec::with_capacity(indices.len() * width);
    for &index in indices {
        out.extend_from_slice(&table[index as usize * width..][..width]);
    }
    out
}

/// Folds each window of `x[n, h, w, c]`, starting from the window's first element.
pub(super) fn pool<T: Copy>(
    x: &[T],
    shape: &[usize],
    out_shape: &[usize],
    window: [usize; 2],
    stride: [usize; 2],
    combine: impl Fn(T, T) -> T,
) -> Vec<T> {
    let (height, width, channels) = (shape[1], shape[2], shape[3]);
    let mut out = Vec::with_capacity(out_shape.iter().product());
    for image in x.chunks_exact(height * width * channels) {
        for position in 0..out_shape[1] * out_shape[2] {
            let (top, left) = (
                position / out_shape[2] * stride[0],
                position % out_shape[2] * stride[1],
            );
            let pixel = |tap: usize| {
                let (row, column) = (top + tap / window[1], left + tap % window[1]);
                &image[(row * width + column) * channels..][..channels]
            };
            let start = out.len();
            out.extend_from_slice(pixel(0));
            for tap in 1..window[0] * window[1] {
                for (total, &value) in out[start..].iter_mut().zip(pixel(tap)) {
                    *total = combine(*total, value);
                }
            }
        }
    }
    out
}
