//! Builds a graph in the library, or only asks whether the library accepts its operators.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

pub use super::log::Traffic;
use super::{Context, Session, call, check, enter, log, with_configs};
use crate::CallError;
use crate::diagnostics::Step;
use crate::sys::{self, Custom, ScaleOffset, data_type, role};

/// Constants above this size are dropped as soon as the library has its own copy.
const KEPT_BYTES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(usize);

/// How codes stand for real numbers. The weight encodings are symmetric, along the last axis.
#[derive(Clone)]
pub enum Quantization {
    None,
    PerTensor(ScaleOffset),
    PerChannel {
        scales: Vec<f32>,
    },
    PerChannel4Bit {
        scales: Vec<f32>,
    },
    Blocks {
        scales: Vec<f32>,
        multipliers: Vec<u8>,
    },
}

#[derive(Clone)]
pub struct TensorType {
    pub data_type: u32,
    pub dims: Vec<u32>,
    pub quantization: Quantization,
}

pub enum Role {
    Input,
    Output,
    Internal,
    Constant(Vec<u8>),
}

pub enum Param {
    Bool(bool),
    U32(u32),
    I32(i32),
    F32(f32),
    /// A list, or with `columns` a matrix, of `U32` or `I32` values.
    Tensor {
        data_type: u32,
        columns: Option<u32>,
        values: Vec<u32>,
    },
}

impl Param {
    pub fn list(values: impl IntoIterator<Item = usize>) -> Self {
        Self::Tensor {
            data_type: data_type::U32,
            columns: None,
            values: values.into_iter().map(|value| value as u32).collect(),
        }
    }

    pub fn matrix(data_type: u32, columns: u32, values: impl IntoIterator<Item = usize>) -> Self {
        Self::Tensor {
            data_type,
            columns: Some(columns),
            values: values.into_iter().map(|value| value as u32).collect(),
        }
    }
}

/// A tensor's C form, and the heap data that it points to.
struct Entry {
    raw: sys::Tensor,
    _ty: TensorType,
    data: Vec<u8>,
    _name: CString,
    _channels: Vec<ScaleOffset>,
    _offsets: Vec<i32>,
    _blocks: Vec<sys::BlockExpansion>,
}

pub struct GraphBuilder<'a> {
    session: &'a Session,
    /// Null while only validating.
    handle: sys::Handle,
    tensors: Vec<Entry>,
}

impl<'a> GraphBuilder<'a> {
    pub fn new(context: &'a Context, name: &str, options: &[Custom]) -> Result<Self, CallError> {
        let (name, mut handle) = (c_string(name), null_mut());
        context.session.compiling(|| {
            // SAFETY: the context is alive for `'a`, and the name and options outlive the call.
            with_configs(options, None, |configs| unsafe {
                call!(
                    CREATE_GRAPH,
                    context.session.library.htp.graph_create,
                    context.handle,
                    name.as_ptr(),
                    configs,
                    &mut handle
                )
            })
        })?;
        Ok(Self {
            session: &context.session,
            handle,
            tensors: Vec::new(),
        })
    }

    /// A builder that validates each operator, and builds nothing.
    pub fn validator(session: &'a Session) -> Self {
        Self {
            session,
            handle: null_mut(),
            tensors: Vec::new(),
        }
    }

    pub fn is_validator(&self) -> bool {
        self.handle.is_null()
    }

    /// # Panics
    /// If a constant's data or a weight's scales do not fit the dimensions.
    pub fn tensor(
        &mut self,
        name: &str,
        ty: TensorType,
        role: Role,
    ) -> Result<TensorId, CallError> {
        let mut entry = Entry::new(name, ty, role);
        if !self.is_validator() {
            // SAFETY: `Entry::new` has checked the size of every array that the tensor points to.
            unsafe {
                call!(
                    ADD_TENSOR,
                    self.session.library.htp.tensor_create,
                    self.handle,
                    &mut entry.raw
                )?
            };
        }
        self.tensors.push(entry);
        Ok(TensorId(self.tensors.len() - 1))
    }

    pub fn operator(
        &mut self,
        name: &str,
        kind: &CStr,
        inputs: &[TensorId],
        params: Vec<(&CStr, Param)>,
        output: TensorId,
    ) -> Result<(), CallError> {
        let params = params
            .into_iter()
            .map(|(key, value)| self.param(name, key, value));
        let mut params = params.collect::<Result<Vec<_>, _>>()?;
        let mut raw_inputs: Vec<_> = inputs.iter().map(|id| self.tensors[id.0].raw).collect();
        let mut raw_output = self.tensors[output.0].raw;
        let name = c_string(name);
        let operator = sys::Operator {
            version: 1,
            name: name.as_ptr(),
            package: c"qti.aisw".as_ptr(),
            kind: kind.as_ptr(),
            param_count: params.len() as u32,
            params: params.as_mut_ptr(),
            input_count: raw_inputs.len() as u32,
            inputs: raw_inputs.as_mut_ptr(),
            output_count: 1,
            outputs: &mut raw_output,
        };
        let (htp, backend) = (&self.session.library.htp, self.session.backend);
        // SAFETY: everything that the operator points to outlives the call.
        self.session.for_own_chip(|| unsafe {
            if self.is_validator() {
                call!(VALIDATE, htp.backend_validate, backend, operator)
            } else {
                call!(ADD_OPERATOR, htp.graph_add_node, self.handle, operator)
            }
        })?;
        if self.is_validator() {
            return Ok(());
        }
        for id in inputs {
            let entry = &mut self.tensors[id.0];
            if entry.data.len() > KEPT_BYTES {
                (entry.data, entry.raw.memory, entry.raw.memory_size) = (Vec::new(), null_mut(), 0);
            }
        }
        Ok(())
    }

    fn param(&mut self, operator: &str, key: &CStr, value: Param) -> Result<sys::Param, CallError> {
        let scalar = |data_type, bits: u32| {
            (
                sys::PARAM_SCALAR,
                sys::ParamValue {
                    scalar: sys::Scalar {
                        data_type,
                        bits: bits.into(),
                    },
                },
            )
        };
        let (kind, value) = match value {
            Param::Bool(value) => scalar(data_type::BOOL, value.into()),
            Param::U32(value) => scalar(data_type::U32, value),
            Param::I32(value) => scalar(data_type::I32, value.cast_unsigned()),
            Param::F32(value) => scalar(data_type::F32, value.to_bits()),
            Param::Tensor {
                data_type,
                columns,
                values,
            } => {
                let len = values.len() as u32;
                let dims = columns.map_or(vec![len], |columns| vec![len / columns, columns]);
                let ty = TensorType {
                    data_type,
                    dims,
                    quantization: Quantization::None,
                };
                let data = values
                    .iter()
                    .flat_map(|value| value.to_ne_bytes())
                    .collect();
                let id = self.tensor(
                    &format!("{operator}:{}", key.to_string_lossy()),
                    ty,
                    Role::Constant(data),
                )?;
                (
                    sys::PARAM_TENSOR,
                    sys::ParamValue {
                        tensor: self.tensors[id.0].raw,
                    },
                )
            }
        };
        Ok(sys::Param {
            kind,
            name: key.as_ptr(),
            value,
        })
    }

    /// Compiles the graph.
    pub fn finalize(self) -> Result<Traffic, CallError> {
        let finalize = self.session.library.htp.graph_finalize;
        self.session.compiling(|| {
            enter(&Step::FINALIZE, || {
                // SAFETY: the graph's context is alive; a profile and a signal are optional.
                let status =
                    finalize.map(|call| unsafe { call(self.handle, null_mut(), null_mut()) });
                check(&Step::FINALIZE, status)?;
                Ok(log::traffic())
            })
        })
    }
}

impl TensorType {
    /// `None` if the tensor is too large for QNN's 32-bit sizes.
    pub fn bytes(&self) -> Option<u32> {
        let width = data_type::bytes(self.data_type)? as u32;
        self.dims
            .iter()
            .try_fold(width, |bytes, dim| bytes.checked_mul(*dim))
    }
}

impl Entry {
    fn new(name: &str, ty: TensorType, role: Role) -> Self {
        let (role, mut data) = match role {
            Role::Input => (role::INPUT, Vec::new()),
            Role::Output => (role::OUTPUT, Vec::new()),
            Role::Internal => (role::INTERNAL, Vec::new()),
            Role::Constant(data) => {
                assert_eq!(
                    ty.bytes().map(|bytes| bytes as usize),
                    Some(data.len()),
                    "size of `{name}`"
                );
                (role::CONSTANT, data)
            }
        };
        let (axis, count) = (
            ty.dims.len() as i32 - 1,
            ty.dims.last().copied().unwrap_or(1),
        );
        let symmetric = |scales: &[f32]| -> Vec<_> {
            assert_eq!(scales.len(), count as usize, "scales of `{name}`");
            scales
                .iter()
                .map(|&scale| ScaleOffset { scale, offset: 0 })
                .collect()
        };
        let (mut channels, mut offsets, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        let mut quantization = sys::Quantization {
            definition: sys::DEFINED,
            ..sys::Quantization::NONE
        };
        match &ty.quantization {
            Quantization::None => quantization = sys::Quantization::NONE,
            Quantization::PerTensor(encoding) => {
                quantization = sys::Quantization::per_tensor(*encoding)
            }
            Quantization::PerChannel { scales } => {
                channels = symmetric(scales);
                quantization.encoding = sys::encoding::PER_AXIS;
                quantization.data.per_axis = sys::PerAxis {
                    axis,
                    count,
                    channels: channels.as_ptr(),
                };
            }
            Quantization::PerChannel4Bit { scales } => {
                offsets = symmetric(scales)
                    .iter()
                    .map(|channel| channel.offset)
                    .collect();
                quantization.encoding = sys::encoding::NARROW_PER_AXIS;
                quantization.data.narrow_per_axis = sys::NarrowPerAxis {
                    bits: 4,
                    axis,
                    count,
                    scales: scales.as_ptr(),
                    offsets: offsets.as_ptr(),
                };
            }
            Quantization::Blocks {
                scales,
                multipliers,
            } => {
                channels = symmetric(scales);
                blocks.push(sys::BlockExpansion {
                    axis,
                    channels: channels.as_ptr(),
                    blocks_per_channel: multipliers.len() as u32 / count,
                    multiplier_bits: 4,
                    multiplier_storage: 0,
                    multipliers: multipliers.as_ptr(),
                });
                quantization.encoding = sys::encoding::BLOCK_EXPANSION;
                quantization.data.block_expansion = blocks.as_ptr();
            }
        }
        let name = c_string(name);
        let raw = sys::Tensor {
            name: name.as_ptr(),
            role,
            data_type: ty.data_type,
            quantization,
            rank: ty.dims.len() as u32,
            dims: if ty.dims.is_empty() {
                null()
            } else {
                ty.dims.as_ptr()
            },
            memory: if data.is_empty() {
                null_mut()
            } else {
                data.as_mut_ptr().cast()
            },
            memory_size: data.len() as u32,
            ..sys::Tensor::EMPTY
        };
        Self {
            raw,
            _ty: ty,
            data,
            _name: name,
            _channels: channels,
            _offsets: offsets,
            _blocks: blocks,
        }
    }
}

fn c_string(name: &str) -> CString {
    CString::new(name.replace('\0', "")).unwrap_or_default()
}
