//! Rounds a weight matrix against the very scales that the device will use.
//!
//! The error that counts is `‖(W - Q) L‖²`, where `L Lᵀ` is the second moment of the inputs. Going
//! through the columns from last to first, each is rounded after taking up the errors of those
//! before it. This is GPTQ, in the form that needs one Cholesky factor and no inverse.

mod guide;
mod hessian;
mod rounding;

use std::ops::Range;

use ndarray::{Array2, Axis};
use ptero_exir::{Data, Element, QuantizedWeight, Tensor, TensorType, WeightCodes, WeightFormat};
use rayon::prelude::*;

pub(crate) use guide::Guide;
pub(crate) use hessian::{FactoredHessian, Hessian};
use rounding::{LANES, Rounded, Tile};

/// Gives the values to round, for a range of output channels.
pub(crate) type Rows<'a> = dyn Fn(Range<usize>) -> Array2<f32> + Sync + 'a;

/// A rounded weight.
pub(crate) struct Solved {
    format: WeightFormat,
    weight: QuantizedWeight,
    /// For each output channel, its share of the error.
    pub losses: Vec<f32>,
}

impl Solved {
    /// For each output channel, the real value of one unit in a backend's sum.
    pub fn sum_units(&self) -> impl Iterator<Item = f32> {
        let unit = crate::coarse_sums::unit(self.format);
        self.weight.channel_scales.iter().map(move |it| it * unit)
    }

    pub fn into_tensor(self, shape: &[usize]) -> Result<Tensor, ptero_exir::Error> {
        Tensor::new(
            TensorType::new(Element::Weight(self.format), shape),
            Data::Weight(self.weight),
        )
    }

    fn append(&mut self, row: Rounded) {
        match &mut self.weight.codes {
            WeightCodes::I8(codes) => codes.extend(row.codes.iter().map(|&code| code as i8)),
            WeightCodes::I16(codes) => codes.extend(row.codes),
        }
        self.weight.channel_scales.push(row.scale);
        self.weight.block_multipliers.extend(row.multipliers);
        self.losses.push(row.loss);
    }
}

/// Rounds a weight of this shape.
pub(crate) fn solve(
    (channels, columns): (usize, usize),
    target: &Rows,
    hessian: &FactoredHessian,
    guide: Option<Guide>,
    format: WeightFormat,
) -> Solved {
    // Without a guide, channels are independent, and slabs bound the memory for a large head.
    const SLAB: usize = 1024;
    let codes = match format.code_bits() {
        16 => WeightCodes::I16(Vec::with_capacity(channels * columns)),
        _ => WeightCodes::I8(Vec::with_capacity(channels * columns)),
    };
    let empty = QuantizedWeight {
        codes,
        channel_scales: Vec::new(),
        block_multipliers: Vec::new(),
    };
    let mut solved = Solved {
        format,
        weight: empty,
        losses: Vec::new(),
    };
    if let Some(guide) = guide {
        let rounded = guide.round(target(0..channels).view(), hessian, format);
        rounded.into_iter().for_each(|row| solved.append(row));
        return solved;
    }
    for start in (0..channels).step_by(SLAB) {
        let slab = target(start..channels.min(start + SLAB));
        let round = |rows| {
            let mut tile = Tile::new(rows, hessian, format);
            tile.panels().for_each(|panel| tile.round_panel(panel));
            tile.finish()
        };
        let tiles: Vec<_> = slab.axis_chunks_iter(Axis(0), LANES).collect();
        let rounded: Vec<_> = tiles.into_par_iter().map(round).collect();
        (rounded.into_iter().flatten()).for_each(|row| solved.append(row));
    }
    solved
}
