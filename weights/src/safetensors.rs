//! The header of a safetensors file.

use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::Error;
use crate::Tensors;
use crate::stored::{ElementType, StoredTensor, View, WeightFile};

const MAX_HEADER_BYTES: u64 = 16 << 20;
const LENGTH_BYTES: usize = 8;

pub(crate) fn list_tensors(file: &Arc<WeightFile>) -> Result<Tensors, Error> {
    let mut length = [0; LENGTH_BYTES];
    file.read_into(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Error::damaged(
            &file.path,
            format!("its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}"),
        ));
    }
    let header = file.read_bytes(LENGTH_BYTES as u64, length as usize)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::damaged(&file.path, format!("its header is invalid ({error})")))?;
    let data_start = LENGTH_BYTES as u64 + length;
    file.require_length(data_start.saturating_add(metadata.data_len() as u64))?;

    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let element_type = match info.dtype {
            Dtype::F32 => Ok(ElementType::F32),
            Dtype::F16 => Ok(ElementType::F16),
            Dtype::BF16 => Ok(ElementType::Bf16),
            Dtype::I8 => Ok(ElementType::I8),
            other => Err(format!("{other:?}")),
        };
        let (start, end) = info.data_offsets;
        let storage = data_start + start as u64..data_start + end as u64;
        let view = View::row_major(info.shape.clone());
        Ok((
            name.clone(),
            StoredTensor::new(file, name, element_type, storage, view)?,
        ))
    });
    tensors.collect()
}
