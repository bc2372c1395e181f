//! Lending out parts of arenas, constants and the caller's buffers.
//!
//! Which bytes an instruction reads and writes is up to the file, so the borrow checker cannot
//! keep them apart. This module checks it at run time, and is the crate's only unsafe code. Its
//! rule: a `&mut [u8]` is only made from writable memory, and overlaps no other live slice.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use ptero_program_schema::Bytes;

use crate::{Buffer, Error};

/// Some bytes of one source. Sources are numbered: the caller's buffers, arenas, constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub source: usize,
    pub offset: usize,
    /// Fewer bytes are lent if the source is shorter.
    pub len: usize,
}

impl Place {
    pub fn whole(source: usize, len: usize) -> Self {
        Self {
            source,
            offset: 0,
            len,
        }
    }

    /// As much of `range` as lies within this place.
    pub fn part(self, range: &Range<usize>) -> Self {
        let start = range.start.min(self.len);
        Self {
            source: self.source,
            offset: self.offset + start,
            len: range.len().min(self.len - start),
        }
    }
}

/// Borrowed bytes without their lifetime. Only followed within the [`Session`] that made it.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
}

// SAFETY: a span stands for a `&[u8]` or a `&mut [u8]`, and both are `Send`.
unsafe impl Send for Span {}
// SAFETY: both are `Sync` too, and writing through a span takes exclusive access to its holder.
unsafe impl Sync for Span {}

impl Span {
    fn shared(bytes: &[u8]) -> Self {
        Self {
            len: bytes.len(),
            start: NonNull::from(bytes).cast(),
            writable: false,
        }
    }

    fn exclusive(bytes: &mut [u8]) -> Self {
        Self {
            len: bytes.len(),
            start: NonNull::from(bytes).cast(),
            writable: true,
        }
    }

    fn begin(self) -> usize {
        self.start.addr().get()
    }

    fn end(self) -> usize {
        self.begin() + self.len
    }

    fn overlaps(self, other: Self) -> bool {
        self.begin().max(other.begin()) < self.end().min(other.end())
    }

    /// # Safety
    ///
    /// The source must be borrowed for `'a`, and nothing may write these bytes meanwhile.
    unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the span came from a slice, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// # Safety
    ///
    /// As for `read`; also the span must be writable or empty, and nothing else may read it.
    unsafe fn write<'a>(self) -> &'a mut [u8] {
        // SAFETY: the span came from a mutable slice, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// Why bytes cannot be lent.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Conflict {
    #[error("it writes to a constant or to an input of the method")]
    ReadOnly,
    #[error("its output shares memory with another of its arguments")]
    Overlap,
}

/// A method's memory between calls.
pub(crate) struct Memory {
    pub arenas: Vec<Buffer>,
    constants: Vec<Bytes>,
    caller_buffers: usize,
    sources: Vec<Span>,
    arguments: Vec<Span>,
    order: Vec<usize>,
}

impl Memory {
    pub fn new(
        caller_buffers: usize,
        arenas: Vec<Buffer>,
        constants: Vec<Bytes>,
        max_arguments: usize,
    ) -> Self {
        Self {
            sources: Vec::with_capacity(caller_buffers + arenas.len() + constants.len()),
            arguments: Vec::with_capacity(max_arguments),
            order: Vec::with_capacity(max_arguments),
            arenas,
            constants,
            caller_buffers,
        }
    }

    /// Starts a call, with all the caller's buffers empty.
    pub fn session(&mut self) -> Session<'_> {
        self.sources.clear();
        self.sources.resize(self.caller_buffers, Span::shared(&[]));
        self.sources
            .extend(self.arenas.iter_mut().map(|arena| Span::exclusive(arena)));
        self.sources
            .extend(self.constants.iter().map(|constant| Span::shared(constant)));
        Session {
            sources: &mut self.sources,
            arguments: &mut self.arguments,
            order: &mut self.order,
        }
    }
}

/// A method's memory during one call. Every source is borrowed for `'a`.
pub(crate) struct Session<'a> {
    sources: &'a mut [Span],
    arguments: &'a mut Vec<Span>,
    order: &'a mut Vec<usize>,
}

fn locate(sources: &[Span], place: Place) -> Span {
    let source = sources[place.source];
    let offset = place.offset.min(source.len);
    // SAFETY: the offset is within the source, which the session keeps borrowed.
    let start = unsafe { source.start.add(offset) };
    Span {
        start,
        len: place.len.min(source.len - offset),
        writable: source.writable,
    }
}

impl<'a> Session<'a> {
    pub fn bind(&mut self, source: usize, bytes: &'a [u8]) {
        self.sources[source] = Span::shared(bytes);
    }

    pub fn bind_mut(&mut self, source: usize, bytes: &'a mut [u8]) {
        self.sources[source] = Span::exclusive(bytes);
    }

    /// Lends everything for reading.
    pub fn reader(&self) -> Reader<'_> {
        Reader {
            sources: self.sources,
            written: Span::shared(&[]),
        }
    }

    /// Lends one place for writing, and everything else for reading.
    pub fn write(&mut self, place: Place) -> Result<(&mut [u8], Reader<'_>), Conflict> {
        let written = locate(self.sources, place);
        if !written.writable && written.len > 0 {
            return Err(Conflict::ReadOnly);
        }
        // SAFETY: `self` stays exclusively borrowed, and the reader refuses to overlap `written`.
        Ok((
            unsafe { written.write() },
            Reader {
                sources: self.sources,
                written,
            },
        ))
    }

    /// Copies as many bytes as both places have.
    pub fn copy(&mut self, from: Place, to: Place) -> Result<(), Conflict> {
        if from != to {
            let (target, reader) = self.write(to)?;
            let source = reader.read(from)?;
            let len = source.len().min(target.len());
            target[..len].copy_from_slice(&source[..len]);
        }
        Ok(())
    }

    /// Lends these places to a delegate. What has no place is empty.
    pub fn arguments(&mut self, places: impl Iterator<Item = Option<Place>>) -> Arguments<'_> {
        self.arguments.clear();
        self.arguments.extend(
            places
                .map(|place| place.map_or(Span::shared(&[]), |place| locate(self.sources, place))),
        );
        Arguments {
            spans: self.arguments,
            order: self.order,
        }
    }
}

/// Reads any place but the one being written.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    sources: &'a [Span],
    written: Span,
}

impl<'a> Reader<'a> {
    pub fn read(&self, place: Place) -> Result<&'a [u8], Conflict> {
        let span = locate(self.sources, place);
        if span.overlaps(self.written) {
            return Err(Conflict::Overlap);
        }
        // SAFETY: the session is borrowed for `'a`, and its only mutable slice is `written`.
        Ok(unsafe { span.read() })
    }
}

/// The buffers of one call of a delegate: inputs, then outputs.
///
/// The file does not say where the inputs end, so the delegate does, with [`split`](Self::split).
/// Buffers are as aligned as the caller and the file's memory plan made them, and no more.
#[derive(Debug)]
pub struct Arguments<'a> {
    spans: &'a [Span],
    /// Room to sort in.
    order: &'a mut Vec<usize>,
}

impl<'a> Arguments<'a> {
    /// The number of inputs and outputs together.
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether there are no arguments.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Takes the first `input_count` arguments as inputs and the rest as outputs.
    ///
    /// Fails if there are too few, or if an output is read-only or overlaps another argument.
    pub fn split(self, input_count: usize) -> Result<(Inputs<'a>, Outputs<'a>), Error> {
        let Self { spans, order } = self;
        let Some((inputs, outputs)) = spans.split_at_checked(input_count) else {
            let count = spans.len();
            return Err(Error::Arguments(format!(
                "it has {input_count} inputs, but gets {count} arguments"
            )));
        };
        if let Some(index) = outputs
            .iter()
            .position(|span| !span.writable && span.len > 0)
        {
            return Err(Error::Arguments(format!(
                "output {index} is a constant or an input of the method"
            )));
        }
        order.clear();
        order.extend((0..spans.len()).filter(|&index| spans[index].len > 0));
        order.sort_unstable_by_key(|&index| spans[index].begin());
        let (mut any_end, mut output_end) = (0, 0);
        for &index in order.iter() {
            let (span, is_output) = (spans[index], index >= input_count);
            if span.begin() < if is_output { any_end } else { output_end } {
                return Err(Error::Arguments(format!(
                    "argument {index} shares memory with another, and one is an output"
                )));
            }
            any_end = any_end.max(span.end());
            if is_output {
                output_end = span.end();
            }
        }
        Ok((
            Inputs { spans: inputs },
            Outputs {
                spans: outputs,
                exclusive: PhantomData,
            },
        ))
    }
}

/// The buffers that a delegate reads.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    spans: &'a [Span],
}

impl<'a> Inputs<'a> {
    /// The number of inputs.
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether there are no inputs.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The input at `index`.
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        Self {
            spans: self.spans.get(index..)?,
        }
        .iter()
        .next()
    }

    /// Every input in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        // SAFETY: the session is borrowed for `'a`, and `split` found that no output overlaps.
        self.spans.iter().map(|span| unsafe { span.read() })
    }
}

/// The buffers that a delegate writes, counted from 0.
#[derive(Debug)]
pub struct Outputs<'a> {
    spans: &'a [Span],
    exclusive: PhantomData<&'a mut [u8]>,
}

impl Outputs<'_> {
    /// The number of outputs.
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether there are no outputs.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The output at `index`, for reading back what was written.
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the session is borrowed, and mutable slices need `self` exclusively.
        self.spans.get(index).map(|span| unsafe { span.read() })
    }

    /// The output at `index`.
    pub fn get_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        // SAFETY: `split` found it writable and apart from the rest, and `self` stays borrowed.
        self.spans.get(index).map(|span| unsafe { span.write() })
    }

    /// Every output for reading back, while something else is written.
    pub fn as_others(&self) -> OtherOutputs<'_> {
        OtherOutputs {
            spans: self.spans,
            written: None,
        }
    }

    /// The output at `index` for writing, and the others for reading back meanwhile.
    pub fn get_mut_and_others(&mut self, index: usize) -> Option<(&mut [u8], OtherOutputs<'_>)> {
        let others = OtherOutputs {
            spans: self.spans,
            written: Some(index),
        };
        Some((self.get_mut(index)?, others))
    }

    /// Every output in turn. They can all be held at once.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        // SAFETY: as in `get_mut`, and each span is lent once.
        self.spans.iter().map(|span| unsafe { span.write() })
    }
}

/// A delegate's outputs, but for the one that it is writing.
#[derive(Clone, Copy, Debug)]
pub struct OtherOutputs<'a> {
    spans: &'a [Span],
    written: Option<usize>,
}

impl<'a> OtherOutputs<'a> {
    /// The output at `index`, unless it is the one being written.
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        let span = self
            .spans
            .get(index)
            .filter(|_| Some(index) != self.written)?;
        // SAFETY: the outputs stay borrowed for `'a`, and only `written` is lent mutably.
        Some(unsafe { span.read() })
    }
}
