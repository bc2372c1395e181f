//! Shape inference: what each operator accepts and gives.

use crate::{Composite, Element, Op, PadMode, PoolKind, ReduceKind, TensorType};

/// The output shape of `op`, or why it cannot take these inputs. `declared` is the shape for the
/// operators that state their own: inputs and reshapes.
pub(crate) fn output_shape(
    op: &Op,
    inputs: &[&TensorType],
    declared: &[usize],
) -> Result<Vec<usize>, &'static str> {
    let shapes: Vec<&[usize]> = inputs.iter().map(|ty| ty.shape.as_slice()).collect();
    match (op, shapes.as_slice()) {
        (Op::Input, []) => Ok(declared.to_vec()),
        (Op::Constant(constant), []) => Ok(constant.ty().shape.clone()),
        (Op::Linear, [[rows @ .., width], [outputs, columns]]) => {
            require(
                width == columns,
                "the input's last axis differs from the weight's",
            )?;
            Ok([rows, &[*outputs]].concat())
        }
        (Op::Conv2d { stride, padding }, &[&[n, h, w, channels], &[outputs, kh, kw, columns]]) => {
            let is_grouped = |groups| groups * columns == channels && outputs % groups == 0;
            let groups = channels.checked_div(columns).filter(|&groups| groups > 0);
            require(
                channels == columns || groups.is_some_and(is_grouped),
                "the input's channels are neither the weight's nor equal groups of them",
            )?;
            let h = windows(h, kh, stride[0], padding[0])?;
            let w = windows(w, kw, stride[1], padding[1])?;
            Ok(vec![n, h, w, outputs])
        }
        (Op::Pool { window, stride, .. }, &[&[n, h, w, channels]]) => {
            let h = windows(h, window[0], stride[0], 0)?;
            let w = windows(w, window[1], stride[1], 0)?;
            Ok(vec![n, h, w, channels])
        }
        (Op::Reduce { axes, .. }, [x]) => reduced(x, axes),
        (Op::MatMul, [[batch @ .., m, k], [other_batch @ .., other_k, n]]) => {
            require(k == other_k, "the inner axes differ")?;
            let grouped = match (batch.split_last(), other_batch.split_last()) {
                (Some((heads, outer)), Some((groups, other_outer))) => {
                    outer == other_outer && heads.checked_rem(*groups) == Some(0)
                }
                _ => batch == other_batch,
            };
            require(grouped, "the batch axes do not match")?;
            Ok([batch, &[*m, *n]].concat())
        }
        (Op::Binary(_), [a, b]) => broadcast(a, b),
        (Op::Unary(_) | Op::Convert, [x]) | (Op::Softmax, [x @ [_, ..]]) => Ok(x.to_vec()),
        (&Op::RmsNorm { epsilon }, &[x, weight]) => normalized(x, &[weight], epsilon),
        (&Op::LayerNorm { epsilon }, &[x, weight, bias]) => normalized(x, &[weight, bias], epsilon),
        (Op::Gather, [[_, width], indices]) => Ok([indices, &[*width][..]].concat()),
        (Op::Reshape, [_]) => {
            let count = TensorType::new(Element::F32, declared).element_count();
            require(
                count == inputs[0].element_count(),
                "the number of elements changes",
            )?;
            Ok(declared.to_vec())
        }
        (Op::Transpose { permutation }, [x]) => {
            let complete = (0..x.len()).all(|axis| permutation.contains(&axis));
            require(
                complete && permutation.len() == x.len(),
                "that is no permutation of the axes",
            )?;
            Ok(permutation.iter().map(|&axis| x[axis]).collect())
        }
        (&Op::Slice { axis, start, end }, [x]) => {
            require(
                x.get(axis).is_some_and(|&size| start <= end && end <= size),
                "the range is outside the input",
            )?;
            let mut shape = x.to_vec();
            shape[axis] = end - start;
            Ok(shape)
        }
        (&Op::Concat { axis }, [first, rest @ ..]) => concatenated(axis, first, rest),
        (Op::Pad { mode, widths }, [x]) => padded(x, *mode, widths),
        (&Op::Composite(composite), shapes) => composed(composite, shapes),
        (
            Op::Input
            | Op::Constant(_)
            | Op::Linear
            | Op::Conv2d { .. }
            | Op::Pool { .. }
            | Op::MatMul
            | Op::Binary(_)
            | Op::Unary(_)
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::Gather
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Reduce { .. }
            | Op::LayerNorm { .. }
            | Op::Pad { .. }
            | Op::Convert,
            _,
        ) => Err("the number of inputs or their ranks are wrong"),
    }
}

/// Checks that `op` can turn these input elements into `output`.
pub(crate) fn check_elements(
    op: &Op,
    inputs: &[&TensorType],
    output: Element,
) -> Result<(), &'static str> {
    if let Some(encoding) = output.encoding() {
        let codes = 0..1 << (8 * output.byte_size());
        require(
            encoding.scale.is_finite() && encoding.scale > 0.0,
            "the scale is not a positive number",
        )?;
        require(
            codes.contains(&encoding.zero_point),
            "the zero point is no valid code",
        )?;
    }
    let is_real = |element| matches!(element, Element::F32 | Element::U8(_) | Element::U16(_));
    let is_float = output == Element::F32;
    let is_like_output =
        |ty: &&TensorType| is_real(ty.element) && (ty.element == Element::F32) == is_float;
    match op {
        Op::Input => require(
            !matches!(output, Element::Weight(_)),
            "a weight must be a constant",
        ),
        Op::Constant(constant) => require(
            constant.ty().element == output,
            "the type differs from the data's",
        ),
        Op::Convert => require(
            is_real(inputs[0].element) && is_real(output),
            "indices and weights cannot be converted",
        ),
        Op::Composite(_) => require(
            is_real(output) && inputs.iter().all(|ty| is_real(ty.element)),
            "a composite takes neither indices nor weights",
        ),
        Op::Gather => {
            require(inputs[1].element == Element::I32, "the indices are not i32")?;
            require(
                is_real(output) && inputs[0].element == output,
                "the output's element differs from the table's",
            )
        }
        Op::Reshape
        | Op::Transpose { .. }
        | Op::Slice { .. }
        | Op::Concat { .. }
        | Op::Pad { .. }
        | Op::Reduce {
            kind: ReduceKind::Max | ReduceKind::Min,
            ..
        }
        | Op::Pool {
            kind: PoolKind::Max,
            ..
        } => require(
            !matches!(output, Element::Weight(_)) && inputs.iter().all(|ty| ty.element == output),
            "the inputs and the output must have one element type and encoding",
        ),
        Op::Linear | Op::Conv2d { .. } => {
            let weight_fits = match inputs[1].element {
                Element::F32 => is_float,
                Element::Weight(_) => true,
                _ => false,
            };
            require(
                weight_fits,
                "the weight must be quantized per channel or block, or all must be float",
            )?;
            require(
                is_real(output) && is_like_output(&inputs[0]),
                "float and quantized values are mixed",
            )
        }
        Op::Pool {
            kind: PoolKind::Average,
            ..
        }
        | Op::MatMul
        | Op::Binary(_)
        | Op::Unary(_)
        | Op::Softmax
        | Op::Reduce {
            kind: ReduceKind::Sum | ReduceKind::Mean,
            ..
        }
        | Op::LayerNorm { .. }
        | Op::RmsNorm { .. } => require(
            is_real(output) && inputs.iter().all(is_like_output),
            "float and quantized values are mixed",
        ),
    }
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), &'static str> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn windows(
    size: usize,
    window: usize,
    stride: usize,
    padding: usize,
) -> Result<usize, &'static str> {
    require(window > 0 && stride > 0, "the window or the stride is zero")?;
    require(padding < window, "the padding is as wide as the window")?;
    let padded = size.saturating_add(padding.saturating_mul(2));
    Ok(padded
        .checked_sub(window)
        .ok_or("the window is larger than the input")?
        / stride
        + 1)
}

fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>, &'static str> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require(
            *size == other || *size == 1 || other == 1,
            "the shapes do not broadcast",
        )?;
        if *size == 1 {
            *size = other;
        }
    }
    Ok(shape)
}

fn concatenated(
    axis: usize,
    first: &[usize],
    rest: &[&[usize]],
) -> Result<Vec<usize>, &'static str> {
    require(axis < first.len(), "there is no such axis")?;
    let mut shape = first.to_vec();
    for other in rest {
        let matches = other.len() == first.len()
            && (0..first.len()).all(|i| i == axis || other[i] == first[i]);
        require(matches, "the other axes differ")?;
        shape[axis] = shape[axis].saturating_add(other[axis]);
    }
    Ok(shape)
}

fn reduced(x: &[usize], axes: &[usize]) -> Result<Vec<usize>, &'static str> {
    require(
        axes.last().is_some_and(|&last| last < x.len()) && axes.is_sorted_by(|a, b| a < b),
        "the axes must be some of the input's, in rising order",
    )?;
    let mut shape = x.to_vec();
    for &axis in axes {
        require(x[axis] > 0, "an empty axis cannot be reduced")?;
        shape[axis] = 1;
    }
    Ok(shape)
}

fn normalized(
    x: &[usize],
    parameters: &[&[usize]],
    epsilon: f32,
) -> Result<Vec<usize>, &'static str> {
    require(
        (parameters.iter()).all(|shape| shape.len() == 1 && x.ends_with(shape)),
        "a norm's weight or bias must have one axis, as long as the input's last",
    )?;
    require(
        epsilon.is_finite() && epsilon >= 0.0,
        "epsilon is negative or not finite",
    )?;
    Ok(x.to_vec())
}

fn padded(x: &[usize], mode: PadMode, widths: &[[usize; 2]]) -> Result<Vec<usize>, &'static str> {
    require(widths.len() == x.len(), "each axis needs a pair of widths")?;
    let extended = |(&size, &[before, after]): (&usize, &[usize; 2])| {
        let widest = before.max(after);
        match mode {
            _ if widest == 0 => {}
            PadMode::Zero => {}
            PadMode::Edge => require(size > 0, "an empty axis has no edge")?,
            PadMode::Reflect => require(widest < size, "a reflection is as wide as its axis")?,
        }
        Ok(size.saturating_add(before).saturating_add(after))
    };
    x.iter().zip(widths).map(extended).collect()
}

fn composed(composite: Composite, inputs: &[&[usize]]) -> Result<Vec<usize>, &'static str> {
    let attributes = composite.attributes();
    require(
        (attributes.iter()).all(|&(_, value)| value.is_normal() && value > 0.0),
        "the composite's attribute is not a positive number",
    )?;
    match composite.body(inputs) {
        Ok(body) => Ok(body[body.outputs()[0]].ty.shape.clone()),
        Err(_) => Err("the number of inputs or their ranks are wrong"),
    }
}
