//! Tensors that own their elements, for calls where convenience matters more than speed.

use half::{bf16, f16};
use ptero_program_schema::ScalarType;

use crate::{Buffer, Error, TensorInfo};

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod {
    /// The matching scalar type.
    const SCALAR_TYPE: ScalarType;
}

macro_rules! elements {
    ($($rust:ty => $scalar:ident),*) => {$(
        impl Element for $rust {
            const SCALAR_TYPE: ScalarType = ScalarType::$scalar;
        }
    )*};
}

elements!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// An input or output of [`Method::run`](crate::Method::run).
#[derive(Debug)]
pub struct OwnedTensor {
    pub(crate) info: TensorInfo,
    /// May be longer than the elements.
    pub(crate) buffer: Buffer,
}

impl OwnedTensor {
    /// Copies `elements` into a tensor of this shape.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, elements: &[T]) -> Result<Self, Error> {
        Self::from_bytes(
            TensorInfo::new(T::SCALAR_TYPE, shape),
            bytemuck::cast_slice(elements),
        )
    }

    /// Copies little-endian elements into a tensor.
    pub fn from_bytes(info: TensorInfo, bytes: &[u8]) -> Result<Self, Error> {
        if info.byte_len() != bytes.len() {
            let (needed, given) = (info.byte_len(), bytes.len());
            return Err(Error::Tensor(format!(
                "{info} takes {needed} bytes, but {given} were given"
            )));
        }
        let mut tensor = Self::zeroed(info)?;
        tensor.buffer.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A tensor of zeros.
    pub fn zeroed(info: TensorInfo) -> Result<Self, Error> {
        Ok(Self {
            buffer: Buffer::zeroed(info.byte_len())?,
            info,
        })
    }

    /// The type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The elements as bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.info.byte_len()]
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], Error> {
        if T::SCALAR_TYPE != self.info.scalar_type {
            return Err(Error::Tensor(format!(
                "{} cannot be read as {}",
                self.info,
                T::SCALAR_TYPE
            )));
        }
        Ok(bytemuck::cast_slice(self.bytes()))
    }
}
