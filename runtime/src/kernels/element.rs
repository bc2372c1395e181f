//! Reading and writing single elements of any numeric type, at any alignment.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use ptero_program_schema::ScalarType as T;

use crate::values::Scalar;

/// Whether [`load`] and [`store`] handle this type.
pub(crate) fn is_numeric(ty: T) -> bool {
    is_float(ty)
        || matches!(
            ty,
            T::Bool | T::U8 | T::I8 | T::U16 | T::I16 | T::U32 | T::I32 | T::I64
        )
}

pub(crate) fn is_float(ty: T) -> bool {
    matches!(ty, T::F16 | T::BF16 | T::F32 | T::F64)
}

pub(crate) fn load(ty: T, bytes: &[u8], index: usize) -> Scalar {
    fn get<E: Pod>(bytes: &[u8], index: usize) -> E {
        pod_read_unaligned(&bytes[index * size_of::<E>()..][..size_of::<E>()])
    }
    match ty {
        T::Bool => Scalar::Bool(bytes[index] != 0),
        T::U8 => Scalar::Int(bytes[index].into()),
        T::I8 => Scalar::Int(get::<i8>(bytes, index).into()),
        T::U16 => Scalar::Int(get::<u16>(bytes, index).into()),
        T::I16 => Scalar::Int(get::<i16>(bytes, index).into()),
        T::U32 => Scalar::Int(get::<u32>(bytes, index).into()),
        T::I32 => Scalar::Int(get::<i32>(bytes, index).into()),
        T::I64 => Scalar::Int(get(bytes, index)),
        T::F16 => Scalar::Double(get::<f16>(bytes, index).into()),
        T::BF16 => Scalar::Double(get::<bf16>(bytes, index).into()),
        T::F32 => Scalar::Double(get::<f32>(bytes, index).into()),
        T::F64 => Scalar::Double(get(bytes, index)),
        _ => unreachable!("operands are checked to be numeric"),
    }
}

/// Converts as C++ does: floats are truncated toward zero, and integers wrap.
pub(crate) fn store(ty: T, bytes: &mut [u8], index: usize, value: Scalar) {
    fn set<E: Pod>(bytes: &mut [u8], index: usize, element: E) {
        bytes[index * size_of::<E>()..][..size_of::<E>()].copy_from_slice(bytes_of(&element));
    }
    match ty {
        T::Bool => bytes[index] = value.is_true().into(),
        T::U8 | T::I8 => bytes[index] = value.to_i64() as u8,
        T::U16 | T::I16 => set(bytes, index, value.to_i64() as u16),
        T::U32 | T::I32 => set(bytes, index, value.to_i64() as u32),
        T::I64 => set(bytes, index, value.to_i64()),
        T::F16 => set(bytes, index, f16::from_f32(value.to_f64() as f32)),
        T::BF16 => set(bytes, index, bf16::from_f32(value.to_f64() as f32)),
        T::F32 => set(bytes, index, value.to_f64() as f32),
        T::F64 => set(bytes, index, value.to_f64()),
        _ => unreachable!("operands are checked to be numeric"),
    }
}
