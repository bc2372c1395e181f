//! Operators that only move data.

use std::ops::Range;

use super::Context;
use super::walk::{Walk, strides};
use crate::Error;
use crate::net::PadMode;
use crate::weights::Layout;

/// A transposition or a slice.
#[derive(Debug)]
pub struct Rearrange {
    offset: usize,
    walk: Walk<1>,
}

impl Rearrange {
    pub fn transpose(from: &[usize], to: &[usize], permutation: &[usize]) -> Self {
        let strides = strides(from);
        let permuted = permutation.iter().map(|&axis| strides[axis]).collect();
        Rearrange {
            offset: 0,
            walk: Walk::new(to, [permuted]),
        }
    }

    pub fn slice(from: &[usize], to: &[usize], axis: usize, start: usize) -> Self {
        let strides = strides(from);
        Rearrange {
            offset: start * strides[axis],
            walk: Walk::new(to, [strides]),
        }
    }

    pub fn run<T: Copy + Send + Sync>(
        &self,
        context: &mut Context,
        input: &[T],
        out: &mut [T],
        span: Range<usize>,
    ) {
        let [stride] = self.walk.run_strides();
        context.pieces(out, span, 1, |first, out, _| {
            self.walk.runs(first, out.len(), |run, [start]| {
                let (input, out) = (&input[self.offset + start..], &mut out[run]);
                if stride == 1 {
                    out.copy_from_slice(&input[..out.len()]);
                } else {
                    for (i, out) in out.iter_mut().enumerate() {
                        *out = input[i * stride];
                    }
                }
            });
        });
    }
}

/// Joins inputs along an axis.
#[derive(Debug)]
pub struct Concat {
    /// The bytes that each input adds to each row of the output.
    pub widths: Vec<usize>,
}

impl Concat {
    pub fn run<'a>(
        &self,
        context: &mut Context,
        input: impl Fn(usize) -> &'a [u8],
        out: &mut [u8],
    ) {
        let row_len = self.widths.iter().sum();
        let mut offset = 0;
        for (index, &width) in self.widths.iter().enumerate().filter(|(_, w)| **w > 0) {
            let input = input(index);
            context.pieces(out, 0..out.len(), row_len, |first, out, _| {
                let rows = input[first / row_len * width..].chunks_exact(width);
                for (out, row) in out.chunks_exact_mut(row_len).zip(rows) {
                    out[offset..][..width].copy_from_slice(row);
                }
            });
            offset += width;
        }
    }
}

/// Extends one axis.
#[derive(Debug)]
pub struct Pad {
    pub mode: PadMode,
    /// How many indices are added before the axis and after it.
    pub widths: [usize; 2],
    /// The size of the axis in the input.
    pub size: usize,
    /// The bytes that lie at each of its indices.
    pub run: usize,
    /// Bytes that stand for zero when they are repeated.
    pub zero: [u8; 2],
}

impl Pad {
    pub fn run(&self, context: &mut Context, input: &[u8], out: &mut [u8]) {
        let padded = self.widths[0] + self.size + self.widths[1];
        context.pieces(out, 0..out.len(), self.run, |first, out, _| {
            for (index, out) in (first / self.run..).zip(out.chunks_exact_mut(self.run)) {
                match self.source(index % padded) {
                    Some(at) => {
                        let start = (index / padded * self.size + at) * self.run;
                        out.copy_from_slice(&input[start..][..self.run]);
                    }
                    None => {
                        let zeros = self.zero.iter().cycle();
                        out.iter_mut()
                            .zip(zeros)
                            .for_each(|(out, &byte)| *out = byte);
                    }
                }
            }
        });
    }

    /// What `index` of the padded axis copies, unless it holds zero.
    fn source(&self, index: usize) -> Option<usize> {
        let before = self.widths[0];
        let last = self.size.checked_sub(1)?;
        match self.mode {
            PadMode::Zero => index.checked_sub(before).filter(|&at| at <= last),
            PadMode::Edge => Some(index.saturating_sub(before).min(last)),
            PadMode::Reflect => Some(last - index.abs_diff(before).abs_diff(last)),
        }
    }
}

/// Copies the rows of `table` that `indices` name. A row has `width` bytes.
pub fn gather(table: &[u8], width: usize, indices: &[i32], out: &mut [u8]) -> Result<(), Error> {
    let rows = table.len() / width;
    for (out, &index) in out.chunks_exact_mut(width).zip(indices) {
        let row = usize::try_from(index).ok().filter(|&row| row < rows);
        let row = row.ok_or(Error::IndexOutOfRange { index, rows })?;
        out.copy_from_slice(&table[row * width..][..width]);
    }
    Ok(())
}

/// Like [`gather`], from packed weights that stand row below row.
pub fn gather_codes<'a>(
    layouts: &[Layout],
    weight: impl Fn(usize) -> &'a [u8],
    width: usize,
    indices: &[i32],
    out: &mut [u8],
) -> Result<(), Error> {
    let rows = layouts.iter().map(|layout| layout.channels).sum();
    for (out, &index) in out.chunks_exact_mut(width).zip(indices) {
        let row = usize::try_from(index).ok().filter(|&row| row < rows);
        let (mut row, mut part) = (row.ok_or(Error::IndexOutOfRange { index, rows })?, 0);
        while row >= layouts[part].channels {
            (row, part) = (row - layouts[part].channels, part + 1);
        }
        layouts[part].read_codes(weight(part), row, out);
    }
    Ok(())
}
