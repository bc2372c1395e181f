//! Puts exir's types and constants into QNN's forms.

use std::borrow::Cow;

use ptero_exir::{Constant, Data, Element, Encoding, WeightCodes, WeightFormat};

use crate::Arch;
use crate::api::builder::{Quantization, TensorType};
use crate::sys::{ScaleOffset, data_type};

/// The type of an activation. QNN has no scalars, so one becomes a list of one.
pub fn activation_type(element: Element, shape: &[usize]) -> TensorType {
    let per_tensor = |Encoding { scale, zero_point }| {
        Quantization::PerTensor(ScaleOffset {
            scale,
            offset: -zero_point,
        })
    };
    let (data_type, quantization) = match element {
        Element::F32 | Element::Weight(_) => (data_type::F32, Quantization::None),
        Element::I32 => (data_type::I32, Quantization::None),
        Element::U8(encoding) => (data_type::UNSIGNED_FIXED_8, per_tensor(encoding)),
        Element::U16(encoding) => (data_type::UNSIGNED_FIXED_16, per_tensor(encoding)),
    };
    let dims = if shape.is_empty() {
        vec![1]
    } else {
        shape.iter().map(|&dim| dim as u32).collect()
    };
    TensorType {
        data_type,
        dims,
        quantization,
    }
}

/// The bytes of a constant that is not a convolution's weight.
pub fn constant_bytes(constant: &Constant) -> Result<Vec<u8>, ptero_exir::Error> {
    let tensor = constant.load()?;
    Ok(match tensor.data() {
        Data::U8(codes) => codes.clone(),
        Data::U16(codes) => bytemuck::cast_slice(codes).to_vec(),
        Data::I32(values) => bytemuck::cast_slice(values).to_vec(),
        Data::F32(_) | Data::Weight(_) => bytemuck::cast_slice(&tensor.to_real()).to_vec(),
    })
}

/// The weight of a convolution or a linear layer, as QNN's filter: `[height, width, in, out]`.
pub struct Filter<'a> {
    pub weight: &'a Constant,
    pub input: Element,
    /// A float convolution takes real numbers, whatever the weight is stored as.
    pub output: Element,
    pub arch: Arch,
}

impl Filter<'_> {
    pub fn load(&self) -> Result<(TensorType, Vec<u8>), ptero_exir::Error> {
        let tensor = self.weight.load()?;
        let channels = tensor.shape()[0];
        let (Data::Weight(weight), Some(format)) = (tensor.data(), self.format()) else {
            return Ok((
                self.ty(Vec::new(), Vec::new()),
                transposed(&tensor.to_real(), channels),
            ));
        };
        // A channel's multiplier is its scale times this.
        let encodings = self.input.encoding().zip(self.output.encoding());
        let ratio =
            encodings.map(|(input, output)| f64::from(input.scale) / f64::from(output.scale));
        let least = ratio.map_or(0.0, |it| (least_multiplier(format, self.arch) / it) as f32);
        let scales = &weight.channel_scales;
        let mut bytes = match &weight.codes {
            WeightCodes::I8(codes) => {
                transposed(&coarsened(codes, scales, least, |it| it as i8), channels)
            }
            WeightCodes::I16(codes) => {
                transposed(&coarsened(codes, scales, least, |it| it as i16), channels)
            }
        };
        // QNN wants these with the upper half cleared, though it wants LPBQ's sign-extended.
        if format == (WeightFormat::PerChannel { bits: 4 }) {
            bytes.iter_mut().for_each(|code| *code &= 0x0f);
        }
        let is_wide = matches!(
            (self.input, self.output),
            (Element::U16(_), Element::U16(_))
        );
        let short = ratio.filter(|_| is_wide && self.arch < Arch::V73);
        let scales = scales.iter().map(|scale| scale.max(least));
        let scales = scales
            .map(|it| short.map_or(it, |ratio| shortened(it, ratio)))
            .collect();
        Ok((self.ty(scales, weight.block_multipliers.clone()), bytes))
    }

    /// A filter of the right form, for validating without reading the weight.
    pub fn placeholder(&self) -> (TensorType, Vec<u8>) {
        let ty = self.weight.ty();
        let blocks = match ty.element {
            Element::Weight(WeightFormat::Block { size }) => {
                ty.element_count() as usize / size.max(1)
            }
            _ => 0,
        };
        let ty = self.ty(vec![1.0 / 128.0; ty.shape[0]], vec![1; blocks]);
        let zeros = vec![0; ty.bytes().unwrap_or(0) as usize];
        (ty, zeros)
    }

    fn format(&self) -> Option<WeightFormat> {
        match self.weight.ty().element {
            Element::Weight(format) if self.output != Element::F32 => Some(format),
            _ => None,
        }
    }

    fn ty(&self, scales: Vec<f32>, multipliers: Vec<u8>) -> TensorType {
        let shape = &self.weight.ty().shape;
        let window = if let [_, height, width, _] = shape[..] {
            [height, width]
        } else {
            [1, 1]
        };
        let dims = [window[0], window[1], shape[shape.len() - 1], shape[0]]
            .map(|dim| dim as u32)
            .to_vec();
        let (data_type, quantization) = match self.format() {
            None => (data_type::F32, Quantization::None),
            Some(WeightFormat::Block { size }) => (
                data_type::SIGNED_FIXED_8,
                Quantization::Blocks {
                    multipliers: in_safe_blocks(multipliers, size, scales.len()),
                    scales,
                },
            ),
            Some(WeightFormat::PerChannel { bits: 4 }) => (
                data_type::SIGNED_FIXED_8,
                Quantization::PerChannel4Bit { scales },
            ),
            // Only a linear layer has the form in which a lattice saves bytes.
            Some(WeightFormat::PerChannel { bits: 8 } | WeightFormat::Lattice(_)) => (
                data_type::SIGNED_FIXED_8,
                Quantization::PerChannel { scales },
            ),
            Some(WeightFormat::PerChannel { .. }) => (
                data_type::SIGNED_FIXED_16,
                Quantization::PerChannel { scales },
            ),
        };
        TensorType {
            data_type,
            dims,
            quantization,
        }
    }
}

/// Twice the smallest multiplier from a channel's sum to its output code that the NPU holds. Below
/// that it wraps around, and the channel saturates. The limits were measured on the emulator.
fn least_multiplier(format: WeightFormat, arch: Arch) -> f64 {
    let exponent = match format {
        WeightFormat::PerChannel { bits: 16 } => -31,
        WeightFormat::PerChannel { bits: 4 } if arch >= Arch::V85 => -19,
        WeightFormat::PerChannel { .. } | WeightFormat::Block { .. } | WeightFormat::Lattice(_) => {
            -23
        }
    };
    2_f64.powi(exponent)
}

/// `codes`, with each row whose scale is below `least` rounded anew for that scale. This changes a
/// product by a small fraction of an output code.
fn coarsened<'a, T: Copy + Into<f32>>(
    codes: &'a [T],
    scales: &[f32],
    least: f32,
    narrow: fn(f32) -> T,
) -> Cow<'a, [T]> {
    let (columns, mut codes) = (codes.len() / scales.len(), Cow::Borrowed(codes));
    for (row, scale) in scales.iter().enumerate().filter(|it| *it.1 < least) {
        for code in &mut codes.to_mut()[row * columns..][..columns] {
            *code = narrow(((*code).into() * (scale / least)).round());
        }
    }
    codes
}

/// With blocks of 128, several counts of blocks below 20 compile and then crash. Blocks of 32 that
/// repeat each multiplier hold the same weights.
fn in_safe_blocks(multipliers: Vec<u8>, size: usize, channels: usize) -> Vec<u8> {
    if size == 128 && multipliers.len() < 20 * channels {
        multipliers.into_iter().flat_map(|each| [each; 4]).collect()
    } else {
        multipliers
    }
}

/// The scale nearest to `scale` whose product with `ratio` has 11 significant bits.
///
/// Before v73 the NPU rounds that product so, after it has added the output's zero point to the
/// accumulator, which shifts a whole channel by up to 32 codes. With nothing to round there is no
/// shift, and the weights change by no more than the NPU would have changed them.
fn shortened(scale: f32, ratio: f64) -> f32 {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 11;
    let bits = (f64::from(scale) * ratio).to_bits() + (1 << (DROPPED_BITS - 1));
    (f64::from_bits(bits >> DROPPED_BITS << DROPPED_BITS) / ratio) as f32
}

/// The bytes of the transpose of a matrix with `rows` rows.
fn transposed<T: bytemuck::Pod>(matrix: &[T], rows: usize) -> Vec<u8> {
    /// Rows that are read side by side, few enough to stay in the cache.
    const BAND: usize = 64;
    let (columns, width) = (matrix.len() / rows, size_of::<T>());
    let mut bytes = vec![0; size_of_val(matrix)];
    for (band, source) in matrix.chunks(BAND * columns).enumerate() {
        for (column, target) in bytes.chunks_exact_mut(rows * width).enumerate() {
            let target = target[band * BAND * width..].chunks_exact_mut(width);
            for (target, row) in target.zip(source.chunks_exact(columns)) {
                target.copy_from_slice(bytemuck::bytes_of(&row[column]));
            }
        }
    }
    bytes
}
