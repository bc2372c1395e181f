//! Several tensors in one allocation.

use std::ops::Range;

use ptero_runtime::{Backend, Buffer};

use crate::Error;

/// Tensors that never move, so that a backend can register each with its device once.
#[derive(Debug)]
pub(crate) struct Block {
    buffer: Buffer,
    parts: Vec<Range<usize>>,
}

impl Block {
    /// Zeroed tensors of these byte lengths, in memory from `backend`.
    pub fn new(
        backend: Option<&dyn Backend>,
        lens: impl IntoIterator<Item = usize>,
    ) -> Result<Self, Error> {
        let mut total = 0;
        let place = |len: usize| {
            let start = total;
            total = (start + len).next_multiple_of(Buffer::ALIGNMENT);
            start..start + len
        };
        let parts = lens.into_iter().map(place).collect();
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

    /// Asks for huge pages. A new key writes to every page of its cache, far more of them than the
    /// TLB holds otherwise.
    #[allow(unsafe_code)]
    pub fn with_huge_pages(mut self) -> Self {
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
        self
    }

    pub fn part(&self, index: usize) -> &[u8] {
        &self.buffer[self.parts[index].clone()]
    }

    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().map(|part| &self.buffer[part.clone()])
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let (mut rest, mut offset) = (&mut self.buffer[..], 0);
        self.parts.iter().map(move |part| {
            let (padded, after) = std::mem::take(&mut rest).split_at_mut(part.end - offset);
            let bytes = &mut padded[part.start - offset..];
            (rest, offset) = (after, part.end);
            bytes
        })
    }
}
