//! Tensors, encodings and operators.

use std::ffi::{c_char, c_void};
use std::ptr::null;

pub mod data_type {
    pub const I32: u32 = 0x032;
    pub const I64: u32 = 0x064;
    pub const U32: u32 = 0x132;
    pub const F16: u32 = 0x216;
    pub const F32: u32 = 0x232;
    pub const SIGNED_FIXED_8: u32 = 0x308;
    pub const SIGNED_FIXED_16: u32 = 0x316;
    pub const SIGNED_FIXED_32: u32 = 0x332;
    pub const UNSIGNED_FIXED_8: u32 = 0x408;
    pub const UNSIGNED_FIXED_16: u32 = 0x416;
    pub const BOOL: u32 = 0x508;

    /// The low byte of a type spells its width in bits as two decimal digits.
    pub fn bytes(data_type: u32) -> Option<usize> {
        match data_type & 0xff {
            0x08 => Some(1),
            0x16 => Some(2),
            0x32 => Some(4),
            0x64 => Some(8),
            _ => None,
        }
    }
}

pub mod role {
    pub const INPUT: u32 = 0;
    pub const OUTPUT: u32 = 1;
    pub const INTERNAL: u32 = 3;
    pub const CONSTANT: u32 = 4;
}

pub mod encoding {
    pub const PER_TENSOR: u32 = 0;
    pub const PER_AXIS: u32 = 1;
    pub const NARROW_PER_AXIS: u32 = 3;
    pub const BLOCK_EXPANSION: u32 = 5;
}

pub const UNDEFINED: u32 = 0x7fff_ffff;
pub const DEFINED: u32 = 1;
pub const MEMORY_RAW: u32 = 0;
pub const MEMORY_HANDLE: u32 = 1;

/// A real value is `scale * (code + offset)`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaleOffset {
    pub scale: f32,
    pub offset: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PerAxis {
    pub axis: i32,
    pub count: u32,
    pub channels: *const ScaleOffset,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct NarrowPerAxis {
    pub bits: u32,
    pub axis: i32,
    pub count: u32,
    pub scales: *const f32,
    pub offsets: *const i32,
}

#[repr(C)]
pub struct BlockExpansion {
    pub axis: i32,
    pub channels: *const ScaleOffset,
    pub blocks_per_channel: u32,
    pub multiplier_bits: u32,
    /// Zero for one byte a multiplier.
    pub multiplier_storage: u32,
    pub multipliers: *const u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union EncodingData {
    pub per_tensor: ScaleOffset,
    pub per_axis: PerAxis,
    pub narrow_per_axis: NarrowPerAxis,
    pub block_expansion: *const BlockExpansion,
    pub zeroed: [u64; 4],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Quantization {
    pub definition: u32,
    pub encoding: u32,
    pub data: EncodingData,
}

impl Quantization {
    pub const NONE: Self = Self {
        definition: UNDEFINED,
        encoding: UNDEFINED,
        data: EncodingData { zeroed: [0; 4] },
    };

    pub fn per_tensor(scale_offset: ScaleOffset) -> Self {
        let mut data = Self::NONE.data;
        data.per_tensor = scale_offset;
        Self {
            definition: DEFINED,
            encoding: encoding::PER_TENSOR,
            data,
        }
    }
}

/// The second version of the tensor. The first is a prefix of it, and takes the same room.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub version: u32,
    pub padding: u32,
    pub id: u32,
    pub name: *const c_char,
    pub role: u32,
    pub format: u32,
    pub data_type: u32,
    pub quantization: Quantization,
    pub rank: u32,
    pub dims: *const u32,
    pub memory_kind: u32,
    /// The bytes, or a registered handle, as `memory_kind` says.
    pub memory: *mut c_void,
    pub memory_size: u32,
    pub dynamic_dims: *const u8,
    pub sparse_layout: [u32; 3],
    pub is_produced: u8,
}

impl Tensor {
    pub const EMPTY: Self = Self {
        version: 2,
        padding: 0,
        id: 0,
        name: null(),
        role: UNDEFINED,
        format: 0,
        data_type: UNDEFINED,
        quantization: Quantization::NONE,
        rank: 0,
        dims: null(),
        memory_kind: MEMORY_RAW,
        memory: std::ptr::null_mut(),
        memory_size: 0,
        dynamic_dims: null(),
        sparse_layout: [UNDEFINED, 0, 0],
        is_produced: 0,
    };
}

/// A narrower value sits in the low bytes of `bits`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Scalar {
    pub data_type: u32,
    pub bits: u64,
}

pub const PARAM_SCALAR: u32 = 0;
pub const PARAM_TENSOR: u32 = 1;

#[repr(C)]
pub union ParamValue {
    pub scalar: Scalar,
    pub tensor: Tensor,
}

#[repr(C)]
pub struct Param {
    pub kind: u32,
    pub name: *const c_char,
    pub value: ParamValue,
}

#[repr(C)]
pub struct Operator {
    pub version: u32,
    pub name: *const c_char,
    pub package: *const c_char,
    pub kind: *const c_char,
    pub param_count: u32,
    pub params: *mut Param,
    pub input_count: u32,
    pub inputs: *mut Tensor,
    pub output_count: u32,
    pub outputs: *mut Tensor,
}
