//! Element types of tensors.

use std::fmt;

macro_rules! scalar_types {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal, $size:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ScalarType {
            $($(#[$doc])* $variant,)*
        }

        impl ScalarType {
            /// The bytes that one element takes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// A short name, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// PyTorch's number for this type, which files and `dtype` arguments use.
            pub const fn code(self) -> i8 {
                match self { $(Self::$variant => $code,)* }
            }

            /// The type that has this [`code`](Self::code).
            pub const fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

scalar_types! {
    /// Unsigned 8-bit integer.
    U8 = 0, "u8", 1;
    /// Signed 8-bit integer.
    I8 = 1, "i8", 1;
    /// Signed 16-bit integer.
    I16 = 2, "i16", 2;
    /// Signed 32-bit integer.
    I32 = 3, "i32", 4;
    /// Signed 64-bit integer.
    I64 = 4, "i64", 8;
    /// IEEE half precision.
    F16 = 5, "f16", 2;
    /// IEEE single precision.
    F32 = 6, "f32", 4;
    /// IEEE double precision.
    F64 = 7, "f64", 8;
    /// One byte, 0 or 1.
    Bool = 11, "bool", 1;
    /// PyTorch's `qint8`.
    QI8 = 12, "qint8", 1;
    /// PyTorch's `quint8`.
    QU8 = 13, "quint8", 1;
    /// PyTorch's `qint32`.
    QI32 = 14, "qint32", 4;
    /// The upper half of an `f32`.
    BF16 = 15, "bf16", 2;
    /// Two 4-bit codes in a byte.
    QU4x2 = 16, "quint4x2", 1;
    /// Four 2-bit codes in a byte.
    QU2x4 = 17, "quint2x4", 1;
    /// Sixteen bits with no meaning of their own.
    Bits16 = 22, "bits16", 2;
    /// 8-bit float with 5 exponent bits.
    F8E5M2 = 23, "f8e5m2", 1;
    /// 8-bit float with 4 exponent bits and no infinities.
    F8E4M3Fn = 24, "f8e4m3fn", 1;
    /// 8-bit float with 5 exponent bits, no infinities and no negative zero.
    F8E5M2Fnuz = 25, "f8e5m2fnuz", 1;
    /// 8-bit float with 4 exponent bits, no infinities and no negative zero.
    F8E4M3Fnuz = 26, "f8e4m3fnuz", 1;
    /// Unsigned 16-bit integer.
    U16 = 27, "u16", 2;
    /// Unsigned 32-bit integer.
    U32 = 28, "u32", 4;
    /// Unsigned 64-bit integer.
    U64 = 29, "u64", 8;
}

impl fmt::Display for ScalarType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
