//! Walks an output in order while tracking where its operands' elements lie.

use std::ops::Range;

use crate::net::MAX_RANK;

#[derive(Clone, Copy, Debug)]
struct Axis<const N: usize> {
    size: usize,
    strides: [usize; N],
}

/// An output's axes and the strides of `N` operands along them, merged into the longest runs.
#[derive(Clone, Debug)]
pub struct Walk<const N: usize> {
    run: Axis<N>,
    /// Innermost first.
    outer: Vec<Axis<N>>,
}

/// The row-major strides of `shape`.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().product())
        .collect()
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [Vec<usize>; N]) -> Self {
        let mut axes: Vec<Axis<N>> = Vec::new();
        for (axis, &size) in shape
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, size)| **size != 1)
        {
            let strides = strides.each_ref().map(|strides| strides[axis]);
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|stride| stride * inner.size) == strides => {
                    inner.size *= size;
                }
                _ => axes.push(Axis { size, strides }),
            }
        }
        let mut axes = axes.into_iter();
        let single = Axis {
            size: 1,
            strides: [1; N],
        };
        Walk {
            run: axes.next().unwrap_or(single),
            outer: axes.collect(),
        }
    }

    /// The operands' strides within a run.
    pub fn run_strides(&self) -> [usize; N] {
        self.run.strides
    }

    /// Cuts the `len` elements from `first` on into runs, and gives `visit` each run's place among
    /// them and its start in each operand.
    #[inline(always)]
    pub fn runs(&self, first: usize, len: usize, mut visit: impl FnMut(Range<usize>, [usize; N])) {
        let mut index = [0; MAX_RANK];
        let mut starts = [0; N];
        let mut skip = 0;
        if first > 0 {
            skip = first % self.run.size;
            let mut rest = first / self.run.size;
            for (axis, index) in self.outer.iter().zip(&mut index) {
                (*index, rest) = (rest % axis.size, rest / axis.size);
                starts = advance(starts, axis.strides, *index);
            }
        }
        let mut done = 0;
        while done < len {
            let end = len.min(done + self.run.size - skip);
            visit(done..end, advance(starts, self.run.strides, skip));
            (done, skip) = (end, 0);
            for (axis, index) in self.outer.iter().zip(&mut index) {
                *index += 1;
                starts = advance(starts, axis.strides, 1);
                if *index < axis.size {
                    break;
                }
                *index = 0;
                starts = std::array::from_fn(|i| starts[i] - axis.strides[i] * axis.size);
            }
        }
    }
}

#[inline(always)]
fn advance<const N: usize>(starts: [usize; N], strides: [usize; N], steps: usize) -> [usize; N] {
    std::array::from_fn(|i| starts[i] + strides[i] * steps)
}
