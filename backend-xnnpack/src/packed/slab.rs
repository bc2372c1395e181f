//! Memory for packed weights. A token reads all of them, far more pages than the TLB holds, so
//! matrices share mappings that are large enough for huge pages.

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};
use ptero_cpu::Error;

/// Slabs double in size between these, so that a small model takes little.
const FIRST_BYTES: usize = 1 << 20;
const MOST_BYTES: usize = 32 << 20;

/// Hands out the parts of one slab after another. A slab is freed with its last part.
#[derive(Default)]
pub struct Slabs {
    latest: Weak<MmapRaw>,
    used: usize,
}

/// Zeroed bytes that no other part overlaps.
pub struct Part {
    slab: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Slabs {
    /// Parts start on a cache line as long as every `len` is a multiple of one.
    pub fn take(&mut self, len: usize) -> Result<Part, Error> {
        let slab = match self.latest.upgrade() {
            Some(slab) if len <= slab.len() - self.used => slab,
            full => {
                let usual = full.map_or(FIRST_BYTES, |it| MOST_BYTES.min(2 * it.len()));
                let slab = Arc::new(map(len.max(usual))?);
                self.latest = Arc::downgrade(&slab);
                self.used = 0;
                slab
            }
        };
        let range = self.used..self.used + len;
        self.used = range.end;
        Ok(Part { slab, range })
    }
}

fn map(len: usize) -> Result<MmapRaw, Error> {
    let bytes = len as u64;
    let map = MmapMut::map_anon(len).map_err(|_| Error::OutOfMemory { bytes })?;
    // A system that refuses this only runs slower.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map.into())
}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the slab, which this keeps mapped, and is this part's alone.
        unsafe { slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the part is borrowed exclusively.
        unsafe {
            slice::from_raw_parts_mut(
                self.slab.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}
