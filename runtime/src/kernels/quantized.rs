//! Conversions between real numbers and integer codes, and lookups in quantized tables.

use std::iter::repeat_n;

use ptero_cpu::float;
use ptero_program_schema::ScalarType;

use super::index::{for_each_row, table_shape};
use super::operands::View;
use super::{Operands, Output, Result};
use crate::values::Scalar;

/// `(input, scale, zero_point, min, max, dtype)`
pub(super) fn quantize(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let input = args.tensor(0)?;
    out.resize(&input.layout.shape)?;
    // Multiplying by the reciprocal rounds some ties differently from dividing, as PyTorch does.
    let reciprocal = 1.0 / args.item(1)?.to_f64() as f32;
    let (zero_point, min, max) = (args.item(2)?.to_i64(), args.int(3)?, args.int(4)?);
    ensure!(min <= max, "the codes range from {min} to {max}");
    out.fill(input.iter().map(|value| {
        let steps = (value.to_f64() as f32 * reciprocal).round_ties_even() as i64;
        Scalar::Int(steps.saturating_add(zero_point).clamp(min, max))
    }));
    Ok(())
}

/// `(input, scale, zero_point, min, max, dtype, out_dtype)`
pub(super) fn dequantize(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let input = args.tensor(0)?;
    out.resize(&input.layout.shape)?;
    let (scale, zero_point) = (args.item(1)?.to_f64() as f32, args.item(2)?.to_i64());
    let real = |code: Scalar| code.to_i64().wrapping_sub(zero_point) as f32 * scale;
    out.fill(input.iter().map(|code| Scalar::Double(real(code).into())));
    Ok(())
}

/// Which half of an encoding.
#[derive(Clone, Copy)]
pub(super) enum Parameter {
    Scale,
    ZeroPoint,
}

/// `(input, dtype)`: the asymmetric 8-bit encoding of each row.
pub(super) fn choose_per_token(
    args: &Operands<'_>,
    out: &mut Output<'_>,
    parameter: Parameter,
) -> Result<()> {
    let input = args.tensor(0)?;
    let last = input.layout.dim(-1)?;
    let mut shape = input.layout.shape;
    let len = std::mem::replace(&mut shape[last], 1);
    out.resize(&shape)?;
    let floats = input
        .dense_floats()
        .ok_or("its input is not row-major f32")?;
    out.fill((0..out.layout.count()).map(|row| {
        let (scale, zero_point) = encoding(float::range(0.0, &floats[row * len..][..len]));
        match parameter {
            Parameter::Scale => Scalar::Double(scale),
            Parameter::ZeroPoint => Scalar::Int(zero_point),
        }
    }));
    Ok(())
}

/// PyTorch's scale and zero point for a range that includes zero.
fn encoding((mut low, mut high): (f32, f32)) -> (f64, i64) {
    const LEAST_SCALE: f32 = 6.1e-5;
    let mut scale = (f64::from(high) - f64::from(low)) / 255.0;
    if (1.0 / scale as f32).is_infinite() {
        scale = 0.1;
    }
    if scale < LEAST_SCALE.into() {
        let stretch = LEAST_SCALE / scale as f32;
        low *= stretch;
        high *= stretch;
        scale = LEAST_SCALE.into();
    }
    let below = f64::from(-low) / scale;
    let above = f64::from(high) / scale;
    let zero_point = match 128.0 - below < 127.0 - above {
        true => below - 128.0,
        false => 127.0 - above,
    };
    (
        scale,
        ((zero_point as f32).round_ties_even() as i64).clamp(-128, 127),
    )
}

/// The scale and the zero point of each row of `(input, scales, zero_points, ...)`.
fn per_token<'a>(
    args: &Operands<'a>,
    out: &mut Output<'_>,
) -> Result<impl Iterator<Item = (f32, i64)> + use<'a>> {
    let shape = args.shape(0)?;
    out.resize(&shape)?;
    let (&len, rows) = shape.split_last().ok_or("its input has no rows")?;
    let rows: usize = rows.iter().product();
    let scales = args.tensor(1)?;
    let zero_points = args.tensor(2)?;
    ensure!(
        scales.layout.count() == rows && zero_points.layout.count() == rows,
        "its encodings do not fit {rows} rows"
    );
    let encodings = scales.iter().zip(zero_points.iter());
    Ok(encodings
        .flat_map(move |(scale, zero)| repeat_n((scale.to_f64() as f32, zero.to_i64()), len)))
}

/// `(input, scales, zero_points, min, max, dtype)`
pub(super) fn quantize_per_token(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let encodings = per_token(args, out)?;
    let min = args.int(3)?;
    let max = args.int(4)?;
    ensure!(min <= max, "the codes range from {min} to {max}");
    out.fill(
        args.tensor(0)?
            .iter()
            .zip(encodings)
            .map(|(value, (scale, zero_point))| {
                let steps = (value.to_f64() as f32 * (1.0 / scale)).round_ties_even() as i64;
                Scalar::Int(steps.saturating_add(zero_point).clamp(min, max))
            }),
    );
    Ok(())
}

/// `(input, scales, zero_points, min, max, dtype, out_dtype)`
pub(super) fn dequantize_per_token(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let encodings = per_token(args, out)?;
    out.fill(
        args.tensor(0)?
            .iter()
            .zip(encodings)
            .map(|(code, (scale, zero_point))| {
                Scalar::Double((code.to_i64().wrapping_sub(zero_point) as f32 * scale).into())
            }),
    );
    Ok(())
}

/// How a table holds its codes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Byte,
    /// Two codes in a byte, the first in the high half, each stored plus 8.
    Nibble,
}

/// `(table, scales, zero_points, min, max, indices, ...)`, with a scale for each row or for each
/// group of a row's columns.
pub(super) fn embedding(args: &Operands<'_>, out: &mut Output<'_>, packing: Packing) -> Result<()> {
    let (table, scales) = (args.tensor(0)?, args.tensor(1)?);
    let zero_points = args.optional(2, Operands::tensor)?;
    let (ty, [rows, stored]) = (table.ty, table_shape(&table)?);
    ensure!(
        ty == ScalarType::U8 || (ty, packing) == (ScalarType::I8, Packing::Byte),
        "the table holds {ty}"
    );
    let columns = if packing == Packing::Nibble {
        stored * 2
    } else {
        stored
    };
    let groups = match *scales.layout.shape {
        [count] if count == rows => 1,
        [count, groups] if count == rows && groups > 0 && columns.is_multiple_of(groups) => groups,
        _ => {
            return Err(format!(
                "the scales {:?} do not fit {rows} rows of {columns}",
                scales.layout.shape
            ));
        }
    };
    if let Some(zero_points) = &zero_points {
        zero_points.layout.expect_shape(&scales.layout.shape)?;
    }
    let at = |view: &View<'_>, row: usize, column: usize| {
        let strides = &view.layout.strides;
        view.get(row * strides[0] + column * strides.get(1).unwrap_or(&0))
    };
    for_each_row(args.tensor(5)?, [rows, columns], out, |row, out| {
        out.fill((0..columns).map(|column| {
            let code = match packing {
                Packing::Byte => at(&table, row, column).to_i64(),
                Packing::Nibble => {
                    let shift = if column % 2 == 0 { 4 } else { 0 };
                    (at(&table, row, column / 2).to_i64() >> shift & 0xF) - 8
                }
            };
            let parameter =
                |view: &View<'_>| at(view, row, column / (columns / groups)).to_f64() as f32;
            let real =
                (code as f32 - zero_points.as_ref().map_or(0.0, parameter)) * parameter(&scales);
            Scalar::Double(real.into())
        }));
        Ok(())
    })
}
