//! Bytes to be written, wherever they are now.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Bytes, Error};

const CHUNK_LEN: usize = 1 << 20;

/// Bytes for a [`ProgramBuilder`](crate::ProgramBuilder): in memory, in a file, or a chain of
/// both. Cloning is cheap, and files are only read while the program is written.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum Piece {
    Memory(Bytes),
    File {
        source: Arc<Source>,
        range: Range<u64>,
    },
}

#[derive(Debug)]
struct Source {
    path: PathBuf,
    file: Mutex<File>,
}

impl Payload {
    /// A whole file. It is opened now, so on Unix it may be deleted before the program is written.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open(path.as_ref(), None)
    }

    /// A range of a file's bytes.
    pub fn from_file_range(path: impl AsRef<Path>, range: Range<u64>) -> Result<Self, Error> {
        Self::open(path.as_ref(), Some(range))
    }

    fn open(path: &Path, range: Option<Range<u64>>) -> Result<Self, Error> {
        let failed = |cause| Error::Read {
            path: path.into(),
            cause,
        };
        let (file, metadata) = open_regular_file(path).map_err(failed)?;
        let len = metadata.len();
        let range = range.unwrap_or(0..len);
        if range.start > range.end || range.end > len {
            let problem = format!("bytes {range:?} are wanted, but it has {len}");
            return Err(failed(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                problem,
            )));
        }
        let source = Arc::new(Source {
            path: path.into(),
            file: Mutex::new(file),
        });
        Ok(Self {
            pieces: vec![Piece::File { source, range }],
        })
    }

    /// These bytes followed by `next`.
    #[must_use]
    pub fn chain(mut self, next: impl Into<Payload>) -> Self {
        self.pieces.extend(next.into().pieces);
        self
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        let len = |piece: &Piece| match piece {
            Piece::Memory(bytes) => bytes.len() as u64,
            Piece::File { range, .. } => range.end - range.start,
        };
        self.pieces.iter().map(len).sum()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads all the bytes into memory.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.for_each_chunk(&mut |chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Hands the bytes to `sink` in order, keeping about one chunk of any file resident.
    pub(crate) fn for_each_chunk(
        &self,
        sink: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for piece in &self.pieces {
            match piece {
                Piece::Memory(bytes) => {
                    for chunk in bytes.chunks_of(CHUNK_LEN) {
                        sink(&chunk)?;
                        chunk.release_pages();
                    }
                }
                Piece::File { source, range } => {
                    let chunk_len = |at: u64| (range.end - at).min(CHUNK_LEN as u64) as usize;
                    let mut buffer = vec![0; chunk_len(range.start)];
                    for at in range.clone().step_by(CHUNK_LEN) {
                        let chunk = &mut buffer[..chunk_len(at)];
                        source.read_at(at, chunk)?;
                        sink(chunk)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Source {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        (file
            .seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(buffer)))
        .map_err(|cause| Error::Read {
            path: self.path.clone(),
            cause,
        })
    }
}

/// Opens a file. It looks first, because opening a pipe would block.
pub(crate) fn open_regular_file(path: &Path) -> io::Result<(File, Metadata)> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() {
            "a folder"
        } else {
            "a pipe or a device"
        };
        return Err(io::Error::other(format!("it is {kind}, not a file")));
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self {
            pieces: vec![Piece::Memory(bytes)],
        }
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl From<&[u8]> for Payload {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<&str> for Payload {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}
