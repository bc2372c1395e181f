//! Slicing, joining, padding and picking.

use std::ops::Range;

use ptero_exir::{self as exir, Constant, NodeId, Op, PadMode};

use super::{Emitter, Tensor, position};
use crate::archive::Kind;
use crate::error::{MISFIT, Result, require};

/// Up to so many slices are cheaper than a gather.
const MAX_SLICES: usize = 4;
/// The NPU gathers shorter rows slowly.
const MIN_ROW: usize = 8;
/// An index that is computed picks its row with a product over all of them.
const MAX_COMPUTED_ROWS: usize = 1 << 14;

impl Emitter {
    pub fn slice(&mut self, x: &Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
        let Range { start, end } = range;
        require(
            axis < x.rank() && start <= end && end <= x.shape[axis],
            MISFIT,
        )?;
        let mut result = x.clone();
        result.shape[axis] = end - start;
        if result.shape != x.shape && !self.is_expanded(x, axis) {
            let axis = x.axes[axis];
            result.node = self.apply(Op::Slice { axis, start, end }, &[x.node], None)?;
        }
        Ok(result)
    }

    /// The elements at one index of `axis`, without that axis.
    pub fn select(&mut self, x: &Tensor, axis: usize, index: usize) -> Result<Tensor> {
        let slice = self.slice(x, axis, index..index + 1)?;
        self.reshape(&slice, &x.shape_with(axis..axis + 1, &[]))
    }

    pub fn concat(&mut self, parts: &[Tensor], axis: usize) -> Result<Tensor> {
        let filled = Vec::from_iter(parts.iter().filter(|part| part.count() > 0));
        if filled.len() < 2 {
            let only = filled.first().copied().or(parts.first());
            return Ok(only.ok_or(MISFIT)?.clone());
        }
        let order = self.leading(&filled).order();
        let axis = order.iter().position(|&it| it == axis).ok_or(MISFIT)?;
        let nodes = filled.iter().map(|part| self.arranged(part, &order));
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        let kind = filled.iter().map(|part| part.kind).max();
        let joined = self.apply_in(Op::Concat { axis }, &nodes, &order)?;
        Ok(joined.with_kind(kind.unwrap_or(Kind::Real)))
    }

    /// Joins `parts` along a new axis.
    pub fn stack(&mut self, parts: &[Tensor], axis: usize) -> Result<Tensor> {
        let mut raised = Vec::new();
        for part in parts {
            require(axis <= part.rank(), MISFIT)?;
            raised.push(self.reshape(part, &part.shape_with(axis..axis, &[1]))?);
        }
        self.concat(&raised, axis)
    }

    /// Of some tensors, the one whose order of axes costs most to change.
    pub(super) fn leading<'a>(&self, tensors: &[&'a Tensor]) -> &'a Tensor {
        let cost = |it: &&Tensor| (!self.is_constant(it), self.unexpanded(it).count());
        let leading = tensors.iter().copied().rev().max_by_key(cost);
        leading.expect("there is a tensor")
    }

    /// Pads the last axes, with a pair of `widths` for each.
    pub fn pad(&mut self, x: &Tensor, mode: PadMode, widths: &[[usize; 2]]) -> Result<Tensor> {
        let first = x.rank().checked_sub(widths.len()).ok_or(MISFIT)?;
        if widths.iter().all(|&pair| pair == [0, 0]) {
            return Ok(x.clone());
        }
        let order = x.order();
        let pair = |axis: &usize| axis.checked_sub(first).map_or([0, 0], |it| widths[it]);
        let widths = order.iter().map(pair).collect();
        let node = self.arranged(x, &order)?;
        let padded = self.apply_in(Op::Pad { mode, widths }, &[node], &order)?;
        Ok(padded.with_kind(x.kind))
    }

    /// Adds zeros at the ends of one axis.
    pub fn pad_axis(&mut self, x: &Tensor, axis: usize, widths: [usize; 2]) -> Result<Tensor> {
        let pair = |it| if it == axis { widths } else { [0, 0] };
        self.pad(x, PadMode::Zero, &Vec::from_iter((0..x.rank()).map(pair)))
    }

    /// Whether `x` is the result of a ReLU.
    pub fn is_rectified(&self, x: &Tensor) -> bool {
        self.builder.graph()[x.node].op == Op::Unary(exir::UnaryOp::Relu)
    }

    /// The elements at `indices` along `axis`, in the cheapest form that gives them.
    pub fn take(&mut self, x: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
        let size = *x.shape.get(axis).ok_or(MISFIT)?;
        require(indices.iter().all(|&index| index < size), MISFIT)?;
        let count = indices.len();
        let shape = x.shape_with(axis..axis + 1, &[count]);
        if count == 0 || x.count() == 0 {
            return self.constant(&shape, |_| 0.0);
        } else if size == 1 || self.is_expanded(x, axis) {
            let one = self.slice(x, axis, 0..1)?;
            return self.expand(&one, &shape);
        }
        let runs = || indices.chunk_by(|a, b| a + 1 == *b);
        if runs().count() <= MAX_SLICES {
            let slices = runs().map(|run| self.slice(x, axis, run[0]..run[0] + run.len()));
            let slices = slices.collect::<Result<Vec<_>>>()?;
            return self.concat(&slices, axis);
        }
        let step = indices[1].saturating_sub(indices[0]);
        if step > 0 && indices.windows(2).all(|pair| pair[0] + step == pair[1]) {
            return self.every(x, axis, indices[0], step, count);
        }
        let copies = (count / size).max(1);
        if count == size * copies && (0..count).all(|at| indices[at] == at / copies) {
            let raised = self.reshape(x, &x.shape_with(axis..axis + 1, &[size, 1]))?;
            let order = Self::order_with_new_axis(x, axis);
            let expanded = self.expand(&raised, &x.shape_with(axis..axis + 1, &[size, copies]))?;
            let repeated = self.laid_out(&expanded, &order)?;
            return self.reshape(&repeated, &shape);
        }
        self.gather_along(x, axis, indices)
    }

    /// The order of `x`, with a new axis right behind `axis`.
    fn order_with_new_axis(x: &Tensor, axis: usize) -> Vec<usize> {
        let moved = |it: usize| it + usize::from(it > axis)..=it + usize::from(it >= axis);
        x.order().into_iter().flat_map(moved).collect()
    }

    /// `count` elements along `axis` that are `step` apart.
    fn every(
        &mut self,
        x: &Tensor,
        axis: usize,
        start: usize,
        step: usize,
        count: usize,
    ) -> Result<Tensor> {
        let length = step * count;
        let x = self.pad_axis(x, axis, [0, length.saturating_sub(x.shape[axis])])?;
        let first = start.min(x.shape[axis] - length);
        let covered = self.slice(&x, axis, first..first + length)?;
        let steps = self.reshape(&covered, &x.shape_with(axis..axis + 1, &[count, step]))?;
        self.select(&steps, axis + 1, start - first)
    }

    fn gather_along(&mut self, x: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
        let mut order = x.order();
        let behind = order.iter().skip(x.axes[axis] + 1);
        if behind.map(|&it| x.shape[it]).product::<usize>() < MIN_ROW {
            order.sort_by_key(|&it| it != axis);
        }
        let before = order.iter().take_while(|&&it| it != axis);
        let outer: usize = before.map(|&it| x.shape[it]).product();
        let size = x.shape[axis];
        let node = self.arranged(x, &order)?;
        let table = self.reshape_node(node, &[outer * size, x.count() / (outer * size)])?;
        let count = self.spend(&[outer, indices.len()])?;
        let row = |at: usize| (at / indices.len() * size + indices[at % indices.len()]) as i32;
        let rows = exir::Tensor::from_i32([count], (0..count).map(row).collect())?;
        let rows = self.add_constant(Constant::new(rows))?;
        let gathered = self.apply(Op::Gather, &[table, rows], None)?;
        let new_size = |&it: &usize| {
            if it == axis {
                indices.len()
            } else {
                x.shape[it]
            }
        };
        let node = self.reshape_node(gathered, &Vec::from_iter(order.iter().map(new_size)))?;
        Ok(self.tensor_in(node, &order).with_kind(x.kind))
    }

    /// `x` with the axes of `indices` in place of `axis`. The indices need not be constant.
    pub fn pick(&mut self, x: &Tensor, axis: usize, indices: &Tensor) -> Result<Tensor> {
        let size = *x.shape.get(axis).ok_or(MISFIT)?;
        require(x.count() > 0, MISFIT)?;
        let shape = x.shape_with(axis..axis + 1, &indices.shape);
        if self.is_constant(indices) {
            let values = self.values(indices, "index")?.into_iter();
            let places = values.map(|index| position(index as i64, size));
            let taken = self.take(x, axis, &places.collect::<Result<Vec<_>>>()?)?;
            return self.reshape(&taken, &shape);
        }
        let mut order = Vec::from_iter(0..x.rank());
        order.sort_by_key(|&it| it != axis);
        let front = x.permute(&order)?;
        let table = self.reshape(&front, &[size, x.count() / size])?;
        let flat = self.reshape(indices, &[indices.count()])?;
        let rows = match &flat.lookup {
            Some(entries) => {
                let rows = self.look_up(&table, entries, &flat)?;
                self.tensor(rows)
            }
            None => self.pick_by_product(&table, &flat)?,
        };
        let rows = self.reshape(&rows, &front.shape_with(0..1, &[indices.count()]))?;
        Ok(self
            .reshape(&rows.permute_back(&order)?, &shape)?
            .with_kind(x.kind))
    }

    fn look_up(&mut self, table: &Tensor, entries: &[f32], indices: &Tensor) -> Result<NodeId> {
        let last = table.shape[0] - 1;
        let rows = Vec::from_iter(entries.iter().map(|&entry| (entry as usize).min(last)));
        let table = self.take(table, 0, &rows)?;
        let table = self.plain(&table)?;
        let indices = self.laid_out(indices, &[0])?.node;
        self.apply(Op::Gather, &[table, indices], None)
    }

    /// The NPU cannot turn codes into indices, so each index becomes a row with a single 1.
    fn pick_by_product(&mut self, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let rows = table.shape[0];
        require(
            rows <= MAX_COMPUTED_ROWS,
            "an index that the program computes can pick from at most 16,384 rows",
        )?;
        let column = self.reshape(indices, &[indices.count(), 1])?;
        let is_at = |g: &mut Self, first: f32| {
            let places = g.constant(&[1, rows], |row| first + row as f32)?;
            g.equal(&column, &places.with_kind(Kind::Integer))
        };
        let from_start = is_at(self, 0.0)?;
        let from_end = is_at(self, -(rows as f32))?;
        let chosen = self.add(&from_start, &from_end)?;
        self.matmul(&chosen, table)
    }

    /// `x` with the elements at `indices` along `axis` replaced by those of `part`.
    pub fn put(
        &mut self,
        x: &Tensor,
        axis: usize,
        indices: &[usize],
        part: &Tensor,
    ) -> Result<Tensor> {
        let size = *x.shape.get(axis).ok_or(MISFIT)?;
        let part = self.expand(part, &x.shape_with(axis..axis + 1, &[indices.len()]))?;
        let start = indices.first().copied().unwrap_or(0);
        let end = start + indices.len();
        if indices.iter().copied().eq(start..end) {
            let before = self.slice(x, axis, 0..start)?;
            let after = self.slice(x, axis, end..size)?;
            return self.concat(&[before, part, after], axis);
        }
        let mut sources = Vec::from_iter(0..size);
        for (source, &index) in (size..).zip(indices) {
            *sources.get_mut(index).ok_or(MISFIT)? = source;
        }
        let both = self.concat(&[x.clone(), part], axis)?;
        self.take(&both, axis, &sources)
    }
}
