//! Strided layouts, kept on the stack so that kernels allocate nothing.

use std::fmt;
use std::ops::{Deref, DerefMut};

use ptero_program_schema::Tensor;
use ptero_program_schema::limits::MAX_RANK;

use super::Result;

/// One item for each dimension.
#[derive(Clone, Copy, Default)]
pub(super) struct Dims<T = usize> {
    items: [T; MAX_RANK],
    len: usize,
}

impl<T: Copy + Default> Dims<T> {
    pub fn collect(items: impl IntoIterator<Item = T>) -> Result<Self> {
        let mut dims = Self::default();
        items.into_iter().try_for_each(|item| dims.push(item))?;
        Ok(dims)
    }

    pub fn push(&mut self, item: T) -> Result<()> {
        ensure!(
            self.len < MAX_RANK,
            "it needs more than {MAX_RANK} dimensions"
        );
        self.items[self.len] = item;
        self.len += 1;
        Ok(())
    }

    pub fn remove(&mut self, index: usize) {
        self.copy_within(index + 1.., index);
        self.len -= 1;
    }
}

impl<T> Deref for Dims<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for Dims<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}

impl<T: fmt::Debug> fmt::Debug for Dims<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

/// Maps a position in a tensor to the index of an element in its bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
}

impl Layout {
    /// The layout of `tensor` when it has `shape`, which is of its rank.
    pub fn of(tensor: &Tensor, shape: &[usize]) -> Result<Self> {
        let shape = Dims::collect(shape.iter().copied())?;
        let (mut strides, mut stride) = (shape, 1);
        for &dim in tensor.dim_order.iter().rev() {
            strides[usize::from(dim)] = stride;
            stride *= shape[usize::from(dim)];
        }
        Ok(Self {
            shape,
            strides,
            offset: 0,
        })
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |count, &size| count.saturating_mul(size))
    }

    pub fn push(&mut self, size: usize, stride: usize) -> Result<()> {
        self.shape.push(size).and(self.strides.push(stride))
    }

    /// Resolves a dimension that may count from the end.
    pub fn dim(&self, dim: i64) -> Result<usize> {
        wrap_index(dim, self.rank()).map_err(|_| format!("{:?} has no dimension {dim}", self.shape))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        ensure!(
            *self.shape == *shape,
            "a tensor has the shape {:?} where {shape:?} is needed",
            self.shape
        );
        Ok(())
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let misfit = || format!("{:?} does not broadcast to {shape:?}", self.shape);
        let added = shape.len().checked_sub(self.rank()).ok_or_else(misfit)?;
        let mut result = Self {
            offset: self.offset,
            ..Self::default()
        };
        for (dim, &size) in shape.iter().enumerate() {
            match dim.checked_sub(added) {
                Some(own) if self.shape[own] == size => result.push(size, self.strides[own])?,
                Some(own) if self.shape[own] != 1 => return Err(misfit()),
                _ => result.push(size, 0)?,
            }
        }
        Ok(result)
    }

    /// Python's `start:end:step` along one dimension.
    pub fn slice(
        mut self,
        dim: usize,
        start: Option<i64>,
        end: Option<i64>,
        step: i64,
    ) -> Result<Self> {
        ensure!(step > 0, "a slice has the step {step}");
        let size = self.shape[dim] as i64;
        let clamp = |at: i64| (if at < 0 { at + size } else { at }).clamp(0, size) as usize;
        let (start, end) = (clamp(start.unwrap_or(0)), clamp(end.unwrap_or(size)));
        let step = step.min(size.max(1)) as usize;
        self.offset += start * self.strides[dim];
        self.shape[dim] = end.saturating_sub(start).div_ceil(step);
        self.strides[dim] *= step;
        Ok(self)
    }

    /// Fixes one dimension at `index`, and drops it.
    pub fn select(mut self, dim: usize, index: usize) -> Self {
        self.offset += index * self.strides[dim];
        self.shape.remove(dim);
        self.strides.remove(dim);
        self
    }

    /// How many of the last dimensions lie in memory as one row-major run.
    pub fn dense_dims(&self) -> usize {
        let mut run = 1;
        let dims = self.shape.iter().zip(self.strides.iter()).rev();
        dims.take_while(|&(&size, &stride)| {
            let dense = size == 1 || stride == run;
            run *= size;
            dense
        })
        .count()
    }

    /// Whether all elements lie in memory as one row-major run.
    pub fn is_dense(&self) -> bool {
        self.dense_dims() == self.rank()
    }

    /// Drops the last `dims` dimensions, and says how many elements they held.
    pub fn peel(mut self, dims: usize) -> (Self, usize) {
        let rank = self.rank() - dims;
        let run = self.shape[rank..].iter().product();
        (self.shape.len, self.strides.len) = (rank, rank);
        (self, run)
    }

    /// The index of every element, in row-major order.
    pub fn indices(&self) -> impl Iterator<Item = usize> + use<> {
        let Self {
            shape,
            strides,
            mut offset,
        } = *self;
        let mut position = [0; MAX_RANK];
        (0..self.count()).map(move |_| {
            let current = offset;
            for dim in (0..shape.len).rev() {
                position[dim] += 1;
                if position[dim] < shape.items[dim] {
                    offset += strides.items[dim];
                    break;
                }
                offset -= (position[dim] - 1) * strides.items[dim];
                position[dim] = 0;
            }
            current
        })
    }
}

/// Resolves an index that may count from the end.
pub(super) fn wrap_index(index: i64, size: usize) -> Result<usize> {
    let wrapped = usize::try_from(if index < 0 {
        index + size as i64
    } else {
        index
    });
    (wrapped.ok().filter(|&wrapped| wrapped < size))
        .ok_or_else(|| format!("index {index} is out of range for a dimension of {size}"))
}

/// The shape that two shapes broadcast to, if they do; [`Layout::broadcast`] checks that.
pub(super) fn common_shape(a: Dims, b: Dims) -> Dims {
    let (mut longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    for (size, &other) in longer.iter_mut().rev().zip(shorter.iter().rev()) {
        if *size == 1 {
            *size = other;
        }
    }
    longer
}
