//! Operators that take positions from a tensor of indices.

use ptero_program_schema::ScalarType;
use ptero_program_schema::limits::MAX_RANK;

use super::layout::{Dims, Layout, common_shape, wrap_index};
use super::operands::View;
use super::{Operands, Output, Result, arithmetic, copy};

/// Broadcast indices can name far more elements than any tensor has.
const MAX_SELECTED: usize = u32::MAX as usize;

fn check_indices(indices: &View<'_>) -> Result<()> {
    let ty = indices.ty;
    ensure!(
        matches!(ty, ScalarType::I32 | ScalarType::I64),
        "indices must be i32 or i64, not {ty}"
    );
    Ok(())
}

/// Calls `visit` with each row that `indices` names in a table of `rows`, and with the row of
/// the output that it goes to.
pub(super) fn for_each_row(
    indices: View<'_>,
    [rows, columns]: [usize; 2],
    out: &mut Output<'_>,
    mut visit: impl FnMut(usize, &mut Output<'_>) -> Result<()>,
) -> Result<()> {
    check_indices(&indices)?;
    out.resize(&Dims::collect(
        indices.layout.shape.iter().copied().chain([columns]),
    )?)?;
    let mut layout = Layout::default();
    layout.push(columns, out.layout.strides[indices.layout.rank()])?;
    for (index, offset) in indices.iter().zip(out.layout.peel(1).0.indices()) {
        let index = index.to_i64();
        ensure!(
            (0..rows as i64).contains(&index),
            "index {index} is out of range for a table of {rows} rows"
        );
        visit(
            index as usize,
            &mut Output {
                ty: out.ty,
                declared: out.declared,
                layout: Layout { offset, ..layout },
                bytes: out.bytes,
            },
        )?;
    }
    Ok(())
}

pub(super) fn table_shape(table: &View<'_>) -> Result<[usize; 2]> {
    (*table.layout.shape)
        .try_into()
        .map_err(|_| format!("the table {:?} is not a matrix", table.layout.shape))
}

/// `(table, indices, ...)`
pub(super) fn embedding(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let table = args.tensor(0)?;
    for_each_row(args.tensor(1)?, table_shape(&table)?, out, |row, out| {
        out.assign_part(out.layout, table.with_layout(table.layout.select(0, row)))
    })
}

/// `(self, dim, indices)`
pub(super) fn index_select(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let (source, indices) = (args.tensor(0)?, args.tensor(2)?);
    check_indices(&indices)?;
    let dim = source.layout.dim(args.int(1)?)?;
    let mut shape = source.layout.shape;
    shape[dim] = indices.layout.count();
    out.resize(&shape)?;
    for (position, index) in indices.iter().enumerate() {
        let part = source
            .layout
            .select(dim, wrap_index(index.to_i64(), source.layout.shape[dim])?);
        out.assign_part(out.layout.select(dim, position), source.with_layout(part))?;
    }
    Ok(())
}

/// `(self, indices)`
pub(super) fn index(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    let selection = Selection::new(source.layout, args)?;
    out.resize(&selection.shape()?)?;
    selection.for_each(out.layout, |from, to| {
        out.assign_part(to, source.with_layout(from))
    })
}

/// `(self, indices, values, accumulate)`
pub(super) fn index_put(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    copy::convert(args, out)?;
    let selection = Selection::new(out.layout, args)?;
    let mut values = args.tensor(2)?;
    let shape = selection.shape()?;
    while values.layout.rank() > shape.len() && values.layout.shape[0] == 1 {
        values.layout = values.layout.select(0, 0);
    }
    let (values, accumulate) = (values.broadcast(&shape)?, args.scalar(3)?.is_true());
    selection.for_each(values.layout, |to, from| {
        let part = values.with_layout(from);
        if accumulate {
            arithmetic::add_to_part(out, to, part)
        } else {
            out.assign_part(to, part)
        }
    })
}

/// NumPy's advanced indexing: index tensors broadcast together, and their shape replaces the
/// dimensions that they index.
struct Selection<'a> {
    indexed: Layout,
    /// For each dimension of `indexed`.
    indices: [Option<View<'a>>; MAX_RANK],
    index_shape: Dims,
    /// The dimensions that are not indexed.
    rest: Layout,
    /// Where `index_shape` goes among those: in place if the indexed ones are adjacent, else first.
    position: usize,
}

impl<'a> Selection<'a> {
    fn new(indexed: Layout, args: &Operands<'a>) -> Result<Self> {
        let (mut indices, mut index_shape) = ([None; MAX_RANK], Dims::default());
        let mut dims = Dims::default();
        for (dim, index) in args.tensors(1)?.enumerate() {
            ensure!(
                dim < indexed.rank(),
                "{:?} is given too many indices",
                indexed.shape
            );
            let Some(index) = index? else { continue };
            check_indices(&index)?;
            index_shape = common_shape(index_shape, index.layout.shape);
            indices[dim] = Some(index);
            dims.push(dim)?;
        }
        for index in indices.iter_mut().flatten() {
            *index = index.broadcast(&index_shape)?;
        }
        let adjacent = dims.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let position = dims.first().filter(|_| adjacent).copied().unwrap_or(0);
        let rest = dims
            .iter()
            .rev()
            .fold(indexed, |rest, &dim| rest.select(dim, 0));
        Ok(Self {
            indexed,
            indices,
            index_shape,
            rest,
            position,
        })
    }

    fn shape(&self) -> Result<Dims> {
        let (before, after) = self.rest.shape.split_at(self.position);
        let shape = Dims::collect(
            [before, &self.index_shape, after]
                .into_iter()
                .flatten()
                .copied(),
        )?;
        let extent = shape
            .iter()
            .fold(1_usize, |count, &size| count.saturating_mul(size.max(1)));
        ensure!(
            extent <= MAX_SELECTED,
            "the indices select {shape:?}, over {MAX_SELECTED} elements"
        );
        Ok(shape)
    }

    /// For each position in the index tensors, visits the part of the indexed tensor that it
    /// names and the matching part of `other`, which has the selection's shape.
    fn for_each(
        &self,
        other: Layout,
        mut visit: impl FnMut(Layout, Layout) -> Result<()>,
    ) -> Result<()> {
        let (mut starts, mut other_rest) = (
            Layout {
                offset: other.offset,
                ..Layout::default()
            },
            other,
        );
        for dim in self.position..self.position + self.index_shape.len() {
            starts.push(other.shape[dim], other.strides[dim])?;
            other_rest = other_rest.select(self.position, 0);
        }
        let mut indices = self.indices.map(|index| index.map(View::iter));
        for start in starts.indices() {
            let mut offset = self.rest.offset;
            for (dim, index) in indices.iter_mut().enumerate() {
                if let Some(index) = index.as_mut().and_then(Iterator::next) {
                    offset += wrap_index(index.to_i64(), self.indexed.shape[dim])?
                        * self.indexed.strides[dim];
                }
            }
            visit(
                Layout {
                    offset,
                    ..self.rest
                },
                Layout {
                    offset: start,
                    ..other_rest
                },
            )?;
        }
        Ok(())
    }
}
