//! Owned memory for inputs, outputs and arenas.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use crate::Error;

/// Owned bytes, from the heap or from a [`Backend`](crate::Backend).
pub struct Buffer(Box<dyn DerefMut<Target = [u8]> + Send + Sync>);

impl Buffer {
    /// The alignment of [`Buffer::zeroed`].
    pub const ALIGNMENT: usize = 128;

    /// Zeroed heap memory. The system commits large buffers only as they are touched.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        // Asking the allocator for the alignment would make it write the zeros itself.
        let bytes: Vec<u8> = (len.checked_add(Self::ALIGNMENT))
            .and_then(|padded| bytemuck::try_zeroed_vec(padded).ok())
            .ok_or(Error::OutOfMemory { bytes: len as u64 })?;
        let start = bytes.as_ptr().addr().wrapping_neg() % Self::ALIGNMENT;
        Ok(Self::from_memory(Aligned {
            bytes,
            range: start..start + len,
        }))
    }

    /// Wraps memory that frees itself when dropped, such as a buffer shared with a device.
    pub fn from_memory(memory: impl DerefMut<Target = [u8]> + Send + Sync + 'static) -> Self {
        Self(Box::new(memory))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

struct Aligned {
    bytes: Vec<u8>,
    range: Range<usize>,
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.range.clone()]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.range.clone()]
    }
}
