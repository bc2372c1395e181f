//! The tensor file.
//!
//! It holds a magic word, a 64-bit checksum of the rest, the 16-bit length of the type, the type
//! in text form, and the elements, all little-endian. A weight's scales and multipliers come
//! before its codes, and 4-bit codes are packed with the earlier one in the low half.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, cast_slice};
use xxhash_rust::xxh3::Xxh3Default;

use super::{damaged, open, write_pieces};
use crate::constant::StoredFile;
use crate::simd::vectorized;
use crate::verify::check_weight_type;
use crate::{
    Constant, Data, Element, Error, QuantizedWeight, Tensor, TensorType, WeightCodes, WeightFormat,
    text,
};

const MAGIC: [u8; 8] = *b"pteroT01";
const _: () = assert!(
    cfg!(target_endian = "little"),
    "elements are stored as they are in memory"
);

/// Writes a tensor to `path`, whose folder must exist, and returns a constant that reads it back
/// at every load.
pub fn write_tensor(path: &Path, tensor: &Tensor) -> Result<Constant, Error> {
    write_tensor_named(tensor, |_| path.to_owned())
}

/// Like [`write_tensor`], to a path that may depend on the checksum.
pub(super) fn write_tensor_named(
    tensor: &Tensor,
    path: impl FnOnce(u64) -> PathBuf,
) -> Result<Constant, Error> {
    let ty = tensor.ty().to_string();
    let type_length = u16::try_from(ty.len()).map_err(|_| Error::DataMismatch {
        ty: tensor.ty().clone(),
    })?;
    let sections = sections(tensor);
    let mut rest = vec![ty.as_bytes()];
    rest.extend(sections.iter().map(|section| &**section));
    let mut hasher = Xxh3Default::new();
    rest.iter().for_each(|piece| hasher.update(piece));
    let header = [
        &MAGIC[..],
        &hasher.digest().to_le_bytes(),
        &type_length.to_le_bytes(),
    ]
    .concat();
    let path = path(hasher.digest());
    write_pieces(&path, &[&[&header[..]], &rest[..]].concat())?;
    open_tensor(&path)
}

/// A constant for a file that [`write_tensor`] wrote.
///
/// The header is checked against the file's length now. Each load checks the data against the
/// checksum seen now, so it fails if the file was damaged or replaced.
pub fn open_tensor(path: &Path) -> Result<Constant, Error> {
    let path = path.canonicalize().map_err(Error::io("read", path))?;
    let Reader { ty, checksum, .. } = Reader::open(&path)?;
    let file = StoredFile {
        path: path.clone(),
        checksum,
    };
    let load = move || {
        let mut reader = Reader::open(&path)?;
        let data = reader.data().map_err(Error::io("read", &path))?;
        if reader.hasher.digest() != checksum {
            return Err(damaged(&path, "its checksum differs"));
        }
        Tensor::new(reader.ty, data).map_err(|error| damaged(&path, error.to_string()))
    };
    Ok(Constant::lazy(ty, load).stored_in(file))
}

fn sections(tensor: &Tensor) -> Vec<Cow<'_, [u8]>> {
    let weight = match tensor.data() {
        Data::F32(values) => return vec![cast_slice(values).into()],
        Data::I32(values) => return vec![cast_slice(values).into()],
        Data::U8(codes) => return vec![codes.into()],
        Data::U16(codes) => return vec![cast_slice(codes).into()],
        Data::Weight(weight) => weight,
    };
    let is_packed =
        matches!(tensor.ty().element, Element::Weight(format) if format.code_bits() == 4);
    let codes = match &weight.codes {
        WeightCodes::I8(codes) if is_packed => pack(codes).into(),
        WeightCodes::I8(codes) => cast_slice(codes).into(),
        WeightCodes::I16(codes) => cast_slice(codes).into(),
    };
    vec![
        cast_slice(&weight.channel_scales).into(),
        (&weight.block_multipliers).into(),
        codes,
    ]
}

fn pack(codes: &[i8]) -> Vec<u8> {
    let (pairs, last) = cast_slice::<i8, u8>(codes).as_chunks();
    let packed = pairs.iter().map(|&[low, high]| low & 15 | high << 4);
    packed.chain(last.iter().map(|low| low & 15)).collect()
}

fn unpack(packed: &[i8], count: usize) -> Vec<i8> {
    let mut codes = vec![0; 2 * packed.len()];
    vectorized(
        #[inline(always)]
        || {
            for (pair, &byte) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = [byte << 4 >> 4, byte >> 4];
            }
        },
    );
    codes.truncate(count);
    codes
}

fn multiplier_count(format: WeightFormat, codes: u64) -> u64 {
    match format {
        WeightFormat::PerChannel { .. } | WeightFormat::Lattice(_) => 0,
        WeightFormat::Block { size } => codes / size as u64,
    }
}

/// The bytes that follow the type. Wide enough that no claim can overflow.
fn data_length(ty: &TensorType) -> u128 {
    let Element::Weight(format) = ty.element else {
        return ty.byte_size().into();
    };
    let count = ty.element_count();
    let codes = (u128::from(count) * u128::from(format.code_bits())).div_ceil(8);
    4 * ty.shape[0] as u128 + u128::from(multiplier_count(format, count)) + codes
}

/// A file whose header has been read, and agrees with its length.
struct Reader {
    file: File,
    ty: TensorType,
    checksum: u64,
    hasher: Xxh3Default,
}

impl Reader {
    fn open(path: &Path) -> Result<Self, Error> {
        let (mut file, length) = open(path)?;
        let mut read = |buffer: &mut [u8]| {
            file.read_exact(buffer).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => damaged(path, "it ends inside its header"),
                _ => Error::io("read", path)(error),
            })
        };
        let (mut magic, mut checksum, mut type_length) = ([0; 8], [0; 8], [0; 2]);
        read(&mut magic)?;
        if magic != MAGIC {
            return Err(damaged(path, "it is not a tensor file of this release"));
        }
        read(&mut checksum)?;
        read(&mut type_length)?;
        let mut type_text = vec![0; u16::from_le_bytes(type_length).into()];
        read(&mut type_text)?;
        let ty = text::parse_type(&String::from_utf8_lossy(&type_text))
            .map_err(|reason| damaged(path, reason))?;
        check_weight_type(&ty).map_err(|reason| damaged(path, reason))?;
        let header_length = magic.len() + checksum.len() + type_length.len() + type_text.len();
        let expected = header_length as u128 + data_length(&ty);
        if expected != length.into() {
            return Err(damaged(
                path,
                format!("it has {length} bytes, and {ty} needs {expected}"),
            ));
        }
        let mut hasher = Xxh3Default::new();
        hasher.update(&type_text);
        Ok(Self {
            file,
            ty,
            checksum: u64::from_le_bytes(checksum),
            hasher,
        })
    }

    fn data(&mut self) -> io::Result<Data> {
        let count = self.ty.element_count();
        Ok(match self.ty.element {
            Element::F32 => Data::F32(self.section(count)?),
            Element::I32 => Data::I32(self.section(count)?),
            Element::U8(_) => Data::U8(self.section(count)?),
            Element::U16(_) => Data::U16(self.section(count)?),
            Element::Weight(format) => Data::Weight(QuantizedWeight {
                channel_scales: self.section(self.ty.shape[0] as u64)?,
                block_multipliers: self.section(multiplier_count(format, count))?,
                codes: match format.code_bits() {
                    4 => WeightCodes::I8(unpack(&self.section(count.div_ceil(2))?, count as usize)),
                    8 => WeightCodes::I8(self.section(count)?),
                    _ => WeightCodes::I16(self.section(count)?),
                },
            }),
        })
    }

    fn section<T: Pod>(&mut self, count: u64) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); usize::try_from(count).map_err(io::Error::other)?];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        self.file.read_exact(bytes)?;
        self.hasher.update(bytes);
        Ok(values)
    }
}
