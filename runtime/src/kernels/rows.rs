//! Operators that work along a dimension: reductions, the softmax and the Hadamard transform.

use ptero_cpu::float;

use super::layout::Layout;
use super::{Operands, Output, Result};
use crate::values::Scalar;

/// Splits a tensor into the starts of its groups and the elements of one group, and gives the
/// output its shape.
fn reduce(
    source: &Layout,
    dims: &[i64],
    keep: bool,
    out: &mut Output<'_>,
) -> Result<(Layout, Layout)> {
    let mut reduced = if dims.is_empty() { u32::MAX } else { 0 };
    for &dim in dims {
        reduced |= 1 << source.dim(dim)?;
    }
    let mut starts = Layout::default();
    let mut group = Layout::default();
    for (dim, (&size, &stride)) in source.shape.iter().zip(source.strides.iter()).enumerate() {
        if reduced >> dim & 1 == 0 {
            starts.push(size, stride)?;
            continue;
        }
        group.push(size, stride)?;
        if keep {
            starts.push(1, 0)?;
        }
    }
    out.resize(&starts.shape)?;
    Ok((starts, group))
}

/// `(self, dims, keep, dtype)`
pub(super) fn mean(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    let dims = args.optional(1, Operands::ints)?.unwrap_or_default();
    let (starts, group) = reduce(&source.layout, &dims, args.scalar(2)?.is_true(), out)?;
    let len = group.count();
    let floats = source.floats().filter(|_| len > 0 && group.is_dense());
    out.fill(starts.indices().map(|offset| {
        Scalar::Double(match floats {
            Some(floats) => (float::sum(&floats[offset..][..len]) / len as f32).into(),
            None => {
                let group = source.with_layout(Layout { offset, ..group });
                group.iter().map(Scalar::to_f64).sum::<f64>() / len as f64
            }
        })
    }));
    Ok(())
}

/// `(self, dim, keep)`
pub(super) fn any(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    let keep = args.scalar(2)?.is_true();
    let (starts, group) = reduce(&source.layout, &[args.int(1)?], keep, out)?;
    out.fill(starts.indices().map(|offset| {
        let group = source.with_layout(Layout { offset, ..group });
        Scalar::Bool(group.iter().any(Scalar::is_true))
    }));
    Ok(())
}

/// `(self, dim, ...)`
pub(super) fn softmax(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    let dim = source.layout.dim(args.int(1)?)?;
    let len = source.layout.shape[dim];
    out.resize(&source.layout.shape)?;
    if len == 0 {
        return Ok(());
    }
    let rows = source
        .dense_floats()
        .filter(|_| dim + 1 == source.layout.rank());
    if let Some((input, output)) = rows.zip(out.dense_floats()) {
        for (input, output) in input.chunks_exact(len).zip(output.chunks_exact_mut(len)) {
            float::softmax(args.tools.processor.cpu(), input, output);
        }
        return Ok(());
    }
    let starts = source.layout.select(dim, 0).indices();
    for (from, to) in starts.zip(out.layout.select(dim, 0).indices()) {
        let score = |at: usize| source.get(from + at * source.layout.strides[dim]).to_f64();
        let greatest = (0..len).map(score).fold(f64::NEG_INFINITY, f64::max);
        let weight = |at| libm::exp(score(at) - greatest);
        let total: f64 = (0..len).map(weight).sum();
        for at in 0..len {
            out.set(
                to + at * out.layout.strides[dim],
                Scalar::Double(weight(at) / total),
            );
        }
    }
    Ok(())
}

/// The order of the Hadamard matrix that serves widths such as 14336, which is 28 times 512.
const WILLIAMSON: usize = 28;

/// The sign of an element of Williamson's Hadamard matrix of order 28: four by four blocks, each
/// one of four symmetric circulants of order 7.
fn williamson(row: usize, column: usize) -> f32 {
    const CIRCULANTS: [[i8; 7]; 4] = [
        [1, -1, -1, -1, -1, -1, -1],
        [1, 1, -1, -1, -1, -1, 1],
        [1, -1, 1, -1, -1, 1, -1],
        [1, -1, -1, 1, 1, -1, -1],
    ];
    const SIGNS: [[i8; 4]; 4] = [[1, 1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1]];
    let (down, across) = (row / 7, column / 7);
    let element = CIRCULANTS[down ^ across][(column % 7 + 7 - row % 7) % 7];
    f32::from(SIGNS[down][across] * element)
}

/// `(self)`: SpinQuant's rotation of the last dimension.
pub(super) fn hadamard(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let source = args.tensor(0)?;
    let width = source.layout.shape.last().copied().unwrap_or(1);
    let len = match width.is_multiple_of(WILLIAMSON) {
        true => width / WILLIAMSON,
        false => width,
    };
    ensure!(
        len.is_power_of_two(),
        "the width {width} is neither a power of two nor {WILLIAMSON} times one"
    );
    out.assign(source)?;
    let output = out.dense_floats_or_refuse()?;
    // ExecuTorch scales by the power of two alone, and the weights make up for the rest.
    let scale = 1.0 / (len as f32).sqrt();
    for part in output.chunks_exact_mut(len) {
        for half in (0..len.ilog2()).map(|level| 1 << level) {
            for pair in part.chunks_exact_mut(2 * half) {
                let (left, right) = pair.split_at_mut(half);
                for (left, right) in left.iter_mut().zip(right) {
                    (*left, *right) = (*left + *right, *left - *right);
                }
            }
        }
        part.iter_mut().for_each(|element| *element *= scale);
    }
    if len == width {
        return Ok(());
    }
    let signs: [[f32; WILLIAMSON]; WILLIAMSON] =
        std::array::from_fn(|column| std::array::from_fn(|row| williamson(row, column)));
    for row in output.chunks_exact_mut(width) {
        for start in 0..len {
            let mut sums = [0.0; WILLIAMSON];
            for (element, signs) in row[start..].iter().step_by(len).zip(&signs) {
                for (sum, sign) in sums.iter_mut().zip(signs) {
                    *sum += sign * element;
                }
            }
            for (element, sum) in row[start..].iter_mut().step_by(len).zip(sums) {
                *element = sum;
            }
        }
    }
    Ok(())
}
