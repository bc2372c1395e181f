//! Each operator as its definition reads, in `f64` on `ndarray`.

use ndarray::{ArrayD, Axis, Dimension, IxDyn, Slice, concatenate, s};
use ptero_exir::{
    BinaryOp, Composite, Data, Node, Op, PadMode, PoolKind, ReduceKind, Tensor, UnaryOp,
    WeightCodes,
};

fn real(tensor: &Tensor) -> ArrayD<f64> {
    let decode = |code: f64| {
        let encoding = tensor.ty().element.encoding().unwrap();
        (code - f64::from(encoding.zero_point)) * f64::from(encoding.scale)
    };
    let count = tensor.ty().element_count() as usize;
    let element = |i: usize| match tensor.data() {
        Data::F32(values) => values[i].into(),
        Data::I32(values) => values[i].into(),
        Data::U8(codes) => decode(codes[i].into()),
        Data::U16(codes) => decode(codes[i].into()),
        Data::Weight(weight) => {
            let code = match &weight.codes {
                WeightCodes::I8(codes) => f64::from(codes[i]),
                WeightCodes::I16(codes) => f64::from(codes[i]),
            };
            let multiplier = weight
                .block_multipliers
                .get(i * weight.block_multipliers.len() / count);
            let scale = weight.channel_scales[i * weight.channel_scales.len() / count];
            code * f64::from(*multiplier.unwrap_or(&1)) * f64::from(scale)
        }
    };
    ArrayD::from_shape_vec(tensor.shape(), (0..count).map(element).collect()).unwrap()
}

fn apply(node: &Node, inputs: &[ArrayD<f64>]) -> ArrayD<f64> {
    let (x, shape) = (&inputs[0], node.ty.shape.as_slice());
    let each = |value: &dyn Fn(&[usize]) -> f64| {
        ArrayD::from_shape_fn(shape, |index: IxDyn| value(index.slice()))
    };
    let at =
        |array: &ArrayD<f64>, front: &[usize], back: &[usize]| array[&[front, back].concat()[..]];
    let (last, width) = (
        shape.len().saturating_sub(1),
        x.shape().last().copied().unwrap_or(1),
    );
    let along_row = |term: &dyn Fn(usize) -> f64| (0..width).map(term).sum::<f64>();
    let sum_rows = |values: ArrayD<f64>| values.sum_axis(Axis(last)).insert_axis(Axis(last));
    match &node.op {
        Op::Input | Op::Constant(_) => unreachable!("it has no inputs"),
        Op::Linear => each(&|i| along_row(&|k| at(x, &i[..last], &[k]) * inputs[1][[i[last], k]])),
        Op::MatMul => each(&|i| {
            let mut group = i[..last - 1].to_vec();
            if let Some(head) = group.last_mut() {
                *head /= shape[last - 2] / inputs[1].shape()[last - 2];
            }
            along_row(&|k| at(x, &i[..last], &[k]) * at(&inputs[1], &group, &[k, i[last]]))
        }),
        Op::Conv2d { stride, padding } => each(&|i| {
            let filter = inputs[1].index_axis(Axis(0), i[3]);
            let group_inputs = filter.shape()[2];
            let group = i[3] * width.checked_div(group_inputs).unwrap_or(1) / shape[3];
            let taps = filter.indexed_iter().filter_map(|(tap, weight)| {
                let source = |axis: usize| {
                    (i[axis + 1] * stride[axis] + tap[axis]).checked_sub(padding[axis])
                };
                Some(
                    weight
                        * x.get([i[0], source(0)?, source(1)?, group * group_inputs + tap[2]])?,
                )
            });
            taps.sum()
        }),
        Op::Pool {
            kind,
            window,
            stride,
        } => each(&|i| {
            let (top, left) = (i[1] * stride[0], i[2] * stride[1]);
            let values = x.slice(s![i[0], top..top + window[0], left..left + window[1], i[3]]);
            match kind {
                PoolKind::Max => values.fold(f64::MIN, |a, &b| a.max(b)),
                PoolKind::Average => values.mean().unwrap(),
            }
        }),
        Op::Reduce { kind, axes } => axes.iter().fold(x.clone(), |values, &axis| {
            let reduced = values.map_axis(Axis(axis), |lane| match kind {
                ReduceKind::Sum => lane.sum(),
                ReduceKind::Mean => lane.mean().unwrap(),
                ReduceKind::Max => lane.fold(f64::MIN, |a, &b| a.max(b)),
                ReduceKind::Min => lane.fold(f64::MAX, |a, &b| a.min(b)),
            });
            reduced.insert_axis(Axis(axis))
        }),
        Op::Pad { mode, widths } => each(&|i| {
            let source = |axis: usize| {
                let at = i[axis] as isize - widths[axis][0] as isize;
                let last = x.shape()[axis] as isize - 1;
                let at = match mode {
                    PadMode::Zero => at,
                    PadMode::Edge => at.clamp(0, last),
                    PadMode::Reflect => at.abs().min(2 * last - at),
                };
                usize::try_from(at).ok()
            };
            let index: Option<Vec<usize>> = (0..i.len()).map(source).collect();
            index
                .and_then(|index| x.get(&index[..]).copied())
                .unwrap_or(0.0)
        }),
        Op::LayerNorm { epsilon } => {
            let centred = x - sum_rows(x.clone()) / width as f64;
            let variance = sum_rows(&centred * &centred) / width as f64;
            centred / (variance + f64::from(*epsilon)).sqrt() * &inputs[1] + &inputs[2]
        }
        Op::Composite(Composite::Gelu) => x.mapv(|x| x * normal_distribution(x)),
        Op::Composite(Composite::GeluTanh) => x.mapv(|x| {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            x * (1.0 + inner.tanh()) / 2.0
        }),
        &Op::Composite(Composite::SoftCap { cap }) => {
            x.mapv(|x| f64::from(cap) * (x / f64::from(cap)).tanh())
        }
        &Op::Composite(Composite::L2Norm { epsilon }) => {
            x / (sum_rows(x * x) + f64::from(epsilon)).sqrt()
        }
        Op::Binary(BinaryOp::Div) => x / &inputs[1],
        Op::Unary(UnaryOp::Exp) => x.exp(),
        Op::Unary(UnaryOp::Log) => x.ln(),
        Op::Unary(UnaryOp::Sqrt) => x.sqrt(),
        Op::Unary(UnaryOp::Rsqrt) => x.powf(-0.5),
        Op::Unary(UnaryOp::Sin) => x.sin(),
        Op::Unary(UnaryOp::Cos) => x.cos(),
        Op::Unary(UnaryOp::Abs) => x.abs(),
        Op::Unary(UnaryOp::Sign) => x.mapv(|x| if x == 0.0 { 0.0 } else { x.signum() }),
        Op::Unary(UnaryOp::Floor) => x.floor(),
        &Op::Composite(Composite::Clip { top }) => x.clamp(0.0, top.into()),
        Op::Composite(Composite::HardSwish) => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Op::Binary(BinaryOp::Add) => x + &inputs[1],
        Op::Binary(BinaryOp::Sub) => x - &inputs[1],
        Op::Binary(BinaryOp::Mul) => x * &inputs[1],
        Op::Unary(UnaryOp::Sigmoid) => x.mapv(|x| 1.0 / (1.0 + (-x).exp())),
        Op::Unary(UnaryOp::Relu) => x.mapv(|x| x.max(0.0)),
        Op::Softmax => x.exp() / sum_rows(x.exp()),
        Op::RmsNorm { epsilon } => {
            x / (sum_rows(x * x) / width as f64 + f64::from(*epsilon)).sqrt() * &inputs[1]
        }
        Op::Gather => each(&|i| x[[inputs[1][&i[..last]] as usize, i[last]]]),
        Op::Reshape => x.to_shape(shape).unwrap().into_owned(),
        Op::Transpose { permutation } => x.clone().permuted_axes(permutation.as_slice()),
        &Op::Slice { axis, start, end } => {
            x.slice_axis(Axis(axis), Slice::from(start..end)).to_owned()
        }
        Op::Concat { axis } => concatenate(
            Axis(*axis),
            &inputs.iter().map(|part| part.view()).collect::<Vec<_>>(),
        )
        .unwrap(),
        Op::Convert => x.clone(),
    }
}

/// The density's integral, by Simpson's rule.
fn normal_distribution(x: f64) -> f64 {
    const STEPS: u32 = 100;
    if x.abs() > 9.0 {
        return f64::from(x > 0.0);
    }
    let step = x / f64::from(STEPS);
    let density = |at: f64| (-(at * step).powi(2) / 2.0).exp();
    let slice = |i: f64| (density(i) + 4.0 * density(i + 0.5) + density(i + 1.0)) / 6.0;
    let area: f64 = (0..STEPS).map(f64::from).map(slice).sum();
    0.5 + area * step / std::f64::consts::TAU.sqrt()
}

/// Checks that `actual` is the exact result but for `f32` error, and if quantized, the nearest code.
pub fn assert_matches(node: &Node, inputs: &[&Tensor], actual: &Tensor) {
    assert_within(1e-5, node, inputs, actual);
}

/// The same, with the `f32` error as a `share` of the largest result, or of 1.
pub fn assert_within(share: f64, node: &Node, inputs: &[&Tensor], actual: &Tensor) {
    assert_eq!(actual.ty(), &node.ty);
    let mut expected = apply(
        node,
        &inputs.iter().map(|input| real(input)).collect::<Vec<_>>(),
    );
    assert_eq!(expected.shape(), actual.shape());
    let mut tolerance = share * expected.fold(1.0, |largest, x| x.abs().max(largest));
    if let Some(encoding) = node.ty.element.encoding() {
        let (scale, zero) = (f64::from(encoding.scale), f64::from(encoding.zero_point));
        let max_code = 256_f64.powi(node.ty.element.byte_size() as i32) - 1.0;
        expected.mapv_inplace(|x| x.clamp(-zero * scale, (max_code - zero) * scale));
        tolerance += scale / 2.0;
    }
    let tolerance = if node.op.moves_data() {
        1e-12
    } else {
        tolerance
    };
    for (actual, expected) in real(actual).iter().zip(&expected) {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{node:?}: {actual} should be {expected}"
        );
    }
}
