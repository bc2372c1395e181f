//! A context binary's table of contents, read without loading the binary.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::{null, null_mut};

use super::library::{slice, string};
use super::{Library, call};
use crate::{Error, Result, SdkVersion, sys};

#[derive(Debug)]
pub struct Metadata {
    pub sdk_version: Option<SdkVersion>,
    pub graphs: Vec<GraphInfo>,
    /// The scratch memory that the hungriest graph needs.
    pub spill_fill_bytes: u64,
    /// The on-chip memory that it was compiled for, if it says.
    pub vtcm_mb: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct GraphInfo {
    pub name: String,
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
}

#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(super) id: u32,
    pub(super) c_name: CString,
    pub name: String,
    pub data_type: u32,
    pub dims: Vec<u32>,
    pub encoding: Option<sys::ScaleOffset>,
    pub bytes: u32,
}

impl Metadata {
    pub fn read(library: &Library, binary: &[u8]) -> Result<Self> {
        let system = &library.system;
        let (mut reader, mut info, mut size) = (null_mut(), null(), 0);
        // SAFETY: the library only reads `binary`, and what it returns is valid until the reader is
        // freed, by when we have copied it.
        unsafe {
            call!(READ_METADATA, system.create, &mut reader)?;
            let (bytes, len) = (binary.as_ptr(), binary.len() as u64);
            let read = call!(
                READ_METADATA,
                system.binary_info,
                reader,
                bytes,
                len,
                &mut info,
                &mut size
            );
            let metadata = read.map_err(Error::from).and_then(|()| Self::copy(info));
            let _ = call!(READ_METADATA, system.free, reader);
            metadata
        }
    }

    /// # Safety
    /// `info` must be null, or metadata as the library returns it.
    unsafe fn copy(info: *const sys::BinaryInfo) -> Result<Self> {
        // SAFETY: each structure is read as the version that its tag names.
        unsafe {
            let head = info
                .as_ref()
                .ok_or_else(|| Error::BadBlob("it has no metadata".into()))?;
            let (graphs, context_spill_fill) = match head.version {
                1 | 2 => {
                    let info = &*info.cast::<sys::BinaryInfoV1>();
                    let hardware = (info.hardware_size as usize >= size_of::<sys::HardwareBlob>())
                        .then(|| read_blob(info.hardware))
                        .flatten()
                        .filter(|blob| blob.version == 1);
                    (
                        slice(info.graphs, info.graph_count),
                        hardware.map(|blob| blob.spill_fill_bytes),
                    )
                }
                3 => {
                    let info = &*info.cast::<sys::BinaryInfoV3>();
                    (slice(info.graphs, info.graph_count), None)
                }
                _ => {
                    return Err(Error::UnsupportedFile(
                        "a newer version of QNN's binary metadata",
                    ));
                }
            };
            let blobs = (graphs.iter())
                .filter(|graph| {
                    graph.version >= 3 && graph.blob_size as usize >= size_of::<sys::GraphBlob>()
                })
                .filter_map(|graph| read_blob(graph.blob));
            let tensors = |first, count| -> Result<Vec<_>> {
                slice(first, count)
                    .iter()
                    .map(|tensor| TensorInfo::copy(tensor))
                    .collect()
            };
            let graph = |graph: &sys::GraphInfo| {
                Ok(GraphInfo {
                    name: string(graph.name),
                    inputs: tensors(graph.inputs, graph.input_count)?,
                    outputs: tensors(graph.outputs, graph.output_count)?,
                })
            };
            Ok(Self {
                sdk_version: SdkVersion::parse(&string(head.build_id)),
                spill_fill_bytes: (blobs.clone().map(|blob| blob.spill_fill_bytes))
                    .chain(context_spill_fill)
                    .max()
                    .unwrap_or(0),
                vtcm_mb: blobs.map(|blob| blob.vtcm_mb).max().filter(|&mb| mb > 0),
                graphs: graphs.iter().map(graph).collect::<Result<_>>()?,
            })
        }
    }
}

/// # Safety
/// `blob` must be null or readable. It may point into the binary, at any alignment.
unsafe fn read_blob<T>(blob: *const T) -> Option<T> {
    // SAFETY: the caller's promise.
    (!blob.is_null()).then(|| unsafe { blob.read_unaligned() })
}

impl TensorInfo {
    /// # Safety
    /// The tensor's name and dimensions must be null or valid.
    unsafe fn copy(tensor: &sys::Tensor) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (name, dims) = unsafe {
            (
                string(tensor.name),
                slice(tensor.dims, tensor.rank).to_vec(),
            )
        };
        let quantization = &tensor.quantization;
        let is_fixed_point = matches!(tensor.data_type >> 8, 3 | 4);
        let encoding = if is_fixed_point && quantization.encoding == sys::encoding::PER_TENSOR {
            // SAFETY: the tag names this variant.
            Some(unsafe { quantization.data.per_tensor })
        } else {
            None
        };
        let bytes = sys::data_type::bytes(tensor.data_type)
            .and_then(|width| {
                dims.iter()
                    .try_fold(width as u32, |bytes, dim| bytes.checked_mul(*dim))
            })
            .ok_or_else(|| {
                Error::BadBlob(format!("tensor `{name}` has an impossible type or size"))
            })?;
        let c_name = CString::new(name.as_str()).unwrap_or_default();
        Ok(Self {
            id: tensor.id,
            c_name,
            name,
            data_type: tensor.data_type,
            dims,
            encoding,
            bytes,
        })
    }

    /// The C form, with no memory yet. It points into `self`.
    pub(super) fn raw(&self, role: u32) -> sys::Tensor {
        sys::Tensor {
            id: self.id,
            name: self.c_name.as_ptr(),
            role,
            data_type: self.data_type,
            quantization: self
                .encoding
                .map_or(sys::Quantization::NONE, sys::Quantization::per_tensor),
            rank: self.dims.len() as u32,
            dims: self.dims.as_ptr(),
            ..sys::Tensor::EMPTY
        }
    }
}
