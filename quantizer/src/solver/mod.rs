//! Rounds a weight matrix against the very scales that the device will use.
//!
//! The error that counts is `‖(W - Q) L‖²`, where `L Lᵀ` is the second moment of the inputs. Going
//! through the columns from last to first, each is rounded after taking up the errors of those
//! before it. This is GPTQ, in the form that needs one Cholesky factor and no inverse.

mod curvature;
mod rounding;

use std::ops::Range;

use ndarray::{Array2, ArrayView2, s};
use ptero_exir::{Data, Element, QuantizedWeight, Tensor, TensorType, WeightCodes, WeightFormat};
use rayon::prelude::*;

pub(crate) use curvature::{Curvature, Hessian};
use rounding::{LANES, Rounded};

/// Gives `EᵀX̃` for a range of output channels, where `E` is what the layer's output lacks because
/// of errors before it.
pub(crate) type Pull<'a> = dyn Fn(Range<usize>) -> Array2<f32> + Sync + 'a;

/// A rounded weight.
pub(crate) struct Solved {
    format: WeightFormat,
    weight: QuantizedWeight,
    /// For each output channel, its share of the error.
    pub losses: Vec<f32>,
}

impl Solved {
    pub fn scales(&self) -> &[f32] {
        &self.weight.channel_scales
    }

    pub fn into_tensor(self, shape: &[usize]) -> Result<Tensor, ptero_exir::Error> {
        Tensor::new(
            TensorType::new(Element::Weight(self.format), shape),
            Data::Weight(self.weight),
        )
    }

    fn append(&mut self, rows: Rounded) {
        match &mut self.weight.codes {
            WeightCodes::I8(codes) => codes.extend(rows.codes.iter().map(|&code| code as i8)),
            WeightCodes::I16(codes) => codes.extend(rows.codes),
        }
        self.weight.channel_scales.extend(rows.scales);
        self.weight.block_multipliers.extend(rows.multipliers);
        self.losses.extend(rows.losses);
    }
}

/// Rounds `weight`, after moving it by `pull` to make up for earlier layers' errors.
pub(crate) fn solve(
    weight: ArrayView2<f32>,
    pull: Option<&Pull>,
    curvature: &Curvature,
    format: WeightFormat,
) -> Solved {
    // Output channels are independent. Taking them in slabs bounds the memory for a large head.
    const SLAB: usize = 16 * LANES;
    let codes = match format.code_bits() {
        16 => WeightCodes::I16(Vec::with_capacity(weight.len())),
        _ => WeightCodes::I8(Vec::with_capacity(weight.len())),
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
    for start in (0..weight.nrows()).step_by(SLAB) {
        let rows = start..weight.nrows().min(start + SLAB);
        let original = weight.slice(s![rows.clone(), ..]);
        let moved = pull.map(|pull| curvature.divide(pull(rows).view()) + original);
        let target = moved.as_ref().map_or(original.view(), Array2::view);
        let tiles: Vec<_> = target.axis_chunks_iter(ndarray::Axis(0), LANES).collect();
        let rounded: Vec<Rounded> = tiles
            .into_par_iter()
            .map(|tile| rounding::round(tile, curvature, format))
            .collect();
        rounded.into_iter().for_each(|rows| solved.append(rows));
    }
    solved
}
