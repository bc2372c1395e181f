//! Several tensors in few allocations.

use std::ops::Range;

use ptero_runtime::{Backend, Buffer};

use crate::Error;

/// Devices have failed to map one buffer of 470 MB, so tensors are gathered up to about half that.
const MAX_CHUNK_BYTES: usize = 256_000_000;

/// Tensors that never move, so that a backend can register each with its device once.
#[derive(Debug)]
pub(crate) struct Block {
    chunks: Vec<Chunk>,
}

/// One allocation, and where its tensors lie in it.
#[derive(Debug)]
struct Chunk {
    buffer: Buffer,
    parts: Vec<Range<usize>>,
}

impl Block {
    /// Zeroed tensors of these byte lengths, in memory from `backend`.
    pub fn new(
        backend: Option<&dyn Backend>,
        lens: impl IntoIterator<Item = usize>,
    ) -> Result<Self, Error> {
        Self::in_chunks(backend, lens, MAX_CHUNK_BYTES)
    }

    /// A tensor of more than `max_bytes` gets a chunk to itself.
    fn in_chunks(
        backend: Option<&dyn Backend>,
        lens: impl IntoIterator<Item = usize>,
        max_bytes: usize,
    ) -> Result<Self, Error> {
        let mut chunks = Vec::new();
        let mut parts = Vec::new();
        let mut total = 0;
        for len in lens {
            if total > 0 && total + len > max_bytes {
                chunks.push(Chunk::new(backend, std::mem::take(&mut parts), total)?);
                total = 0;
            }
            parts.push(total..total + len);
            total = (total + len).next_multiple_of(Buffer::ALIGNMENT);
        }
        chunks.push(Chunk::new(backend, parts, total)?);
        Ok(Self { chunks })
    }

    /// Asks for huge pages. A new key writes to every page of its cache, far more of them than the
    /// TLB holds otherwise.
    pub fn with_huge_pages(mut self) -> Self {
        self.chunks.iter_mut().for_each(Chunk::ask_for_huge_pages);
        self
    }

    pub fn part(&self, index: usize) -> &[u8] {
        let mut within = index;
        for chunk in &self.chunks {
            match chunk.parts.get(within) {
                Some(part) => return &chunk.buffer[part.clone()],
                None => within -= chunk.parts.len(),
            }
        }
        panic!("the block has no tensor {index}")
    }

    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks.iter().flat_map(Chunk::parts)
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.chunks.iter_mut().flat_map(Chunk::parts_mut)
    }
}

impl Chunk {
    fn new(
        backend: Option<&dyn Backend>,
        parts: Vec<Range<usize>>,
        total: usize,
    ) -> Result<Self, Error> {
        let failed = |cause: String| Error::Allocation {
            bytes: total as u64,
            cause,
        };
        let buffer = match backend.filter(|_| total > 0) {
            Some(backend) => (backend.allocate(total)).map_err(|it| failed(it.to_string()))?,
            None => Buffer::zeroed(total)?,
        };
        if buffer.len() < total || !buffer.as_ptr().cast::<u64>().is_aligned() {
            return Err(failed("the backend's buffer is short or unaligned".into()));
        }
        Ok(Self { buffer, parts })
    }

    #[allow(unsafe_code)]
    fn ask_for_huge_pages(&mut self) {
        const HUGE_PAGE: usize = 2 << 20;
        let start = self.buffer.as_ptr().align_offset(HUGE_PAGE);
        let aligned = self.buffer.get_mut(start..).unwrap_or_default();
        let (pages, _) = aligned.as_chunks_mut::<HUGE_PAGE>();
        // SAFETY: the range is within the buffer, and this advice changes no content. A system
        // that refuses it only runs slower.
        #[cfg(any(target_os = "linux", target_os = "android"))]
        unsafe {
            libc::madvise(
                pages.as_mut_ptr().cast(),
                size_of_val(pages),
                libc::MADV_HUGEPAGE,
            )
        };
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().map(|part| &self.buffer[part.clone()])
    }

    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let (mut rest, mut offset) = (&mut self.buffer[..], 0);
        self.parts.iter().map(move |part| {
            let (padded, after) = std::mem::take(&mut rest).split_at_mut(part.end - offset);
            let bytes = &mut padded[part.start - offset..];
            (rest, offset) = (after, part.end);
            bytes
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_keep_their_order_and_no_chunk_outgrows_the_limit_but_for_one_tensor() {
        let lens = [300, 0, 500, 400, 5000, 1, 1000];
        let mut block = Block::in_chunks(None, lens, 1024).unwrap();
        for (index, part) in block.parts_mut().enumerate() {
            part.fill(index as u8);
        }
        assert!(block.parts().map(<[u8]>::len).eq(lens));
        for (index, len) in lens.into_iter().enumerate() {
            assert_eq!(block.part(index), vec![index as u8; len]);
        }
        let counts = Vec::from_iter(block.chunks.iter().map(|it| it.parts.len()));
        assert_eq!(counts, [3, 1, 1, 1, 1]);
    }
}
