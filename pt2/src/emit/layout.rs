//! The order of a tensor's axes, and the changes of shape that need no copy.

use std::ops::Range;

use ptero_exir::{NodeId, Op};

use super::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::limits::checked_count;

/// The most parts in which an expanded axis is joined at once.
const MAX_COPIES: usize = 8;

pub(super) fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = Vec::from_iter(0..permutation.len());
    inverse.sort_by_key(|&index| permutation[index]);
    inverse
}

/// The shape that all of `tensors` broadcast to.
pub fn broadcast_shape(tensors: &[&Tensor]) -> Result<Vec<usize>> {
    let rank = tensors.iter().map(|it| it.rank()).max().unwrap_or(0);
    let mut shape = vec![1; rank];
    for tensor in tensors {
        for (size, &own) in shape.iter_mut().rev().zip(tensor.shape.iter().rev()) {
            require(*size == own || *size == 1 || own == 1, MISFIT)?;
            *size = if own == 1 { *size } else { own };
        }
    }
    checked_count(&shape).ok_or(MISFIT)?;
    Ok(shape)
}

/// The axes longer than 1 of two shapes of the same positive count, cut into the shortest runs that
/// hold the same elements.
pub fn matching_runs(old: &[usize], new: &[usize]) -> Vec<[Vec<usize>; 2]> {
    let shapes = [old, new];
    let mut axes = shapes.map(|shape| (0..shape.len()).filter(move |&axis| shape[axis] > 1));
    let mut runs = Vec::new();
    let mut run = [Vec::new(), Vec::new()];
    let mut counts = [1, 1];
    loop {
        let side = usize::from(counts[1] < counts[0]);
        let Some(axis) = axes[side].next() else {
            return runs;
        };
        run[side].push(axis);
        counts[side] *= shapes[side][axis];
        if counts[0] == counts[1] {
            runs.push(std::mem::take(&mut run));
        }
    }
}

impl Tensor {
    /// The axes, in the order in which the node holds them.
    pub fn order(&self) -> Vec<usize> {
        inverse(&self.axes)
    }

    /// That order, with `axis` moved to the end.
    pub fn order_ending_in(&self, axis: usize) -> Vec<usize> {
        let mut order = self.order();
        order.sort_by_key(|&it| it == axis);
        order
    }

    pub fn permute(&self, permutation: &[usize]) -> Result<Self> {
        let is_complete = (0..self.rank()).all(|axis| permutation.contains(&axis));
        require(is_complete && permutation.len() == self.rank(), MISFIT)?;
        Ok(Self {
            axes: permutation.iter().map(|&axis| self.axes[axis]).collect(),
            shape: permutation.iter().map(|&axis| self.shape[axis]).collect(),
            ..self.clone()
        })
    }

    /// Undoes [`Self::permute`].
    pub fn permute_back(&self, permutation: &[usize]) -> Result<Self> {
        self.permute(&inverse(permutation))
    }

    /// Swaps two axes, which may count from the end.
    pub fn swap(&self, a: i64, b: i64) -> Result<Self> {
        let mut permutation = Vec::from_iter(0..self.rank());
        permutation.swap(self.axis(a)?, self.axis(b)?);
        self.permute(&permutation)
    }

    /// The shape, with `sizes` in place of the `axes`.
    pub fn shape_with(&self, axes: Range<usize>, sizes: &[usize]) -> Vec<usize> {
        [&self.shape[..axes.start], sizes, &self.shape[axes.end..]].concat()
    }
}

impl Emitter {
    pub(super) fn is_expanded(&self, x: &Tensor, axis: usize) -> bool {
        self.builder.shape(x.node)[x.axes[axis]] != x.shape[axis]
    }

    /// `x` with one element along each expanded axis.
    pub(super) fn unexpanded(&self, x: &Tensor) -> Tensor {
        let held = self.builder.shape(x.node);
        Tensor {
            shape: x.axes.iter().map(|&axis| held[axis]).collect(),
            ..x.clone()
        }
    }

    pub fn expand(&mut self, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let x = self.with_rank(x, shape.len())?;
        let mut sizes = x.shape.iter().zip(shape);
        require(sizes.all(|(&old, &new)| old == new || old == 1), MISFIT)?;
        checked_count(shape).ok_or(MISFIT)?;
        let shape = shape.to_vec();
        Ok(Tensor { shape, ..x })
    }

    /// `x` with axes of size 1 in front.
    pub fn with_rank(&mut self, x: &Tensor, rank: usize) -> Result<Tensor> {
        let added = rank.checked_sub(x.rank()).ok_or(MISFIT)?;
        self.reshape(x, &x.shape_with(0..0, &vec![1; added]))
    }

    /// Keeps the node's order of elements where it can.
    pub fn reshape(&mut self, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
        require(checked_count(shape) == Some(x.count()), MISFIT)?;
        if shape == x.shape {
            return Ok(x.clone());
        } else if x.count() == 0 {
            return self.constant(shape, |_| 0.0);
        }
        let mut runs = matching_runs(&x.shape, shape);
        let mut held = x.order();
        held.retain(|&axis| x.shape[axis] > 1 && !self.is_expanded(x, axis));
        runs.retain(|[old, _]| !old.iter().all(|&axis| self.is_expanded(x, axis)));
        let is_together = |old: &[usize]| held.windows(old.len()).any(|it| it == old);
        if !runs.iter().all(|[old, _]| is_together(old)) {
            let in_order = self.laid_out(x, &Vec::from_iter(0..x.rank()))?;
            return self.reshape(&in_order, shape);
        }
        runs.sort_by_key(|[old, _]| x.axes[old[0]]);
        let long = Vec::from_iter(runs.into_iter().flat_map(|[_, new]| new));
        let mut order = Vec::from_iter(0..shape.len());
        if !long.is_sorted() {
            order.sort_by_key(|axis| long.iter().position(|it| it == axis));
        }
        let size = |axis: &usize| if long.contains(axis) { shape[*axis] } else { 1 };
        let node = self.reshape_node(x.node, &Vec::from_iter(order.iter().map(size)))?;
        Ok(Tensor {
            node,
            axes: inverse(&order),
            shape: shape.to_vec(),
            ..x.clone()
        })
    }

    /// A node with every real element of `x`, whose axis `i` is the axis `order[i]`.
    pub fn arranged(&mut self, x: &Tensor, order: &[usize]) -> Result<NodeId> {
        let x = self.real(x)?;
        Ok(self.laid_out(&x, order)?.node)
    }

    /// The same in PyTorch's order.
    pub fn plain(&mut self, x: &Tensor) -> Result<NodeId> {
        self.arranged(x, &Vec::from_iter(0..x.rank()))
    }

    /// `x` with a node that holds each of its elements, with the axes in this `order`.
    pub(super) fn laid_out(&mut self, x: &Tensor, order: &[usize]) -> Result<Tensor> {
        let wanted = x.permute(order)?;
        let held = self.builder.shape(x.node).to_vec();
        let long = wanted.axes.iter().filter(|&&axis| held[axis] > 1);
        let mut node = if long.is_sorted() {
            self.reshape_node(x.node, &self.unexpanded(&wanted).shape)?
        } else {
            let permutation = wanted.axes.clone();
            self.apply(Op::Transpose { permutation }, &[x.node], None)?
        };
        for (axis, &size) in wanted.shape.iter().enumerate().rev() {
            if self.builder.shape(node)[axis] != size {
                node = self.copies(node, axis, size)?;
            }
        }
        Ok(Tensor {
            node,
            axes: inverse(order),
            ..x.clone()
        })
    }

    /// `count` copies of `node` along an axis of size 1.
    fn copies(&mut self, node: NodeId, axis: usize, count: usize) -> Result<NodeId> {
        let mut parts = vec![node; count % MAX_COPIES];
        if count >= MAX_COPIES {
            let part = self.copies(node, axis, count / MAX_COPIES)?;
            parts.extend([part; MAX_COPIES]);
        }
        match parts[..] {
            [] => self.apply(
                Op::Slice {
                    axis,
                    start: 0,
                    end: 0,
                },
                &[node],
                None,
            ),
            [only] => Ok(only),
            _ => self.apply(Op::Concat { axis }, &parts, None),
        }
    }

    pub(super) fn reshape_node(&mut self, mut node: NodeId, shape: &[usize]) -> Result<NodeId> {
        let earlier = &self.builder.graph()[node];
        if earlier.op == Op::Reshape && earlier.ty.shape != shape {
            node = earlier.inputs[0];
        }
        if self.builder.shape(node) == shape {
            return Ok(node);
        }
        self.apply(Op::Reshape, &[node], Some(shape))
    }

    /// `x` with a node of real numbers.
    pub(super) fn real(&mut self, x: &Tensor) -> Result<Tensor> {
        let Some(entries) = &x.lookup else {
            return Ok(x.clone());
        };
        let table = self.constant(&[entries.len(), 1], |row| entries[row])?;
        let rows = self.apply(Op::Gather, &[table.node, x.node], None)?;
        let shape = self.builder.shape(x.node).to_vec();
        Ok(Tensor {
            node: self.reshape_node(rows, &shape)?,
            lookup: None,
            ..x.clone()
        })
    }
}
