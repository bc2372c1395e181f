//! Shared, read-only views of a mapped file.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};

enum Backing {
    File(Mmap),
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
        // SAFETY: the map is read-only. That nobody changes the file in place while it is open
        // is a condition that `Program::open` documents; our own writer replaces files by rename.
        let map = unsafe { Mmap::map(file)? };
        Ok(Self {
            range: 0..map.len(),
            backing: Arc::new(Backing::File(map)),
        })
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

    /// Gives the pages behind these bytes back to the system, as a backend should once it has
    /// loaded its blob. The bytes stay valid: touching them reads them from the file again.
    ///
    /// Does nothing to bytes that are not mapped from a file.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let (Backing::File(map), false) = (&*self.backing, self.range.is_empty()) {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is a read-only, shared view of a file, so dropped pages come back
            // with the same contents. A refusal only leaves the pages where they were.
            let _ =
                unsafe { map.unchecked_advise_range(advice, self.range.start, self.range.len()) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let whole: &[u8] = match &*self.backing {
            Backing::File(map) | Backing::Anonymous(map) => map,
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
