//! Operators that move elements without computing.

use super::layout::{Layout, wrap_index};
use super::{Operands, Output, Result};

/// `(self, ...)`: the same shape, in the output's type and order of dimensions.
pub(super) fn convert(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    args.tensor_unless_output(0)?
        .map_or(Ok(()), |source| out.assign(source))
}

/// `(self, ...)`: the same elements, in the output's shape.
pub(super) fn reshape(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    args.tensor_unless_output(0)?
        .map_or(Ok(()), |source| out.assign_reshaped(source))
}

/// `(self, source, non_blocking)`
pub(super) fn copy(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let Some(source) = args.tensor_unless_output(1)? else {
        return Ok(());
    };
    out.assign(source.broadcast(&out.layout.shape)?)
}

/// `(self, size, implicit)`
pub(super) fn expand(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    out.assign(args.tensor(0)?.broadcast(&out.layout.shape)?)
}

/// `(self, dims)`
pub(super) fn permute(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let (source, dims) = (args.tensor(0)?, args.ints(1)?);
    let (mut permuted, mut seen) = (Layout::default(), 0_u32);
    for &dim in dims.iter() {
        let dim = source.layout.dim(dim)?;
        permuted.push(source.layout.shape[dim], source.layout.strides[dim])?;
        seen |= 1 << dim;
    }
    let rank = source.layout.rank();
    ensure!(
        dims.len() == rank && seen.count_ones() as usize == rank,
        "{dims:?} is not a permutation"
    );
    out.assign(source.with_layout(permuted))
}

/// `(self, dim, index)`
pub(super) fn select(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    out.assign(source.with_layout(selected(source.layout, args.int(1)?, args.int(2)?)?))
}

/// `(self, source, dim, index)`
pub(super) fn select_scatter(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    convert(args, out)?;
    out.assign_part(
        selected(out.layout, args.int(2)?, args.int(3)?)?,
        args.tensor(1)?,
    )
}

/// `(stack, row, index)`: how the loop of `map` collects its results.
pub(super) fn set_row(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    out.assign_part(selected(out.layout, 0, args.int(2)?)?, args.tensor(1)?)
}

fn selected(layout: Layout, dim: i64, index: i64) -> Result<Layout> {
    let dim = layout.dim(dim)?;
    Ok(layout.select(dim, wrap_index(index, layout.shape[dim])?))
}

/// `(self, dim, start, end, step)`
pub(super) fn slice(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    out.assign(source.with_layout(sliced(source.layout, args, 1)?))
}

/// `(self, source, dim, start, end, step)`
pub(super) fn slice_scatter(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    convert(args, out)?;
    out.assign_part(sliced(out.layout, args, 2)?, args.tensor(1)?)
}

/// Applies the arguments `dim, start, end, step` that begin at `first`.
fn sliced(layout: Layout, args: &Operands<'_>, first: usize) -> Result<Layout> {
    let bound = |position| args.optional(position, Operands::int);
    layout.slice(
        layout.dim(args.int(first)?)?,
        bound(first + 1)?,
        bound(first + 2)?,
        args.int(first + 3)?,
    )
}

/// `(tensors, dim)`
pub(super) fn cat(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let dim = out.layout.dim(args.int(1)?)?;
    let mut start = 0;
    for part in args.tensors(0)? {
        // PyTorch lets an empty tensor have any shape here.
        let Some(part) = part?.filter(|part| part.layout.count() > 0) else {
            continue;
        };
        let end = start + part.layout.shape.get(dim).map_or(0, |&size| size as i64);
        out.assign_part(out.layout.slice(dim, Some(start), Some(end), 1)?, part)?;
        start = end;
    }
    let filled = out.layout.count() == 0 || start == out.layout.shape[dim] as i64;
    ensure!(filled, "the parts do not fill {:?}", out.layout.shape);
    Ok(())
}
