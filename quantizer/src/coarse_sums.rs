//! Makes up for the constant part of what a backend with [coarse sums](crate::Rules::has_coarse_sums)
//! loses.
//!
//! Such a sum is too low by 128 units on average, and by a further amount that depends only on the
//! channel. Where the input has outliers, that is a large share of an ordinary output. It is the
//! same for every token, and so costs far more than noise of its size.

use ndarray::aview1;
use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, Lattice, NodeId, Op, QuantizedWeight, Tensor,
    TensorType, WeightCodes, WeightFormat,
};
use rayon::prelude::*;

use crate::Error;
use crate::matrix::median;

/// Ends the name of the `Add` that makes up for a `Linear`'s coarse sums. A chip that computes that
/// sum exactly must leave it out.
pub const UNBIASED_SUFFIX: &str = ".unbiased";
/// The root mean square of the rest of a sum's error, which is uniform over 256 units.
pub(crate) const NOISE_UNITS: f32 = 74.0;
/// An offset below this share of an ordinary output is not worth an operator.
const HARMLESS_SHARE: f32 = 0.003;

/// The root mean square of the median row of `value`.
pub(crate) fn ordinary_size(value: &Tensor) -> f32 {
    let (real, width) = (value.to_real(), value.shape().last().copied().unwrap_or(1));
    let size = |row: &[f32]| (aview1(row).dot(&aview1(row)) / width as f32).sqrt();
    let rows = real.chunks(width.max(1)).map(size).filter(|&it| it > 0.0);
    match Vec::from_iter(rows) {
        sizes if sizes.is_empty() => f32::INFINITY,
        sizes => median(&sizes),
    }
}

/// The real value of one unit in the sum of a channel whose scale is 1.
pub(crate) fn unit(format: WeightFormat) -> f32 {
    match format {
        WeightFormat::Lattice(_) => Lattice::COARSE_STEP.into(),
        WeightFormat::PerChannel { .. } | WeightFormat::Block { .. } => 1.0,
    }
}

/// The quantized `linear`, whose outputs have this `ordinary_size`, or a node after it that adds
/// what it loses.
pub(crate) fn unbiased(
    builder: &mut Builder,
    linear: NodeId,
    ordinary_size: f32,
) -> Result<NodeId, Error> {
    let graph = builder.graph();
    let (node, element) = (&graph[linear], graph[linear].ty.element);
    let [input, weight] = [0, 1].map(|position| &graph[node.inputs[position]]);
    let (Element::U16(from), Element::U16(to), Element::Weight(format), Some(stored)) = (
        input.ty.element,
        element,
        weight.ty.element,
        weight.constant(),
    ) else {
        return Ok(linear);
    };
    let losses = match stored.load()?.data() {
        Data::Weight(weight) => mean_losses(weight, format, from),
        _ => Vec::new(),
    };
    let size = (losses.iter().map(|it| it * it).sum::<f32>() / losses.len().max(1) as f32).sqrt();
    if size <= to.scale.max(HARMLESS_SHARE * ordinary_size) {
        return Ok(linear);
    }
    let name = format!("{}{UNBIASED_SUFFIX}", node.name);
    // In the output's own steps, the addition rounds nothing.
    let steps = Element::U16(Encoding {
        zero_point: 1 << 15,
        ..to
    });
    let losses = Tensor::from_real(TensorType::new(steps, [losses.len()]), losses)?;
    let losses = builder.constant(&format!("{name}.by"), Constant::new(losses))?;
    let add = Op::Binary(ptero_exir::BinaryOp::Add);
    Ok(builder.apply_as(&name, add, &[linear, losses], element)?)
}

/// By how much each channel falls short on average. Empty for 16 bits, which lose nothing.
fn mean_losses(weight: &QuantizedWeight, format: WeightFormat, input: Encoding) -> Vec<f32> {
    let WeightCodes::I8(codes) = &weight.codes else {
        return Vec::new();
    };
    let width = codes.len() / weight.channel_scales.len();
    let sum = |codes: &[i8]| codes.iter().map(|&code| i32::from(code)).sum::<i32>();
    let loss = |(channel, (row, scale)): (usize, (&[i8], &f32))| {
        let total = match format {
            WeightFormat::PerChannel { .. } => sum(row),
            WeightFormat::Lattice(it) => sum(&it.split(row, width, it.stored_width(width))),
            WeightFormat::Block { size } => {
                let multipliers = &weight.block_multipliers[channel * width / size..];
                let blocks = row.chunks(size).zip(multipliers);
                blocks.map(|(block, &by)| sum(block) * i32::from(by)).sum()
            }
        };
        // The zero point's term is rounded to the nearest 256, which leaves its low byte, signed.
        let units = 127.5 - f32::from(total.wrapping_mul(input.zero_point) as i8);
        units * unit(format) * scale * input.scale
    };
    let channels = codes.par_chunks(width).zip(&weight.channel_scales);
    channels.enumerate().map(loss).collect()
}
