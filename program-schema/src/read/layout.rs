//! Finding where in the file a segment, a blob or a tensor's data lies.

use std::collections::HashMap;
use std::ops::Range;

use crate::header::Header;
use crate::{DataId, Error, wire};

pub(super) struct Layout<'a> {
    file: &'a [u8],
    root: wire::Program<'a>,
    pub segments: Vec<Range<usize>>,
    pub data: Vec<Range<usize>>,
    ids: HashMap<Range<usize>, DataId>,
}

impl<'a> Layout<'a> {
    pub fn new(
        file: &'a [u8],
        root: wire::Program<'a>,
        header: Option<&Header>,
    ) -> Result<Self, Error> {
        let listed = || root.segments().into_iter().flatten();
        let base = header.map_or(0, |header| header.segment_base);
        let end = |segment: wire::Segment<'_>| {
            base.saturating_add(segment.offset())
                .saturating_add(segment.size())
        };
        // Empty segments may lie past the end, and are listed even in files with no header.
        if let Some(expected) = listed().filter(|segment| segment.size() > 0).map(end).max() {
            let actual = file.len() as u64;
            let Some(header) = header else {
                return Err(Error::Damaged(
                    "it has segments but no header that locates them".into(),
                ));
            };
            if expected > actual {
                // A header that counts the segment bytes has already shown the file to be whole.
                return Err(match header.segment_bytes {
                    0 => Error::Truncated { expected, actual },
                    _ => Error::Damaged("a segment lies beyond the end of the file".into()),
                });
            }
        }
        let range = |segment: wire::Segment<'_>| match segment.size() {
            0 => 0..0,
            size => (end(segment) - size) as usize..end(segment) as usize,
        };
        let segments = listed().map(range).collect();
        Ok(Self {
            file,
            root,
            segments,
            data: Vec::new(),
            ids: HashMap::new(),
        })
    }

    pub fn segment(&self, index: u32) -> Result<Range<usize>, Error> {
        self.segments
            .get(index as usize)
            .cloned()
            .ok_or_else(|| missing("segment", index.into()))
    }

    pub fn blob(&mut self, reference: wire::BlobReference<'_>) -> Result<DataId, Error> {
        let range = match reference.location() {
            wire::BLOB_INLINE => self.inline(self.root.inline_blobs(), reference.index())?,
            wire::BLOB_IN_SEGMENT => self.segment(reference.index())?,
            other => return Err(Error::Unsupported(format!("blob location {other}"))),
        };
        Ok(self.intern(range))
    }

    pub fn constant(&mut self, index: u32, len: u64) -> Result<DataId, Error> {
        let in_segment =
            |parts: &wire::SegmentParts<'_>| parts.offsets().is_some_and(|o| !o.is_empty());
        match self.root.constants().filter(in_segment) {
            Some(parts) => self.part(parts, index, len),
            None => self.within(self.inline(self.root.inline_constants(), index)?, 0, len),
        }
    }

    pub fn initial_state(&mut self, table: u64, index: u32, len: u64) -> Result<DataId, Error> {
        let tables = self
            .root
            .initial_states()
            .filter(|tables| table < tables.len() as u64);
        let tables = tables.ok_or_else(|| missing("table of initial states", table))?;
        self.part(tables.get(table as usize), index, len)
    }

    fn part(
        &mut self,
        parts: wire::SegmentParts<'_>,
        index: u32,
        len: u64,
    ) -> Result<DataId, Error> {
        let offsets = parts
            .offsets()
            .filter(|offsets| (index as usize) < offsets.len());
        let offsets = offsets.ok_or_else(|| missing("tensor data", index.into()))?;
        self.within(
            self.segment(parts.segment())?,
            offsets.get(index as usize),
            len,
        )
    }

    fn within(&mut self, outer: Range<usize>, offset: u64, len: u64) -> Result<DataId, Error> {
        let room = outer.len() as u64;
        if offset.saturating_add(len) > room {
            return Err(Error::Damaged(format!(
                "a tensor of {len} bytes at offset {offset} does not fit in the {room} that hold it"
            )));
        }
        let start = outer.start + offset as usize;
        Ok(self.intern(start..start + len as usize))
    }

    fn inline(
        &self,
        list: Option<wire::Tables<'a, wire::InlineBytes<'a>>>,
        index: u32,
    ) -> Result<Range<usize>, Error> {
        let list = list.filter(|list| (index as usize) < list.len());
        let list = list.ok_or_else(|| missing("inline data", index.into()))?;
        Ok(list.get(index as usize).bytes().map_or(0..0, |vector| {
            let start = vector.bytes().as_ptr().addr() - self.file.as_ptr().addr();
            start..start + vector.len()
        }))
    }

    fn intern(&mut self, range: Range<usize>) -> DataId {
        *self.ids.entry(range.clone()).or_insert_with(|| {
            self.data.push(range);
            DataId(self.data.len() - 1)
        })
    }
}

fn missing(what: &str, index: u64) -> Error {
    Error::Damaged(format!(
        "it refers to {what} {index}, which it does not have"
    ))
}
