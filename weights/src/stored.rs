//! A tensor in a file, and the reading of its values.
//!
//! Reads go through a small buffer and not a memory map: no page of the file stays in the
//! process, and a file that shrinks gives an error and not a signal.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use ptero_problem::problem;
use rayon::prelude::*;

use crate::Error;

/// Small enough for a piece to stay in the cache from the read to the check.
const PIECE_BYTES: usize = 128 << 10;
const FINGERPRINT_SAMPLE_BYTES: u64 = 4096;

/// An open file of weights.
#[derive(Debug)]
pub(crate) struct WeightFile {
    pub path: PathBuf,
    pub handle: File,
    pub length: u64,
    modified: (i64, i64),
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::wrong_kind(path, "not a regular file"));
        }
        let handle = File::open(path).map_err(Error::io(path))?;
        let metadata = handle.metadata().map_err(Error::io(path))?;
        Ok(Arc::new(Self {
            path: path.into(),
            handle,
            length: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }))
    }

    pub fn require_length(&self, needed: u64) -> Result<(), Error> {
        if needed > self.length {
            return Err(self.truncated(format!("it has {} bytes and needs {needed}", self.length)));
        }
        Ok(())
    }

    pub fn truncated(&self, evidence: impl Into<String>) -> Error {
        Error::Truncated {
            path: self.path.clone(),
            evidence: evidence.into(),
        }
    }

    pub fn read_bytes(&self, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.require_length(offset.saturating_add(length as u64))?;
        let mut bytes = vec![0; length];
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.handle
            .read_exact_at(bytes, offset)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => self.truncated("it shrank while it was in use"),
                _ => Error::io(&self.path)(error),
            })
    }
}

/// The element types that weights may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ElementType {
    F32,
    F16,
    Bf16,
    /// Codes, which need scales.
    I8,
}

impl ElementType {
    fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 => 1,
        }
    }

    /// `bytes` is aligned for `f32`.
    fn widen(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => values.copy_from_slice(bytemuck::cast_slice(bytes)),
            Self::F16 => bytemuck::cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
            Self::I8 => {
                for (value, &code) in values.iter_mut().zip(bytes) {
                    *value = code.cast_signed().into();
                }
            }
            // `half` tests each element for NaN, which a shift has no need of.
            Self::Bf16 => {
                for (value, &bits) in values.iter_mut().zip(bytemuck::cast_slice::<_, u16>(bytes)) {
                    *value = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
    }
}

/// Which elements of a storage make up a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub offset: usize,
    pub shape: Vec<usize>,
    /// One for each axis, in elements.
    pub strides: Vec<usize>,
}

impl View {
    pub fn row_major(shape: Vec<usize>) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self {
            offset: 0,
            shape,
            strides,
        }
    }

    fn element_count(&self) -> Option<usize> {
        self.shape
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size))
    }

    /// The number of storage elements from the first that is used to the last.
    fn span(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        let mut axes = self.shape.iter().zip(&self.strides);
        axes.try_fold(1usize, |span, (size, stride)| {
            span.checked_add((size - 1).checked_mul(*stride)?)
        })
    }

    fn is_row_major(&self) -> bool {
        let expected = Self::row_major(self.shape.clone()).strides;
        (0..self.shape.len())
            .all(|axis| self.shape[axis] == 1 || self.strides[axis] == expected[axis])
    }
}

fn gather(span: &[f32], shape: &[usize], strides: &[usize], values: &mut Vec<f32>) {
    match (shape, strides) {
        (&[size], &[stride]) => values.extend((0..size).map(|index| span[index * stride])),
        ([size, shape @ ..], [stride, strides @ ..]) => {
            (0..*size).for_each(|index| gather(&span[index * stride..], shape, strides, values));
        }
        _ => values.push(span[0]),
    }
}

/// A tensor that is known to lie inside its file.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    file: Arc<WeightFile>,
    name: String,
    /// The error is the name of another type, which matters only if the tensor is used.
    element_type: Result<ElementType, String>,
    /// From the view's first element to the end of its last.
    bytes: Range<u64>,
    view: View,
}

impl StoredTensor {
    pub(crate) fn new(
        file: &Arc<WeightFile>,
        name: String,
        element_type: Result<ElementType, String>,
        storage: Range<u64>,
        view: View,
    ) -> Result<Self, Error> {
        file.require_length(storage.end)?;
        let width = element_type
            .as_ref()
            .map_or(0, |element_type| element_type.bytes() as u64);
        let position = |element: usize| {
            (element as u64)
                .checked_mul(width)?
                .checked_add(storage.start)
        };
        let bytes = view
            .span()
            .and_then(|span| {
                Some(position(view.offset)?..position(view.offset.checked_add(span)?)?)
            })
            .filter(|bytes| bytes.end <= storage.end)
            .ok_or_else(|| {
                Error::damaged(
                    &file.path,
                    format!("the tensor `{name}` reaches outside its storage"),
                )
            })?;
        // A view that repeats elements could claim any amount of memory from a tiny file.
        if view
            .element_count()
            .is_none_or(|count| Some(count) > view.span())
        {
            return Err(Error::unsupported(
                &file.path,
                problem!("the broadcast tensor `{name}`"; "make it contiguous before saving"),
            ));
        }
        Ok(Self {
            file: file.clone(),
            name,
            element_type,
            bytes,
            view,
        })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.view.shape
    }

    /// The name, as the file spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the values are 8-bit integers, which need scales.
    pub fn holds_codes(&self) -> bool {
        self.element_type == Ok(ElementType::I8)
    }

    /// Refuses any type but `f32`, `f16` and `bf16`.
    pub fn require_float(&self) -> Result<(), Error> {
        match self.element_type()? {
            ElementType::I8 => Err(self.wrong_type("I8")),
            ElementType::F32 | ElementType::F16 | ElementType::Bf16 => Ok(()),
        }
    }

    fn element_type(&self) -> Result<ElementType, Error> {
        self.element_type
            .clone()
            .map_err(|other| self.wrong_type(&other))
    }

    fn wrong_type(&self, name: &str) -> Error {
        let feature = problem!(
            "weights of the type {name} (`", &self.name, "`), only f32, f16 and bf16";
            "if the checkpoint is quantized, use the model's float weights"
        );
        Error::unsupported(&self.file.path, feature)
    }

    /// The file that holds the values.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// Reads the values, in row-major order. One that is not finite is an error.
    pub fn read(&self) -> Result<Vec<f32>, Error> {
        let element_type = self.element_type()?;
        let row_major = self.view.is_row_major();
        let mut span = vec![0.0; self.byte_count() as usize / element_type.bytes()];
        let buffer_len = span.len().min(PIECE_BYTES / size_of::<f32>());
        let pieces = span.par_chunks_mut(PIECE_BYTES / element_type.bytes());
        let read_piece = |buffer: &mut Vec<f32>, (index, piece): (usize, &mut [f32])| {
            let bytes = &mut bytemuck::cast_slice_mut(buffer)[..piece.len() * element_type.bytes()];
            self.file
                .read_into(self.bytes.start + (index * PIECE_BYTES) as u64, bytes)?;
            element_type.widen(bytes, piece);
            match row_major {
                true => self.require_finite(piece),
                false => Ok(()),
            }
        };
        (pieces.enumerate()).try_for_each_init(|| vec![0.0; buffer_len], read_piece)?;
        if row_major || span.is_empty() {
            return Ok(span);
        }
        let mut values = Vec::with_capacity(self.shape().iter().product());
        gather(&span, &self.view.shape, &self.view.strides, &mut values);
        self.require_finite(&values)?;
        Ok(values)
    }

    /// Reads these `columns` of some `rows` of a matrix, and nothing else of it.
    ///
    /// # Panics
    /// If the tensor is no matrix, or lacks one of them.
    pub fn read_rows(&self, rows: &[usize], columns: Range<usize>) -> Result<Vec<f32>, Error> {
        const ROWS_AT_ONCE: usize = 256;
        let element_type = self.element_type()?;
        let (&[height, width], &[row_stride, column_stride]) =
            (self.shape(), &self.view.strides[..])
        else {
            panic!("`{}` is no matrix", self.name);
        };
        assert!(rows.iter().all(|&row| row < height) && columns.end <= width);
        if column_stride != 1 && width > 1 {
            return Err(Error::unsupported(
                &self.file.path,
                problem!("the transposed table `", &self.name, "`"; "make it contiguous before saving"),
            ));
        }
        let count = columns.len();
        let mut values = vec![0.0; rows.len() * count];
        let read_piece = |(piece, rows): (&mut [f32], &[usize])| {
            let mut buffer = vec![0.0_f32; count];
            let bytes = &mut bytemuck::cast_slice_mut(&mut buffer)[..count * element_type.bytes()];
            for (values, row) in piece.chunks_exact_mut(count).zip(rows) {
                let start = (row * row_stride + columns.start) * element_type.bytes();
                self.file
                    .read_into(self.bytes.start + start as u64, bytes)?;
                element_type.widen(bytes, values);
            }
            self.require_finite(piece)
        };
        let pieces = values.par_chunks_mut(ROWS_AT_ONCE * count.max(1));
        (pieces.zip(rows.par_chunks(ROWS_AT_ONCE))).try_for_each(read_piece)?;
        Ok(values)
    }

    fn require_finite(&self, values: &[f32]) -> Result<(), Error> {
        // With no early exit, the common case vectorizes.
        if values
            .iter()
            .fold(true, |all, value| all & value.is_finite())
        {
            return Ok(());
        }
        Err(Error::NotFinite {
            path: self.file.path.clone(),
            name: self.name.clone(),
            value: values
                .iter()
                .copied()
                .find(|value| !value.is_finite())
                .unwrap_or(f32::NAN),
        })
    }

    /// Whether both have the same type, layout and content.
    pub fn has_same_bytes(&self, other: &Self) -> Result<bool, Error> {
        if self.element_type != other.element_type
            || self.view.shape != other.view.shape
            || self.view.strides != other.view.strides
        {
            return Ok(false);
        }
        if Arc::ptr_eq(&self.file, &other.file) && self.bytes == other.bytes {
            return Ok(true);
        }
        for offset in (0..self.byte_count()).step_by(PIECE_BYTES) {
            if self.read_piece(offset, PIECE_BYTES as u64)?
                != other.read_piece(offset, PIECE_BYTES as u64)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Bytes for a cache key: the tensor's place, the file's size and time, and a sample of the
    /// values. They are no checksum, and a copy of the file may give others.
    pub fn fingerprint(&self) -> Result<Vec<u8>, Error> {
        let Self {
            file,
            name,
            element_type,
            bytes,
            view,
        } = self;
        let description = format!(
            "{} {:?} {name:?} {element_type:?} {bytes:?} {view:?}",
            file.length, file.modified
        );
        let middle = self.byte_count().saturating_sub(FINGERPRINT_SAMPLE_BYTES) / 2;
        let sample = self.read_piece(middle, FINGERPRINT_SAMPLE_BYTES)?;
        Ok([description.into_bytes(), sample].concat())
    }

    fn byte_count(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn read_piece(&self, offset: u64, at_most: u64) -> Result<Vec<u8>, Error> {
        let length = at_most.min(self.byte_count() - offset);
        self.file
            .read_bytes(self.bytes.start + offset, length as usize)
    }
}
