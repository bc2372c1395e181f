//! Matrix products.

use ptero_cpu::float::{self, Factor, Rows};

use super::arithmetic::Precision;
use super::element::load;
use super::index::table_shape;
use super::layout::Layout;
use super::operands::View;
use super::{Operands, Output, Result};
use crate::values::Scalar;

/// `(self, other)`
pub(super) fn mm(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    multiply(args, args.tensor(0)?, args.tensor(1)?, 2, out)
}

/// `(self, other)`
pub(super) fn bmm(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    multiply(args, args.tensor(0)?, args.tensor(1)?, 3, out)
}

/// `(bias, a, b, beta, alpha)`
pub(super) fn addmm(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    multiply(args, args.tensor(1)?, args.tensor(2)?, 2, out)?;
    let bias = args.tensor(0)?.broadcast(&out.layout.shape)?;
    let beta = args.scalar(3)?;
    let alpha = args.scalar(4)?;
    let precision = Precision::of(out.ty);
    for (index, bias) in out.layout.indices().zip(bias.iter()) {
        let product = precision.mul(alpha, load(out.ty, out.bytes, index));
        out.set(index, precision.add(product, precision.mul(beta, bias)));
    }
    Ok(())
}

/// `(input, weights, bias)`, with weights of `[out, in]`.
pub(super) fn linear(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let input = args.tensor(0)?;
    let weights = args.tensor(1)?;
    let [columns, depth] = table_shape(&weights)?;
    let mut shape = input.layout.shape;
    let last = input.layout.dim(-1)?;
    ensure!(
        shape[last] == depth,
        "{shape:?} does not fit weights of {:?}",
        weights.layout.shape
    );
    shape[last] = columns;
    out.resize(&shape)?;
    let bias = args.optional(2, Operands::tensor)?;
    let bias = bias.map(|bias| bias.broadcast(&shape)).transpose()?;
    let output = out.dense_floats_or_refuse()?;
    let (Some(input), Some(weights)) = (input.dense_floats(), weights.dense_floats()) else {
        return Err("its input and its weights must be row-major f32".into());
    };
    let input = Rows::dense(input, output.len() / columns.max(1), depth);
    let weights = Factor::Transposed(Rows::dense(weights, columns, depth));
    float::multiply(&args.tools.processor, input, weights, output);
    for (sum, bias) in output.iter_mut().zip(bias.into_iter().flat_map(View::iter)) {
        *sum += bias.to_f64() as f32;
    }
    Ok(())
}

/// Multiplies two matrices, or with a `rank` of 3, two stacks of them.
fn multiply(
    args: &Operands<'_>,
    a: View<'_>,
    b: View<'_>,
    rank: usize,
    out: &mut Output<'_>,
) -> Result<()> {
    ensure!(
        a.layout.rank() == rank && b.layout.rank() == rank,
        "{:?} and {:?} are not both matrices",
        a.layout.shape,
        b.layout.shape
    );
    let rows = a.layout.shape[rank - 2];
    let depth = a.layout.shape[rank - 1];
    let columns = b.layout.shape[rank - 1];
    let mut shape = a.layout.shape;
    shape[rank - 2..].copy_from_slice(&[depth, columns]);
    b.layout.expect_shape(&shape)?;
    shape[rank - 2] = rows;
    out.resize(&shape)?;
    if out.layout.count() == 0 {
        return Ok(());
    }
    if let Some(((a, b), output)) = (a.dense_floats().zip(b.dense_floats())).zip(out.dense_floats())
    {
        for (index, output) in output.chunks_exact_mut(rows * columns).enumerate() {
            let a = Rows::dense(&a[index * rows * depth..], rows, depth);
            let b = Rows::dense(&b[index * depth * columns..], depth, columns);
            float::multiply(&args.tools.processor, a, Factor::Plain(b), output);
        }
        return Ok(());
    }
    let precision = Precision::of(out.ty);
    let matrix = |layout: Layout, index| match rank {
        2 => layout,
        _ => layout.select(0, index / (rows * columns)),
    };
    out.fill((0..out.layout.count()).map(|index| {
        let row = a.with_layout(matrix(a.layout, index).select(0, index / columns % rows));
        let column = b.with_layout(matrix(b.layout, index).select(1, index % columns));
        (row.iter().zip(column.iter())).fold(Scalar::Int(0), |sum, (a, b)| {
            precision.add(sum, precision.mul(a, b))
        })
    }));
    Ok(())
}
