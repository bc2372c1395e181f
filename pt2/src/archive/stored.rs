//! Parameters, buffers and constants, which are read from the archive when they are needed.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};
use ndarray::{ArrayView, ShapeBuilder};
use ptero_exir::{Constant, Element, Error, Tensor, TensorType};

use super::schema::{Dtype, TensorMeta};
use super::sizes::Symbols;
use crate::error::{MISFIT, Result, require};
use crate::limits::MAX_ELEMENTS;

pub const UNKNOWN_TYPE: &str =
    "a tensor holds complex numbers, or another type than floats, integers or booleans";

/// Turns the bytes of elements into floats.
type Decode = fn(&[u8]) -> Vec<f32>;

/// The size of an element, and its decoder.
fn decoder(dtype: Dtype) -> Option<(usize, Decode)> {
    macro_rules! decode {
        ($stored:ty, $convert:expr) => {
            (size_of::<$stored>(), |bytes| {
                let elements = bytes.chunks_exact(size_of::<$stored>());
                elements.map(read::<$stored>).map($convert).collect()
            })
        };
    }
    Some(match dtype {
        Dtype::U8 | Dtype::BOOL => decode!(u8, f32::from),
        Dtype::I8 => decode!(i8, f32::from),
        Dtype::I16 => decode!(i16, f32::from),
        Dtype::I32 => decode!(i32, |it| it as f32),
        Dtype::I64 => decode!(i64, |it| it as f32),
        Dtype::F16 => decode!(f16, f32::from),
        Dtype::BF16 => decode!(bf16, f32::from),
        Dtype::F32 => (4, bytemuck::pod_collect_to_vec),
        Dtype::F64 => decode!(f64, |it| it as f32),
        _ => return None,
    })
}

/// The tensor that `meta` describes, as a view of the `storage` in `file`.
pub fn constant(file: &Arc<File>, storage: Range<u64>, meta: &TensorMeta) -> Result<Constant> {
    let (size, decode) = decoder(meta.dtype).ok_or(UNKNOWN_TYPE)?;
    let fixed = Symbols::default();
    let shape = fixed.shape(meta)?;
    if shape.contains(&0) {
        return Ok(Constant::new(Tensor::from_f32(shape, Vec::new())?));
    }
    let strides = fixed.sizes(&meta.strides)?;
    require(strides.len() == shape.len(), MISFIT)?;
    let axes = shape.iter().zip(&strides);
    let reach = axes.map(|(&size, &stride)| (size as u128 - 1) * stride as u128);
    let span = reach.sum::<u128>() + 1;
    let start = fixed.size(&meta.storage_offset)? as u128 * size as u128;
    let fits = start + span * size as u128 <= u128::from(storage.end - storage.start);
    require(
        fits && span <= u128::from(4 * MAX_ELEMENTS),
        "a stored tensor reaches beyond its data, so the archive is damaged",
    )?;

    let file = file.clone();
    let ty = TensorType::new(Element::F32, shape.clone());
    Ok(Constant::lazy(ty, move || {
        let mut bytes = vec![0; span as usize * size];
        let read = file.read_exact_at(&mut bytes, storage.start + start as u64);
        read.map_err(|cause| Error::external(format!("cannot read a weight again: {cause}")))?;
        let values = decode(&bytes);
        let view = ArrayView::from_shape(shape.clone().strides(strides.clone()), &values);
        let view = view.map_err(Error::external)?;
        let values = match view.is_standard_layout() {
            true => values,
            false => view.iter().copied().collect(),
        };
        Tensor::from_f32(shape.clone(), values)
    }))
}
