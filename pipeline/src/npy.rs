//! Writes arrays of `f32` in NumPy's file format.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use ptero_exir::Tensor;
use ptero_files::PendingFile;
use ptero_problem::{option, problem};

use crate::error::Error;
use crate::event::{Event, Listener};

const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// Refuses a `path` that holds one of the `inputs`, or anything but an earlier array. The user gave
/// it as the option `name`.
pub fn check_replaceable(path: &Path, name: &str, inputs: &[&Path]) -> Result<(), Error> {
    let is_at_stake = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
    let reason = if inputs.iter().any(|it| ptero_files::is_same_file(it, path)) {
        "is read as an input"
    } else if is_at_stake && !is_array(path) {
        "is no NumPy file"
    } else {
        return Ok(());
    };
    Err(Error::Option(problem!(
        option(name), " would replace ", path.display(), ", which {reason}"; "give another path"
    )))
}

/// An array may be damaged, so its name counts too. A link's own name does not.
fn is_array(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    let is_named_so = |path: PathBuf| path.extension().is_some_and(|it| it == "npy");
    read.is_ok() && start == *MAGIC || path.canonicalize().is_ok_and(is_named_so)
}

/// An array that is written piece by piece, and appears under its name once it is whole.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    /// After an error nothing more is written.
    file: std::io::Result<BufWriter<PendingFile>>,
}

impl Writer {
    /// Starts an array of this `shape`.
    pub fn create(path: &Path, shape: &[usize], listener: Listener) -> Result<Self, Error> {
        let file = PendingFile::create(path).map_err(Error::io("write", path))?;
        if let Some(temporary) = file.temporary_path() {
            listener(Event::Temporary(temporary));
        }
        let mut file = BufWriter::new(file);
        file.write_all(&header(shape))
            .map_err(Error::io("write", path))?;
        Ok(Self {
            path: path.to_owned(),
            file: Ok(file),
        })
    }

    /// Appends values. An error is kept for [`Self::finish`].
    pub fn append(&mut self, values: &[f32]) {
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(bytemuck::cast_slice(values))
        {
            self.file = Err(error);
        }
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<(), Error> {
        let file = self.file.and_then(|file| Ok(file.into_inner()?));
        file.and_then(PendingFile::commit)
            .map_err(Error::io("write", &self.path))
    }
}

pub(crate) fn write(path: &Path, tensor: &Tensor) -> Result<(), Error> {
    check_replaceable(path, "dump_layers", &[])?;
    let mut writer = Writer::create(path, tensor.shape(), &|_| {})?;
    writer.append(&tensor.to_real());
    writer.finish()
}

/// What comes before the values: version 1.0, padded so that they start at a multiple of 64 bytes.
fn header(shape: &[usize]) -> Vec<u8> {
    const BEFORE_FIELDS: usize = 10;
    let sizes: Vec<String> = shape.iter().map(usize::to_string).collect();
    let sizes = sizes.join(", ") + if shape.len() == 1 { "," } else { "" };
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (BEFORE_FIELDS + fields.len() + 1).next_multiple_of(64) - BEFORE_FIELDS;
    let fields = format!("{fields:width$}\n", width = length - 1);
    let length = (length as u16).to_le_bytes();
    [&MAGIC[..], &[1, 0], &length, fields.as_bytes()].concat()
}
