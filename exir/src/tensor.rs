//! Tensors in memory.

use crate::simd::{self, for_pieces, vectorized};
use crate::{Element, Encoding, Error, Lattice, TensorType, WeightFormat};

/// The integer codes of a weight, one for each element, output channel first.
#[derive(Clone, Debug, PartialEq)]
pub enum WeightCodes {
    /// Codes of 4 or 8 bits, sign-extended.
    I8(Vec<i8>),
    /// Codes of 16 bits.
    I16(Vec<i16>),
}

/// A quantized weight: `real = code * block multiplier * channel scale`.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedWeight {
    /// The codes, within [`WeightFormat::code_range`].
    pub codes: WeightCodes,
    /// One positive scale for each output channel.
    pub channel_scales: Vec<f32>,
    /// For [`WeightFormat::Block`], one multiplier in `1..=16` for each block, laid out as
    /// `[channel][block]`. Otherwise empty.
    pub block_multipliers: Vec<u8>,
}

/// The elements of a [`Tensor`], in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    /// For [`Element::F32`].
    F32(Vec<f32>),
    /// For [`Element::I32`].
    I32(Vec<i32>),
    /// For [`Element::U8`].
    U8(Vec<u8>),
    /// For [`Element::U16`].
    U16(Vec<u16>),
    /// For [`Element::Weight`].
    Weight(QuantizedWeight),
}

/// A type together with data that fits it.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    ty: TensorType,
    data: Data,
}

impl Tensor {
    /// Joins a type and its data, after checking that they agree.
    pub fn new(ty: TensorType, data: Data) -> Result<Self, Error> {
        let length = match (ty.element, &data) {
            (Element::F32, Data::F32(values)) => Some(values.len()),
            (Element::I32, Data::I32(values)) => Some(values.len()),
            (Element::U8(_), Data::U8(codes)) => Some(codes.len()),
            (Element::U16(_), Data::U16(codes)) => Some(codes.len()),
            (Element::Weight(format), Data::Weight(weight)) => {
                weight.checked_length(format, ty.shape.first().copied().unwrap_or(0))
            }
            _ => None,
        };
        if length.map(|length| length as u64) != Some(ty.element_count()) {
            return Err(Error::DataMismatch { ty });
        }
        Ok(Self { ty, data })
    }

    /// A float tensor.
    pub fn from_f32(shape: impl Into<Vec<usize>>, values: Vec<f32>) -> Result<Self, Error> {
        Self::new(TensorType::new(Element::F32, shape), Data::F32(values))
    }

    /// A tensor of indices.
    pub fn from_i32(shape: impl Into<Vec<usize>>, values: Vec<i32>) -> Result<Self, Error> {
        Self::new(TensorType::new(Element::I32, shape), Data::I32(values))
    }

    /// Rounds real numbers to the codes of `ty`, which is a float, 8-bit or 16-bit type.
    pub fn from_real(ty: TensorType, values: Vec<f32>) -> Result<Self, Error> {
        let data = match ty.element {
            Element::U8(encoding) => {
                Data::U8(simd::map(&values, move |x| encoding.quantize(x, 255) as u8))
            }
            Element::U16(encoding) => Data::U16(simd::map(&values, move |x| {
                encoding.quantize(x, 65535) as u16
            })),
            Element::F32 | Element::I32 | Element::Weight(_) => Data::F32(values),
        };
        Self::new(ty, data)
    }

    /// The type.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The elements.
    pub fn data(&self) -> &Data {
        &self.data
    }

    /// Takes the elements.
    pub fn into_data(self) -> Data {
        self.data
    }

    /// The real numbers that the elements stand for. Float data is borrowed.
    pub fn to_real(&self) -> std::borrow::Cow<'_, [f32]> {
        let encoding = self.ty.element.encoding().unwrap_or(Encoding {
            scale: 1.0,
            zero_point: 0,
        });
        match &self.data {
            Data::F32(values) => values.into(),
            Data::I32(values) => values.iter().map(|&value| value as f32).collect(),
            Data::U8(codes) => {
                simd::map(codes, move |code| encoding.dequantize(code.into())).into()
            }
            Data::U16(codes) => {
                simd::map(codes, move |code| encoding.dequantize(code.into())).into()
            }
            Data::Weight(weight) => {
                let mut values = vec![0.0; self.ty.element_count() as usize];
                let columns = values.len() / weight.channel_scales.len();
                for_pieces(&mut values, columns, &|offset, rows| {
                    weight.dequantize_into(offset / columns, rows)
                });
                values.into()
            }
        }
    }

    /// Like [`to_real`](Self::to_real), and reuses the memory of float data.
    pub fn into_real(self) -> Vec<f32> {
        match self.data {
            Data::F32(values) => values,
            _ => self.to_real().into_owned(),
        }
    }
}

impl QuantizedWeight {
    /// The number of codes, if codes, scales and multipliers are all valid for `format`.
    fn checked_length(&self, format: WeightFormat, channels: usize) -> Option<usize> {
        let (lowest, highest) = format.code_range();
        let fits = |code: i32| (lowest <= code) & (code <= highest);
        let (length, codes_fit) = match (&self.codes, format.code_bits()) {
            (WeightCodes::I8(codes), 4 | 8) => (
                codes.len(),
                codes
                    .iter()
                    .fold(true, |all, &code| all & fits(code.into())),
            ),
            (WeightCodes::I16(codes), 16) => (
                codes.len(),
                codes
                    .iter()
                    .fold(true, |all, &code| all & fits(code.into())),
            ),
            _ => return None,
        };
        let columns = length
            .checked_div(channels)
            .filter(|&columns| columns > 0)?;
        let blocks = match format {
            WeightFormat::PerChannel { .. } => 0,
            WeightFormat::Block { size } if size > 0 && columns % size == 0 => length / size,
            WeightFormat::Lattice(lattice)
                if columns % Lattice::TILE == 0
                    && matches!(&self.codes, WeightCodes::I8(codes) if lattice.holds(codes)) =>
            {
                0
            }
            WeightFormat::Block { .. } | WeightFormat::Lattice(_) => return None,
        };
        let valid = codes_fit
            && self.channel_scales.len() == channels
            && self
                .channel_scales
                .iter()
                .all(|scale| scale.is_finite() && *scale > 0.0)
            && self.block_multipliers.len() == blocks
            && self
                .block_multipliers
                .iter()
                .all(|multiplier| (1..=16).contains(multiplier));
        valid.then_some(length)
    }

    /// Fills `out` with the real values of whole channels, from `first_channel` on.
    pub(crate) fn dequantize_into(&self, first_channel: usize, out: &mut [f32]) {
        match &self.codes {
            WeightCodes::I8(codes) => self.scale(codes, first_channel, out),
            WeightCodes::I16(codes) => self.scale(codes, first_channel, out),
        }
    }

    fn scale<T: Copy + Into<f32>>(&self, codes: &[T], first_channel: usize, out: &mut [f32]) {
        let columns = codes.len() / self.channel_scales.len();
        let blocks = (self.block_multipliers.len() / self.channel_scales.len()).max(1);
        let block_size = columns / blocks;
        vectorized(
            #[inline(always)]
            || {
                for (channel, row) in (first_channel..).zip(out.chunks_exact_mut(columns)) {
                    for (block, out) in (channel * blocks..).zip(row.chunks_exact_mut(block_size)) {
                        let multiplier = self.block_multipliers.get(block).copied().unwrap_or(1);
                        let step = f32::from(multiplier) * self.channel_scales[channel];
                        for (out, &code) in out.iter_mut().zip(&codes[block * block_size..]) {
                            *out = code.into() * step;
                        }
                    }
                }
            },
        )
    }
}
