//! The types of values: element kinds, encodings and shapes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Lattice;

/// Maps integer codes to real numbers: `real = (code - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    /// The distance between neighbouring codes. Positive and finite.
    pub scale: f32,
    /// The code that stands for zero.
    pub zero_point: i32,
}

impl Encoding {
    /// The real number that `code` stands for.
    #[inline]
    pub fn dequantize(self, code: i32) -> f32 {
        (code - self.zero_point) as f32 * self.scale
    }

    /// The code in `0..=max_code` that is nearest to `real`.
    #[inline]
    pub fn quantize(self, real: f32, max_code: i32) -> i32 {
        let steps = (real / self.scale).round_ties_even();
        // Adding 2^23 leaves the code in the low bits, which vectorizes where a cast does not.
        let code = (steps + self.zero_point as f32)
            .max(0.0)
            .min(max_code as f32);
        ((code + (1 << 23) as f32).to_bits() & 0x7f_ffff) as i32
    }
}

/// How a weight's integer codes are scaled. All formats are symmetric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WeightFormat {
    /// One scale for each output channel.
    PerChannel {
        /// The width of a code: 4, 8 or 16.
        bits: u8,
    },
    /// Low-power block quantization (LPBQ): 4-bit codes, a multiplier in `1..=16` for each block
    /// of input channels, and one scale for each output channel.
    Block {
        /// Input channels in a block.
        size: usize,
    },
    /// Codes of 8 bits that lie on a lattice, and so are stored in 4.5 to 6. There is one scale for
    /// each output channel.
    Lattice(Lattice),
}

impl WeightFormat {
    /// The width of a code.
    pub fn code_bits(self) -> u8 {
        match self {
            Self::PerChannel { bits } => bits,
            Self::Block { .. } => 4,
            Self::Lattice(_) => 8,
        }
    }

    /// The smallest and the largest code. Four bits and lattices use all their codes. The others are
    /// symmetric, and 16 bits end where two signed bytes do.
    pub fn code_range(self) -> (i32, i32) {
        match self.code_bits() {
            4 => (-8, 7),
            8 if matches!(self, Self::Lattice(_)) => (-128, 127),
            8 => (-127, 127),
            _ => (-0x7f7f, 0x7f7f),
        }
    }

    /// Bits for one weight of a row with `columns` inputs, scales included. A block's multiplier
    /// counts as the whole byte that stores it.
    pub fn bits_per_weight(self, columns: usize) -> f64 {
        let bits = match self {
            Self::PerChannel { bits } => bits.into(),
            Self::Block { size } => 4.0 + 8.0 / size as f64,
            Self::Lattice(lattice) => 4.0 * lattice.stored_width(columns) as f64 / columns as f64,
        };
        bits + 32.0 / columns as f64
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerChannel { bits } => write!(f, "int{bits}"),
            Self::Block { size } => write!(f, "lpbq{size}"),
            Self::Lattice(lattice) => write!(f, "lattice{}", lattice.group()),
        }
    }
}

/// What one element of a tensor is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Element {
    /// A 32-bit float.
    F32,
    /// An index, such as a token id. Never quantized.
    I32,
    /// An 8-bit code.
    U8(Encoding),
    /// A 16-bit code.
    U16(Encoding),
    /// A code of a constant weight, whose scales come with its data.
    Weight(WeightFormat),
}

impl Element {
    /// The encoding of a [`U8`](Self::U8) or [`U16`](Self::U16) element.
    pub fn encoding(self) -> Option<Encoding> {
        match self {
            Self::U8(encoding) | Self::U16(encoding) => Some(encoding),
            Self::F32 | Self::I32 | Self::Weight(_) => None,
        }
    }

    /// Bytes that one element takes in a [`Tensor`](crate::Tensor).
    pub fn byte_size(self) -> u64 {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::U16(_) => 2,
            Self::U8(_) => 1,
            Self::Weight(format) => u64::from(format.code_bits().div_ceil(8)),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => f.write_str("f32"),
            Self::I32 => f.write_str("i32"),
            Self::U8(encoding) => write!(f, "u8({:e}, {})", encoding.scale, encoding.zero_point),
            Self::U16(encoding) => write!(f, "u16({:e}, {})", encoding.scale, encoding.zero_point),
            Self::Weight(format) => format.fmt(f),
        }
    }
}

/// The element kind and the static, row-major shape of a value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorType {
    /// What one element is.
    pub element: Element,
    /// The size of each axis. A size may be zero.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// A type from its parts.
    pub fn new(element: Element, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            element,
            shape: shape.into(),
        }
    }

    /// The number of elements. Saturates, though no type in a graph is that large.
    pub fn element_count(&self) -> u64 {
        self.shape
            .iter()
            .fold(1, |count, &size| count.saturating_mul(size as u64))
    }

    /// The number of bytes. Saturates, though no type in a graph is that large.
    pub fn byte_size(&self) -> u64 {
        self.element_count()
            .saturating_mul(self.element.byte_size())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.shape)
    }
}
