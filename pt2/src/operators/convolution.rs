//! Convolutions of one and two dimensions. Dilated and transposed ones become plain ones.

use ptero_exir::PadMode;

use super::Row;
use super::Rule::One;
use super::movement::{rearrange, rearrange_image};
use super::norms::by_channel;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    ("conv1d conv2d", One(|g, c| convolution(g, c, false))),
    (
        "conv_transpose1d conv_transpose2d",
        One(|g, c| convolution(g, c, true)),
    ),
    (
        "convolution",
        One(|g, c| convolution(g, c, c.flag("transposed", false)?)),
    ),
];

/// No real stride, padding or dilation is this large, and no product of three overflows.
const MAX_STEP: usize = 1 << 16;

/// The argument `name` for height and width. A signal is an image of one row, which has `neutral`.
pub(super) fn pair(c: &Call, name: &str, dimensions: usize, neutral: usize) -> Result<[usize; 2]> {
    let sizes = c.sizes(name)?;
    require(
        sizes.iter().all(|size| (neutral..MAX_STEP).contains(size)),
        MISFIT,
    )?;
    match (&sizes[..], dimensions) {
        ([], _) => Ok([neutral; 2]),
        (&[width], 1) => Ok([neutral, width]),
        (&[both], 2) => Ok([both; 2]),
        (&[height, width], 2) => Ok([height, width]),
        _ => Err(MISFIT.into()),
    }
}

/// A shape that has so many `dimensions` behind its channels, as `[n, c, h, w]`.
pub(super) fn image_shape(shape: &[usize], dimensions: usize) -> Result<[usize; 4]> {
    match (shape, dimensions) {
        (&[channels, width], 1) => Ok([1, channels, 1, width]),
        (&[batch, channels, width], 1) => Ok([batch, channels, 1, width]),
        (&[channels, height, width], 2) => Ok([1, channels, height, width]),
        (&[batch, channels, height, width], 2) => Ok([batch, channels, height, width]),
        _ => Err("ptero has it for one and two dimensions".into()),
    }
}

fn convolution(g: &mut Emitter, c: &Call, is_transposed: bool) -> Result<Tensor> {
    let weight = c.tensor("weight")?;
    let dimensions = weight.rank().saturating_sub(2);
    let mut weight = g.reshape(weight, &image_shape(&weight.shape, dimensions)?)?;
    let x = g.reshape(c.input()?, &image_shape(&c.input()?.shape, dimensions)?)?;
    let shape = image_shape(c.shape(), dimensions)?;
    require(
        weight.count() > 0 && !shape.contains(&0),
        "an operand is empty",
    )?;
    let stride = pair(c, "stride", dimensions, 1)?;
    let mut dilation = pair(c, "dilation", dimensions, 1)?;
    let reach = [0, 1].map(|it| dilation[it] * (weight.shape[it + 2] - 1));
    let padding = match c.text("padding") {
        Some("same") => reach.map(|it| [it / 2, it - it / 2]),
        Some(_) => [[0; 2]; 2],
        None => pair(c, "padding", dimensions, 0)?.map(|it| [it; 2]),
    };
    for axis in 0..2 {
        if is_transposed || stride[axis] > 1 || reach[axis] == 0 {
            weight = spread(
                g,
                &weight,
                axis + 2,
                std::mem::replace(&mut dilation[axis], 1),
            )?;
        }
    }
    let y = if is_transposed {
        let whole = transposed(g, &x, &weight, stride, c.count("groups", 1)?)?;
        window(g, &whole, padding.map(|[before, _]| before), shape)?
    } else if dilation != [1, 1] {
        let padded = g.pad(&x, PadMode::Zero, &padding)?;
        let whole = dilated(g, &padded, &weight, stride, dilation)?;
        window(g, &whole, [0, 0], shape)?
    } else if (0..2).all(|it| padding[it][0] == padding[it][1] && padding[it][0] <= reach[it]) {
        g.conv2d(&x, &weight, stride, padding.map(|[before, _]| before))?
    } else {
        let padded = g.pad(&x, PadMode::Zero, &padding)?;
        g.conv2d(&padded, &weight, stride, [0, 0])?
    };
    let bias = c
        .optional_tensor("bias")
        .map(|it| by_channel(g, it, &y))
        .transpose()?;
    let y = g.scale_and_shift(&y, None, bias.as_ref())?;
    g.reshape(&y, c.shape())
}

/// `weight` with zeros between its taps along `axis`, so that they are `step` apart.
fn spread(g: &mut Emitter, weight: &Tensor, axis: usize, step: usize) -> Result<Tensor> {
    let taps = weight.shape[axis];
    if step == 1 || taps == 1 {
        return Ok(weight.clone());
    }
    let raised = g.reshape(weight, &weight.shape_with(axis..axis + 1, &[taps, 1]))?;
    let padded = g.pad_axis(&raised, axis + 1, [0, step - 1])?;
    let joined = g.reshape(&padded, &weight.shape_with(axis..axis + 1, &[taps * step]))?;
    g.slice(&joined, axis, 0..(taps - 1) * step + 1)
}

/// The part of an image that starts at `start` and has `shape`. It is zero outside the image.
fn window(g: &mut Emitter, image: &Tensor, start: [usize; 2], shape: [usize; 4]) -> Result<Tensor> {
    let mut image = image.clone();
    for (axis, start) in (2..).zip(start) {
        let end = start + shape[axis];
        image = g.pad_axis(&image, axis, [0, end.saturating_sub(image.shape[axis])])?;
        image = g.slice(&image, axis, start..end)?;
    }
    Ok(image)
}

/// Pixels that are `dilation` apart make an image of their own, on which the taps are adjacent.
fn dilated(
    g: &mut Emitter,
    x: &Tensor,
    weight: &Tensor,
    stride: [usize; 2],
    [down, across]: [usize; 2],
) -> Result<Tensor> {
    let [batch, channels, height, width] = x.sizes()?;
    let rows = height.div_ceil(down);
    let columns = width.div_ceil(across);
    let whole = window(
        g,
        x,
        [0, 0],
        [batch, channels, rows * down, columns * across],
    )?;
    let parts = [batch, rows, down, columns, across, channels];
    let shape = [batch * down * across, channels, rows, columns];
    let images = rearrange_image(g, &whole, &parts, &[0, 2, 4, 1, 3, 5], shape)?;
    let y = g.conv2d(&images, weight, stride, [0, 0])?;
    let [_, channels, rows, columns] = y.sizes()?;
    let parts = [batch, down, across, rows, columns, channels];
    let shape = [batch, channels, rows * down, columns * across];
    rearrange_image(g, &y, &parts, &[0, 3, 1, 4, 2, 5], shape)
}

/// Each place within a stride is a plain convolution with some of the taps. One convolution gives
/// them all as channels, which then become pixels. The result has all that any tap reaches.
fn transposed(
    g: &mut Emitter,
    x: &Tensor,
    weight: &Tensor,
    [down, across]: [usize; 2],
    groups: usize,
) -> Result<Tensor> {
    let [inputs, outputs, height, width] = weight.sizes()?;
    let taps = [height.div_ceil(down), width.div_ceil(across)];
    let whole = window(
        g,
        weight,
        [0, 0],
        [inputs, outputs, taps[0] * down, taps[1] * across],
    )?;
    let parts = [
        groups,
        inputs / groups,
        outputs,
        taps[0],
        down,
        taps[1],
        across,
    ];
    require(groups <= inputs, MISFIT)?;
    let shape = [
        groups * outputs * down * across,
        inputs / groups,
        taps[0],
        taps[1],
    ];
    let mut filter = rearrange(g, &whole, &parts, &[0, 4, 6, 2, 1, 3, 5], &shape)?;
    for (axis, taps) in (2..).zip(taps) {
        filter = g.take(&filter, axis, &Vec::from_iter((0..taps).rev()))?;
    }
    let y = g.conv2d(x, &filter, [1, 1], taps.map(|it| it - 1))?;
    let [batch, _, rows, columns] = y.sizes()?;
    let parts = [batch, rows, columns, groups, down, across, outputs];
    let shape = [batch, groups * outputs, rows * down, columns * across];
    rearrange_image(g, &y, &parts, &[0, 1, 4, 2, 5, 3, 6], shape)
}
