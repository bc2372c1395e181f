//! Operators that move elements without computing.

use super::layout::{Dims, Layout, common_shape, wrap_index};
use super::{Operands, Output, Result};

/// `(self, ...)`: the same shape, in the output's type and order of dimensions.
pub(super) fn convert(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    match args.tensor_unless_output(0)? {
        Some(source) => out.assign(source),
        None => out.resize_if_dynamic(|| args.shape(0)),
    }
}

/// Gives the output the elements of the first argument, and the shape that `change` makes of its.
fn reshape(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    change: impl FnOnce(Dims) -> Result<Dims>,
) -> Result<()> {
    out.resize_if_dynamic(|| change(args.shape(0)?))?;
    args.tensor_unless_output(0)?
        .map_or(Ok(()), |source| out.assign_reshaped(source))
}

/// `(self, size)`
pub(super) fn view(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    reshape(args, out, |shape| viewed_shape(&shape, &args.ints(1)?))
}

/// `sizes`, with a size of -1 made whatever keeps the number of elements.
pub(super) fn viewed_shape(shape: &[usize], sizes: &[i64]) -> Result<Dims> {
    let product = |sizes: &[usize]| sizes.iter().fold(1, |a: usize, &b| a.saturating_mul(b));
    let count = product(shape);
    let mut viewed = Dims::collect(sizes.iter().map(|&size| size.unsigned_abs() as usize))?;
    if let Some(open) = sizes.iter().position(|&size| size == -1) {
        viewed[open] = count / product(&viewed).max(1);
    }
    ensure!(
        product(&viewed) == count,
        "{shape:?} cannot be reshaped to {sizes:?}"
    );
    Ok(viewed)
}

/// `(self, dim)`
pub(super) fn unsqueeze(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    reshape(args, out, |mut shape| {
        shape.push(1)?;
        let dim = wrap_index(args.int(1)?, shape.len())?;
        shape[dim..].rotate_right(1);
        Ok(shape)
    })
}

/// `(self, dim)`
pub(super) fn squeeze_one(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    reshape(args, out, |shape| squeezed(shape, &[args.int(1)?]))
}

/// `(self, dims)`
pub(super) fn squeeze(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    reshape(args, out, |shape| squeezed(shape, &args.ints(1)?))
}

fn squeezed(shape: Dims, dims: &[i64]) -> Result<Dims> {
    let mut named = 0_u32;
    for &dim in dims {
        named |= 1 << wrap_index(dim, shape.len().max(1))?;
    }
    let kept = (0..shape.len()).filter(|&dim| shape[dim] != 1 || named >> dim & 1 == 0);
    Dims::collect(kept.map(|dim| shape[dim]))
}

/// `(self, source, non_blocking)`
pub(super) fn copy(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    out.resize_if_dynamic(|| args.shape(0))?;
    let Some(source) = args.tensor_unless_output(1)? else {
        return Ok(());
    };
    out.assign(source.broadcast(&out.layout.shape)?)
}

/// `(self, size, implicit)`, where a size of -1 stays as it is.
pub(super) fn expand(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    out.resize_if_dynamic(|| {
        let sizes = Dims::collect(
            args.ints(1)?
                .iter()
                .map(|&size| size.unsigned_abs() as usize),
        )?;
        Ok(common_shape(sizes, source.layout.shape))
    })?;
    out.assign(source.broadcast(&out.layout.shape)?)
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
    out.resize_if_dynamic(|| {
        let mut joined: Option<Dims> = None;
        for part in args.tensors(0)? {
            // Only a vector of no elements is exempt from having the others' rank.
            let Some(part) =
                part?.filter(|part| part.layout.rank() > dim && *part.layout.shape != [0])
            else {
                continue;
            };
            match &mut joined {
                Some(shape) => shape[dim] += part.layout.shape[dim],
                None => joined = Some(part.layout.shape),
            }
        }
        joined.map_or_else(|| Dims::collect([0]), Ok)
    })?;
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
