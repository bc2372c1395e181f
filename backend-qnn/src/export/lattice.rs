//! A linear layer with a [`Lattice`] weight, as a 4-bit one with more inputs.

use ptero_exir::{
    Constant, Data, Element, Lattice, NodeId, QuantizedWeight, Tensor, TensorType, WeightCodes,
    WeightFormat,
};

use super::lower::{Call, Lowering, slice};
use crate::Result;
use crate::api::builder::{Param, TensorId};

/// Reshaping copies. An input of over this share of VTCM would then spill, and goes run by run.
const VTCM_PER_WHOLE: u64 = 16;
/// With longer runs, wide inputs spill too.
const LONGEST_RUN: usize = 128;

impl Lowering<'_, '_> {
    /// The `rows` of the input of the linear layer `id`, each followed by its groups' weighted sums.
    pub(super) fn with_group_sums(
        &mut self,
        id: NodeId,
        rows: usize,
        lattice: Lattice,
    ) -> Result<TensorId> {
        let source = self.graph[id].inputs[0];
        if let Some(&known) = self.widened.get(&(source, lattice)) {
            return Ok(known);
        }
        let ty = &self.graph[source].ty;
        let (element, width, group) = (ty.element, ty.shape[ty.shape.len() - 1], lattice.group());
        // All runs of a row share one small filter.
        let run = (Lattice::TILE * group)
            .min(LONGEST_RUN)
            .min(1 << width.trailing_zeros());
        let x = self.reshaped(id, source, &[1, 1, rows, width])?;
        let (filter, _) = self.filter(id, "generator", &summing(lattice, run)?, [element; 2])?;
        let is_large =
            ty.byte_size() > (u64::from(self.options.soc.vtcm_mb) << 20) / VTCM_PER_WHOLE;
        let mut parts = vec![x];
        let mut step = |label: &str, call, [rows, channels]: [usize; 2]| {
            self.step(id, label, call, element, &[1, 1, rows, channels])
        };
        if is_large {
            for start in (0..width).step_by(run) {
                let cut = slice(x, &[1, 1, rows, run], 3, start..start + run);
                let cut = step(&format!("run{start}"), cut, [rows, run])?;
                let sums = Call::pointwise(cut, filter);
                parts.push(step(&format!("sums{start}"), sums, [rows, run / group])?);
            }
        } else {
            let runs = rows * width / run;
            let cut = step("runs", Call::new(c"Reshape", &[x]), [runs, run])?;
            let sums = step("sums", Call::pointwise(cut, filter), [runs, run / group])?;
            let joined = Call::new(c"Reshape", &[sums]);
            parts.push(step("by_row", joined, [rows, width / group])?);
        }
        // Were the padding left to the compiler, methods would not share the weight.
        let padded = lattice.stored_width(width);
        if let spare @ 1.. = padded - width - width / group {
            let shape = [1, 1, rows, spare];
            parts.push(self.step(id, "spare", slice(x, &shape, 3, 0..spare), element, &shape)?);
        }
        let join = Call::new(c"Concat", &parts).with(c"axis", Param::U32(3));
        let widened = self.step(id, "widened", join, element, &[1, 1, rows, padded])?;
        self.widened.insert((source, lattice), widened);
        Ok(widened)
    }
}

/// The weight that sums each group among `run` inputs, in coarse steps. Its codes are as large as
/// they can be, so that the low byte which the NPU drops from a sum is just one output code.
fn summing(lattice: Lattice, run: usize) -> Result<Constant> {
    let (group, mut codes) = (lattice.group(), vec![0; run * run / lattice.group()]);
    for (column, factor) in (0..run).zip(lattice.generator().iter().cycle()) {
        codes[column / group * run + column] = factor * Lattice::COARSE_STEP;
    }
    let scales = vec![f32::from(Lattice::COARSE_STEP).powi(-2); run / group];
    let element = Element::Weight(WeightFormat::PerChannel { bits: 8 });
    let ty = TensorType::new(element, [run / group, run]);
    Ok(Constant::new(per_channel(ty, codes, scales)?))
}

/// The 4-bit weight that gives the same product from [`Lowering::with_group_sums`].
pub(super) fn in_nibbles(weight: &Constant, lattice: Lattice) -> Constant {
    let (weight, shape) = (weight.clone(), &weight.ty().shape);
    let (channels, width) = (shape[0], shape[1]);
    let element = Element::Weight(WeightFormat::PerChannel { bits: 4 });
    let ty = TensorType::new(element, [channels, lattice.stored_width(width)]);
    Constant::lazy(ty.clone(), move || {
        let (mut nibbles, mut scales) = (Vec::new(), Vec::new());
        if let Data::Weight(weight) = weight.load()?.data()
            && let WeightCodes::I8(codes) = &weight.codes
        {
            nibbles = lattice.split(codes, width, ty.shape[1]);
            let coarse = |scale: &f32| scale * f32::from(Lattice::COARSE_STEP);
            scales.extend(weight.channel_scales.iter().map(coarse));
        }
        per_channel(ty.clone(), nibbles, scales)
    })
}

fn per_channel(
    ty: TensorType,
    codes: Vec<i8>,
    channel_scales: Vec<f32>,
) -> Result<Tensor, ptero_exir::Error> {
    let weight = QuantizedWeight {
        codes: WeightCodes::I8(codes),
        channel_scales,
        block_multipliers: Vec::new(),
    };
    Tensor::new(ty, Data::Weight(weight))
}
