//! Follows a row-major result through operands that have strides of their own.

use crate::shape::{MAX_RANK, Shape};

/// The dimensions, innermost first, with neighbours merged wherever all `N` operands allow it.
pub struct Walk<const N: usize> {
    dims: [(usize, [usize; N]); MAX_RANK],
    rank: usize,
}

impl<const N: usize> Walk<N> {
    /// `shape` has elements.
    pub fn new(shape: Shape, strides: [Shape; N]) -> Self {
        let mut dims = [(1, [0; N]); MAX_RANK];
        let mut rank = 0_usize;
        for dim in (0..shape.len()).rev().filter(|&dim| shape[dim] > 1) {
            let steps = strides.each_ref().map(|strides| strides[dim]);
            match dims[..rank].last_mut() {
                Some((size, inner)) if inner.map(|step| step * *size) == steps => {
                    *size *= shape[dim]
                }
                _ => {
                    dims[rank] = (shape[dim], steps);
                    rank += 1;
                }
            }
        }
        Self {
            dims,
            rank: rank.max(1),
        }
    }

    /// Each operand's distance between the elements of a run.
    pub fn steps(&self) -> [usize; N] {
        self.dims[0].1
    }

    /// Cuts the part of the result that begins at `start` into runs, and says where each begins
    /// in each operand.
    #[inline]
    pub fn for_each_run<T>(
        &self,
        mut start: usize,
        mut output: &mut [T],
        mut visit: impl FnMut([usize; N], &mut [T]),
    ) {
        let dims = &self.dims[..self.rank];
        let mut position = [0; MAX_RANK];
        for (at, &(size, _)) in position.iter_mut().zip(dims) {
            *at = start % size;
            start /= size;
        }
        while !output.is_empty() {
            let offsets = std::array::from_fn(|operand| {
                position
                    .iter()
                    .zip(dims)
                    .map(|(at, (_, steps))| at * steps[operand])
                    .sum()
            });
            let (run, rest) = output.split_at_mut(output.len().min(dims[0].0 - position[0]));
            visit(offsets, run);
            output = rest;
            position[0] = 0;
            for (at, &(size, _)) in position.iter_mut().zip(dims).skip(1) {
                *at += 1;
                if *at < size {
                    break;
                }
                *at = 0;
            }
        }
    }
}
