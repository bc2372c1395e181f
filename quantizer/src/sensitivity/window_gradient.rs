//! The gradients of padding, pooling and convolution, with respect to their images.

use ndarray::{ArrayViewD, Dimension};
use ptero_exir::{Builder, Element, PadMode, PoolKind, Tensor, execute};

use crate::Error;

pub(super) fn pad_gradient(
    gradient: &[f32],
    shape: &[usize],
    mode: PadMode,
    widths: &[[usize; 2]],
) -> Result<Vec<f32>, Error> {
    // Padding the elements' numbers, from 1, shows where each output comes from.
    let mut builder = Builder::new("sources");
    let numbers = builder.input("numbers", Element::I32, shape)?;
    let padded = builder.pad("padded", mode, numbers, widths)?;
    let count: usize = shape.iter().product();
    let numbers = Tensor::from_i32(shape, (1..).take(count).collect())?;
    let sources = execute(&builder.finish(&[padded])?, vec![numbers])?.remove(0);
    let ptero_exir::Data::I32(sources) = sources.data() else {
        unreachable!("padding keeps the element type");
    };
    let mut sums = vec![0.0; 1 + count];
    for (&source, part) in sources.iter().zip(gradient) {
        sums[source as usize] += part;
    }
    Ok(sums.split_off(1))
}

/// Each tap of the window behind the output element at `index`, with the place where its pixel
/// starts in the image. Taps in the padding are left out.
fn taps(
    index: &[usize],
    image: &[usize],
    window: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
) -> impl Iterator<Item = (usize, usize)> {
    let coordinate = move |axis: usize, offset: usize| {
        let at = (index[axis + 1] * stride[axis] + offset).checked_sub(padding[axis]);
        at.filter(|&at| at < image[axis + 1])
    };
    (0..window[0] * window[1]).filter_map(move |tap| {
        let row = coordinate(0, tap / window[1])?;
        let column = coordinate(1, tap % window[1])?;
        Some((
            tap,
            ((index[0] * image[1] + row) * image[2] + column) * image[3],
        ))
    })
}

pub(super) fn pool_gradient(
    gradient: ArrayViewD<f32>,
    image: &Tensor,
    kind: PoolKind,
    window: [usize; 2],
    stride: [usize; 2],
) -> Vec<f32> {
    let values = image.to_real();
    let mut result = vec![0.0; values.len()];
    for (index, part) in gradient.indexed_iter() {
        let pixels = taps(index.slice(), image.shape(), window, stride, [0, 0]);
        let sources = pixels.map(|(_, start)| start + index[3]);
        match kind {
            PoolKind::Average => {
                sources.for_each(|at| result[at] += part / (window[0] * window[1]) as f32);
            }
            PoolKind::Max => {
                let largest = sources.max_by(|&a, &b| values[a].total_cmp(&values[b]));
                result[largest.expect("a window is not empty")] += part;
            }
        }
    }
    result
}

pub(super) fn conv_gradient(
    gradient: ArrayViewD<f32>,
    image: &[usize],
    weight: &Tensor,
    stride: [usize; 2],
    padding: [usize; 2],
) -> Vec<f32> {
    let &[outputs, height, width, group_inputs] = weight.shape() else {
        unreachable!("the rank was checked");
    };
    let filters = weight.to_real();
    let mut result = vec![0.0; image.iter().product()];
    if result.is_empty() {
        return result;
    }
    let group_outputs = outputs / (image[3] / group_inputs);
    for (index, part) in gradient.indexed_iter() {
        let channel = index[3];
        let first = channel / group_outputs * group_inputs;
        for (tap, start) in taps(index.slice(), image, [height, width], stride, padding) {
            let filter = &filters[(channel * height * width + tap) * group_inputs..];
            for (sum, factor) in result[start + first..][..group_inputs]
                .iter_mut()
                .zip(filter)
            {
                *sum += part * factor;
            }
        }
    }
    result
}
