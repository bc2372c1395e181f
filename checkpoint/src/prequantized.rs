//! Meta's SpinQuant and QLoRA checkpoints, read into float weights.
//!
//! The NPU's 4-bit format cannot hold a free scale for each group, so these are quantized again.

use ptero_exir::Constant;

use crate::Error;
use crate::adapter::{Factor, add_product};
use crate::json::JsonObject;
use crate::tensor_index::{TensorIndex, lazy};

const MAX_GROUP_SIZE: usize = 1 << 16;
const MAX_RANK: usize = 1 << 12;
const SCHEME: &str = "int4_weight_int8_dynamic_activation";
/// ExecuTorch's factor on the adapters, which `params.json` may leave out.
const LORA_SCALE: f32 = 2.0;

/// What `quantization_args` and `lora_args` say.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prequantized {
    group_size: usize,
    /// The rank and the scale of QLoRA's adapters.
    lora: Option<(usize, f32)>,
    /// Whether the MLP's hidden values pass a Hadamard transform before the down projection.
    pub spinquant: bool,
}

impl Prequantized {
    pub fn read(json: &JsonObject) -> Result<Option<Self>, Error> {
        let has_lora = json.value("lora_args").is_some();
        if json.value("quantization_args").is_none() {
            return match has_lora {
                true => {
                    Err(json.unsupported("LoRA adapters (`lora_args`) without `quantization_args`"))
                }
                false => Ok(None),
            };
        }
        let (settings, lora) = (json.object("quantization_args")?, json.object("lora_args")?);
        if let Some(other) = settings.value("scheme").filter(|&it| it != SCHEME) {
            return Err(json.unsupported(format!("the quantization scheme {other}, only {SCHEME}")));
        }
        let read_lora = || {
            let scale = lora.factor("scale")?.unwrap_or(LORA_SCALE);
            Ok::<_, Error>((lora.require_size("rank", MAX_RANK)?, scale))
        };
        Ok(Some(Self {
            group_size: settings.require_size("group_size", MAX_GROUP_SIZE)?,
            lora: has_lora.then(read_lora).transpose()?,
            // Meta published these two kinds, and its files need not say which they are.
            spinquant: settings.get("spinquant")?.unwrap_or(!has_lora),
        }))
    }

    /// The float weight that computes what the tensors of `name`'s module do.
    pub fn read_weight(
        &self,
        tensors: &TensorIndex,
        name: &str,
        shape: &[usize],
    ) -> Result<Constant, Error> {
        let (Some(module), &[rows, columns]) = (name.strip_suffix(".weight"), shape) else {
            return tensors.take_float(name, shape);
        };
        let stored = tensors.take(name)?;
        let mut weight = if stored.holds_codes() {
            tensors.require_shape(stored, shape)?;
            self.dequantize(tensors, module, lazy(stored))?
        } else {
            tensors.take_float(name, shape)?
        };
        let [a, b] = ["A", "B"].map(|factor| format!("{module}.adaptor.{factor}.weight"));
        if let Some((rank, scale)) = self.lora.filter(|_| tensors.peek(&a).is_some()) {
            let b = Factor::Plain(tensors.take_float(&b, &[rows, rank])?);
            let a = Factor::Plain(tensors.take_float(&a, &[rank, columns])?);
            weight = add_product(&weight, scale, b, a);
        }
        if self.spinquant && module.ends_with(".w2") {
            if !columns.is_power_of_two() {
                let feature =
                    format!("SpinQuant in an MLP whose width, {columns}, is no power of two");
                return Err(Error::unsupported(&tensors.path, feature));
            }
            weight = weight.map(move |values| {
                values
                    .chunks_exact_mut(columns)
                    .for_each(hadamard_transform);
                Ok(())
            });
        }
        Ok(weight)
    }

    /// `(code - zero) * scale`, with a scale for each group or for each row.
    fn dequantize(
        &self,
        tensors: &TensorIndex,
        module: &str,
        codes: Constant,
    ) -> Result<Constant, Error> {
        let (rows, columns) = (codes.ty().shape[0], codes.ty().shape[1]);
        let scales = tensors.take(&format!("{module}.scales"))?;
        scales.require_float()?;
        let sizes: Vec<_> = scales
            .shape()
            .iter()
            .copied()
            .filter(|&it| it != 1)
            .collect();
        let group_size = match sizes[..] {
            [count] if count == rows => columns,
            [count, groups] if count == rows && columns.checked_rem(groups) == Some(0) => {
                columns / groups
            }
            _ => 0,
        };
        // An embedding table has groups of its own.
        let is_projection = module.starts_with("layers.");
        if group_size == 0 || is_projection && ![self.group_size, columns].contains(&group_size) {
            return Err(tensors.mismatch(format!(
                "has `{}` in the shape {:?}, which does not fit groups of {} in {rows} rows of {columns}",
                scales.name(),
                scales.shape(),
                self.group_size
            )));
        }
        let zeros = format!("{module}.zeros");
        let zeros = tensors
            .peek(&zeros)
            .map(|_| tensors.take(&zeros))
            .transpose()?;
        zeros.map_or(Ok(()), |it| tensors.require_shape(it, scales.shape()))?;
        let scales = lazy(scales);
        let zeros = zeros.map(lazy);
        Ok(codes.map(move |values| {
            let scales = scales.load_real()?;
            let zeros = zeros.as_ref().map(Constant::load_real).transpose()?;
            for (index, group) in values.chunks_exact_mut(group_size).enumerate() {
                let (scale, zero) = (scales[index], zeros.as_ref().map_or(0.0, |it| it[index]));
                group
                    .iter_mut()
                    .for_each(|code| *code = (*code - zero) * scale);
            }
            Ok(())
        }))
    }
}

/// Multiplies by Sylvester's matrix over the root of its size. The matrix is symmetric, so doing
/// this to a weight's rows does it to the weight's input.
fn hadamard_transform(row: &mut [f32]) {
    for half in (0..row.len().ilog2()).map(|bit| 1 << bit) {
        for block in row.chunks_exact_mut(2 * half) {
            let (first, second) = block.split_at_mut(half);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    let scale = (row.len() as f32).sqrt().recip();
    row.iter_mut().for_each(|value| *value *= scale);
}
