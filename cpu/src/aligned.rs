//! Buffers that start on a cache line.

use bytemuck::Pod;

use crate::Error;

const ALIGNMENT: usize = 64;

/// Zeroed bytes, viewed as any plain type.
#[derive(Default)]
pub struct Aligned {
    // Over-aligned allocations are cleared by hand, which would touch pages that are never used.
    storage: Vec<u8>,
    start: usize,
}

impl Aligned {
    /// The system commits the bytes only as they are touched.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        let storage = bytemuck::allocation::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGNMENT))
            .map_err(|()| Error::OutOfMemory {
            bytes: bytes as u64,
        })?;
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { storage, start })
    }

    /// The first `len` elements.
    pub fn get<T: Pod>(&self, len: usize) -> &[T] {
        bytemuck::cast_slice(&self.storage[self.start..][..len * size_of::<T>()])
    }

    /// The first `len` elements.
    pub fn get_mut<T: Pod>(&mut self, len: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.storage[self.start..][..len * size_of::<T>()])
    }
}
