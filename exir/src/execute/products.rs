//! Operators that are matrix products. No output here is empty.

use ndarray::{ArrayView2, ArrayViewMut2, Axis, aview1};
use rayon::prelude::*;

use crate::linalg::{Precision, Update};
use crate::{Data, Tensor};

/// Output channels of a quantized weight that are dequantized at once.
const CHANNEL_TILE: usize = 256;

/// Writes `x · weightᵀ` to `out`. All axes of the weight but the first count as its columns.
pub(super) fn linear(out: &mut [f32], x: &[f32], weight: &Tensor, precision: Precision) {
    let channels = weight.shape()[0];
    let columns = weight.shape()[1..].iter().product();
    let rows = out.len() / channels;
    let (mut out, x) = (matrix_mut(out, rows, channels), matrix(x, rows, columns));
    let Data::Weight(quantized) = weight.data() else {
        return precision.gemm(
            out,
            x,
            matrix(&weight.to_real(), channels, columns).t(),
            1.0,
            Update::Overwrite,
        );
    };
    let tiles: Vec<_> = out.axis_chunks_iter_mut(Axis(1), CHANNEL_TILE).collect();
    let threads = (rayon::current_num_threads() / tiles.len()).max(1);
    tiles
        .into_par_iter()
        .enumerate()
        .for_each_init(Vec::new, |real, (index, out)| {
            let count = out.ncols();
            real.resize(count * columns, 0.0);
            quantized.dequantize_into(index * CHANNEL_TILE, real);
            precision.gemm_on(
                threads,
                out,
                x,
                matrix(real, count, columns).t(),
                1.0,
                Update::Overwrite,
            );
        });
}

/// Writes the grouped product of `a[.., m, k]` and `b[.., k, n]` to `out`.
pub(super) fn matmul(
    out: &mut [f32],
    a: &[f32],
    b: &[f32],
    b_shape: &[usize],
    precision: Precision,
) {
    let (groups, &[k, n]) = b_shape.split_last_chunk().expect("the rank was checked");
    let groups: usize = groups.iter().product();
    // The heads of one group are adjacent, so together they are one taller matrix.
    let rows = out.len() / groups / n;
    let threads = rayon::current_num_threads();
    let threads = if groups.is_multiple_of(threads) {
        1
    } else {
        threads
    };
    out.par_chunks_mut(rows * n)
        .enumerate()
        .for_each(|(group, out)| {
            let a = matrix(&a[group * rows * k..][..rows * k], rows, k);
            let b = matrix(&b[group * k * n..][..k * n], k, n);
            precision.gemm_on(
                threads,
                matrix_mut(out, rows, n),
                a,
                b,
                1.0,
                Update::Overwrite,
            );
        });
}

/// Convolves image by image: each window becomes a row, and the rest is a matrix product.
pub(super) fn conv2d(
    x: &[f32],
    shape: &[usize],
    weight: &Tensor,
    out_shape: &[usize],
    stride: [usize; 2],
    padding: [usize; 2],
) -> Vec<f32> {
    let &[_, height, width, channels] = shape else {
        unreachable!("the rank was checked");
    };
    let window_width = weight.shape()[2];
    let taps = weight.shape()[1] * window_width;
    let positions = out_shape[1] * out_shape[2];
    let mut out = vec![0.0; out_shape.iter().product()];
    let mut windows = vec![0.0; positions * taps * channels];
    for (image, out) in out.chunks_exact_mut(positions * out_shape[3]).enumerate() {
        for index in 0..positions * taps {
            let position = index / taps;
            let tap = index % taps;
            let row =
                (position / out_shape[2] * stride[0] + tap / window_width).wrapping_sub(padding[0]);
            let column =
                (position % out_shape[2] * stride[1] + tap % window_width).wrapping_sub(padding[1]);
            if row < height && column < width {
                let pixel = &x[((image * height + row) * width + column) * channels..][..channels];
                windows[index * channels..][..channels].copy_from_slice(pixel);
            }
        }
        if weight.shape()[3] == channels {
            linear(out, &windows, weight, Precision::Full);
        } else {
            grouped(out, &windows, weight, channels);
        }
    }
    out
}

/// Like [`linear`], for windows of `channels`, of which each output channel reads only its group.
fn grouped(out: &mut [f32], windows: &[f32], weight: &Tensor, channels: usize) {
    let outputs = weight.shape()[0];
    let group_inputs = weight.shape()[3];
    let group_outputs = outputs / (channels / group_inputs);
    let filters = weight.to_real();
    let filter_len = filters.len() / outputs;
    let windows = windows.par_chunks_exact(filter_len / group_inputs * channels);
    if group_inputs == 1 && group_outputs == 1 {
        // With the weights of each tap side by side, the sum runs across all channels at once.
        let by_tap = matrix(&filters, outputs, filter_len).reversed_axes();
        let by_tap = Vec::from_iter(by_tap.iter().copied());
        return (out.par_chunks_exact_mut(outputs).zip(windows)).for_each(|(out, window)| {
            let taps = by_tap.chunks_exact(outputs);
            for (tap, pixel) in taps.zip(window.chunks_exact(outputs)) {
                for ((out, weight), x) in out.iter_mut().zip(tap).zip(pixel) {
                    *out += weight * x;
                }
            }
        });
    }
    (out.par_chunks_exact_mut(outputs).zip(windows)).for_each(|(out, window)| {
        for (channel, filter) in filters.chunks_exact(filter_len).enumerate() {
            let first = channel / group_outputs * group_inputs;
            let taps = filter
                .chunks_exact(group_inputs)
                .zip(window.chunks_exact(channels));
            let dot = |(tap, pixel): (&[f32], &[f32])| {
                aview1(tap).dot(&aview1(&pixel[first..][..group_inputs]))
            };
            out[channel] = taps.map(dot).sum();
        }
    });
}

fn matrix(values: &[f32], rows: usize, columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((rows, columns), values).expect("the types were checked")
}

fn matrix_mut(values: &mut [f32], rows: usize, columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns), values).expect("the types were checked")
}
