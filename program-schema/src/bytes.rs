//! Shared, read-only views of a mapped file.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};

enum Backing {
    File {
        /// Before the map, so that it is dropped first.
        #[cfg(unix)]
        guard: crate::fault::FaultGuard,
        map: Mmap,
    },
    Anonymous(Mmap),
    Heap(Vec<u8>),
}

/// Read-only bytes that are cheap to clone and keep their file mapped for as long as they live.
#[derive(Clone)]
pub struct Bytes {
    backing: Arc<Backing>,
    range: Range<usize>,
}

impl Bytes {
    pub(crate) fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the map is read-only, and every pattern of bytes is valid. Another process can
        // still change the file. The guard keeps the map readable then, and `Program::revision`
        // tells the reader to throw away what it computed.
        let map = unsafe { Mmap::map(file)? };
        Ok(Self {
            range: 0..map.len(),
            backing: Arc::new(Backing::File {
                #[cfg(unix)]
                guard: crate::fault::FaultGuard::new(&map),
                map,
            }),
        })
    }

    /// Whether a page of the file was missing when it was read. The bytes are zeros from then on.
    pub(crate) fn has_faulted(&self) -> bool {
        #[cfg(unix)]
        if let Backing::File { guard, .. } = &*self.backing {
            return guard.has_faulted();
        }
        false
    }

    /// Copies to a page boundary, so that offsets are aligned as they would be in a mapped file.
    pub(crate) fn copy_aligned(bytes: &[u8]) -> io::Result<Self> {
        let mut map = MmapMut::map_anon(bytes.len())?;
        map.copy_from_slice(bytes);
        let backing = Arc::new(Backing::Anonymous(map.make_read_only()?));
        Ok(Self {
            backing,
            range: 0..bytes.len(),
        })
    }

    /// A handle to a part of these bytes, or `None` if the range does not lie within them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Self {
            backing: self.backing.clone(),
            range: start + range.start..start + range.end,
        })
    }

    /// These bytes in parts of at most `len`.
    pub(crate) fn chunks_of(&self, len: usize) -> impl Iterator<Item = Self> {
        let starts = (0..self.len()).step_by(len);
        starts.filter_map(move |start| self.slice(start..self.len().min(start + len)))
    }

    /// Gives the pages behind these bytes back to the system, as a backend should once it has
    /// loaded its blob. The bytes stay valid: touching them reads them from the file again.
    ///
    /// Does nothing to bytes that are not mapped from a file.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let (Backing::File { map, .. }, false) = (&*self.backing, self.range.is_empty()) {
            // Touching one byte can map all of a large page, and with it bytes that were given back
            // before. So whole large pages are given back.
            const LARGE_PAGE: usize = 2 << 20;
            let start = self.range.start / LARGE_PAGE * LARGE_PAGE;
            let end = self.range.end.next_multiple_of(LARGE_PAGE).min(map.len());
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is a read-only, shared view of a file, so dropped pages come back
            // with the same contents. A refusal only leaves the pages where they were.
            let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let whole: &[u8] = match &*self.backing {
            Backing::File { map, .. } | Backing::Anonymous(map) => map,
            Backing::Heap(bytes) => bytes,
        };
        &whole[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            range: 0..bytes.len(),
            backing: Arc::new(Backing::Heap(bytes)),
        }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({} bytes)", self.range.len())
    }
}
