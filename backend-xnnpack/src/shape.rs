//! Shapes, kept on the stack so that a call allocates nothing.

use std::fmt;
use std::ops::{Deref, DerefMut};

/// XNNPACK's limit.
pub const MAX_RANK: usize = 6;

/// One number for each dimension.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    sizes: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    /// `None` if there are too many dimensions.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Option<Self> {
        let mut shape = Self::default();
        for size in sizes {
            *shape.sizes.get_mut(shape.rank)? = size;
            shape.rank += 1;
        }
        Some(shape)
    }

    /// The number of elements, or `usize::MAX` if that is more.
    pub fn count(&self) -> usize {
        self.iter()
            .fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The count if empty dimensions were 1: a bound on the product of any of the sizes.
    pub fn extent(&self) -> usize {
        self.iter()
            .fold(1, |count, &size| count.saturating_mul(size.max(1)))
    }

    /// The size of the last dimension.
    pub fn row_len(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The first `rank` dimensions.
    pub fn truncated(self, rank: usize) -> Self {
        Self {
            rank: rank.min(self.rank),
            ..self
        }
    }

    /// The distance between neighbours along each dimension, in row-major order.
    pub fn strides(&self) -> Self {
        let mut strides = *self;
        let mut stride = 1;
        for size in strides.iter_mut().rev() {
            stride *= std::mem::replace(size, stride);
        }
        strides
    }

    /// NumPy's common shape, if there is one.
    pub fn broadcast(self, other: Self) -> Option<Self> {
        let (mut longer, shorter) = if self.rank < other.rank {
            (other, self)
        } else {
            (self, other)
        };
        for (size, &other) in longer.iter_mut().rev().zip(shorter.iter().rev()) {
            match (*size, other) {
                (1, _) => *size = other,
                (size, other) if size != other && other != 1 => return None,
                _ => {}
            }
        }
        Some(longer)
    }

    /// The strides that repeat this shape's elements to fill `target`.
    pub fn strides_within(&self, mut target: Self) -> Self {
        target.fill(0);
        let strides = self.strides();
        for (stride, own) in target.iter_mut().rev().zip((0..self.rank).rev()) {
            *stride = if self[own] == 1 { 0 } else { strides[own] };
        }
        target
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.sizes[..self.rank]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
