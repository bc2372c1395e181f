//! Each operator, on random shapes and encodings.

use ptero_backend_cpu::Isa;
use ptero_exir::{
    BinaryOp, Element, Lattice, NodeId, Op, PadMode, PoolKind, ReduceKind, Tensor, TensorType,
    UnaryOp, WeightFormat,
};
use rand::Rng;
use rand::seq::SliceRandom;

use crate::sketch::{Sketch, spanning};
use crate::twin::{Twin, backend, check};

fn for_seeds(seeds: u64, build: impl Fn(&mut Sketch) -> Vec<NodeId>) {
    for seed in 0..seeds {
        let mut sketch = Sketch::new(seed);
        let outputs = build(&mut sketch);
        check(&sketch.finish(&outputs), &format!("seed {seed}"));
    }
}

/// Checks one node, whose output has 8 or 16 bits.
fn for_operator(seeds: u64, build: impl Fn(&mut Sketch) -> (Op, Vec<NodeId>)) {
    for_seeds(seeds, |s| {
        let ((op, inputs), bits) = (build(s), s.bits());
        vec![s.apply(op, &inputs, bits)]
    });
}

/// A format for weights whose last axis is `width`.
fn format(s: &mut Sketch, width: usize) -> WeightFormat {
    let sizes: Vec<usize> = (2..=width).filter(|&n| width.is_multiple_of(n)).collect();
    match s.pick(&[0, 0, 4, 8, 16]) {
        0 if !sizes.is_empty() => WeightFormat::Block {
            size: s.pick(&sizes),
        },
        bits => WeightFormat::PerChannel { bits: bits.max(4) },
    }
}

/// One to four axes, and now and then enough elements for several threads.
fn shape(s: &mut Sketch) -> Vec<usize> {
    let mut shape: Vec<usize> = (1..s.up_to(4)).map(|_| s.up_to(5)).collect();
    let most = s.pick(&[3, 70, 70, 3000]);
    shape.push(s.up_to(most));
    shape
}

#[test]
fn linear() {
    for_seeds(120, |s| {
        let (any, rows) = (s.up_to(100), s.up_to(40));
        let width = s.pick(&[any, 32, 64, 96, 128, 576]);
        let rows = s.pick(&[1, 1, 2, rows, rows]);
        let x = s.any_input(&[1, rows, width]);
        let project = |s: &mut Sketch| {
            let (channels, format, bits) = (s.up_to(150), format(s, width), s.bits());
            s.linear(x, channels, format, bits)
        };
        (0..s.up_to(4)).map(|_| project(s)).collect()
    });
}

#[test]
fn linear_on_lattices() {
    for_seeds(60, |s| {
        let (width, rows) = (32 * s.up_to(20), s.up_to(40));
        let rows = s.pick(&[1, 1, 1, 2, rows]);
        let x = s.any_input(&[1, rows, width]);
        let project = |s: &mut Sketch| {
            let [lattice, other] = [
                WeightFormat::Lattice(s.pick(&Lattice::ALL)),
                format(s, width),
            ];
            let (channels, format, bits) =
                (s.up_to(70), s.pick(&[lattice, lattice, other]), s.bits());
            s.linear(x, channels, format, bits)
        };
        (0..s.up_to(4)).map(|_| project(s)).collect()
    });
}

#[test]
fn convolution() {
    for_operator(40, |s| {
        let (window, channels) = ([s.up_to(3), s.up_to(3)], s.up_to(16));
        let image = [s.up_to(2), 2 + s.up_to(9), 2 + s.up_to(9), channels];
        let weight = [s.up_to(40), window[0], window[1], channels];
        let op = Op::Conv2d {
            stride: [s.up_to(3), s.up_to(3)],
            padding: window.map(|size| s.up_to(size) - 1),
        };
        let format = Element::Weight(format(s, channels));
        (op, vec![s.any_input(&image), s.constant(format, &weight)])
    });
}

#[test]
fn grouped_and_depthwise_convolution() {
    for_operator(80, |s| {
        let window = [s.up_to(3), s.up_to(4)];
        let groups = 1 + s.up_to(20);
        let group_inputs = s.pick(&[1, 1, 1, 2, 3, 8, 16]);
        let group_outputs = s.pick(&[1, 1, 2, 5]);
        let image = [
            s.up_to(2),
            2 + s.up_to(9),
            3 + s.up_to(20),
            groups * group_inputs,
        ];
        let weight = [groups * group_outputs, window[0], window[1], group_inputs];
        let op = Op::Conv2d {
            stride: [s.up_to(2), s.up_to(2)],
            padding: window.map(|size| s.up_to(size) - 1),
        };
        let format = Element::Weight(format(s, group_inputs));
        (op, vec![s.any_input(&image), s.constant(format, &weight)])
    });
}

#[test]
fn reductions() {
    for_seeds(40, |s| {
        let shape = shape(s);
        let surely = s.up_to(shape.len()) - 1;
        let axes: Vec<usize> = (0..shape.len())
            .filter(|&it| it == surely || s.rng.random())
            .collect();
        let reduce = |kind| Op::Reduce {
            kind,
            axes: axes.clone(),
        };
        let x = s.any_input(&shape);
        let bits = s.bits();
        vec![
            s.apply(reduce(ReduceKind::Sum), &[x], bits),
            s.apply(reduce(ReduceKind::Mean), &[x], bits),
            s.moved(reduce(ReduceKind::Max), &[x]),
            s.moved(reduce(ReduceKind::Min), &[x]),
        ]
    });
}

#[test]
fn padding() {
    for_seeds(60, |s| {
        let mut shape = shape(s);
        let mode = s.pick(&[PadMode::Zero, PadMode::Edge, PadMode::Reflect]);
        if mode == PadMode::Zero {
            let axis = s.up_to(shape.len()) - 1;
            shape[axis] -= 1;
        }
        let most = |size: usize| {
            if mode == PadMode::Reflect {
                size.min(4)
            } else {
                4
            }
        };
        let pair = |&size: &usize| [(); 2].map(|()| s.up_to(most(size)) - 1);
        let widths = shape.iter().map(pair).collect();
        let codes = s.any_codes();
        let element = s.pick(&[codes, codes, Element::F32, Element::I32]);
        let x = s.input(element, &shape);
        vec![s.moved(Op::Pad { mode, widths }, &[x])]
    });
}

#[test]
fn division_with_broadcasting() {
    for_operator(40, |s| {
        let shape = shape(s);
        let dividend = s.any_input(&shape);
        let ty = TensorType::new(
            spanning(s.bits(), -3.0, 4.0),
            &shape[s.up_to(shape.len()) - 1..],
        );
        let reals = s.tensor(Element::F32, &ty.shape).into_real().into_iter();
        let reals = reals.map(|it| it + 0.1 * it.signum()).collect();
        let divisor = s.given(Tensor::from_real(ty, reals).unwrap());
        (Op::Binary(BinaryOp::Div), vec![dividend, divisor])
    });
}

#[test]
fn division_by_zero_saturates() {
    for bits in [8, 16] {
        let codes = spanning(bits, -1.0, 1.0);
        let tensor =
            |reals: [f32; 3]| Tensor::from_real(TensorType::new(codes, [3]), reals.into()).unwrap();
        let mut s = Sketch::new(0);
        let operands = [[0.5, -0.5, 0.0], [0.0; 3]].map(|reals| s.given(tensor(reals)));
        let quotient = s.apply_as(Op::Binary(BinaryOp::Div), &operands, codes);
        let case = s.finish(&[quotient]);
        for isa in Isa::available() {
            let outputs = Twin::new(&case.graph).run(&backend(isa, 1), &case.inputs);
            assert_eq!(outputs[0], tensor([9.0, -9.0, 9.0]));
        }
    }
}

#[test]
fn exponential() {
    for_operator(10, |s| {
        let shape = shape(s);
        (Op::Unary(UnaryOp::Exp), vec![s.any_input(&shape)])
    });
}

#[test]
fn other_functions_of_one_element() {
    for op in [UnaryOp::Abs, UnaryOp::Sin, UnaryOp::Cos, UnaryOp::Sign] {
        for_operator(2, |s| {
            let shape = shape(s);
            (Op::Unary(op), vec![s.any_input(&shape)])
        });
    }
}

#[test]
fn layer_norm() {
    for_operator(40, |s| {
        let shape = shape(s);
        let [weight, bias] = [(); 2].map(|()| {
            let element = s.any_codes();
            s.constant(element, &shape[shape.len() - 1..])
        });
        let epsilon = s.pick(&[1e-12, 1e-5, 0.3]);
        (
            Op::LayerNorm { epsilon },
            vec![s.any_input(&shape), weight, bias],
        )
    });
}

#[test]
fn pooling() {
    for_seeds(20, |s| {
        let image = [s.up_to(2), 2 + s.up_to(20), 2 + s.up_to(20), s.up_to(40)];
        let (window, stride) = ([s.up_to(3), s.up_to(3)], [s.up_to(3), s.up_to(3)]);
        let pool = |kind| Op::Pool {
            kind,
            window,
            stride,
        };
        let (x, bits) = (s.any_input(&image), s.bits());
        let average = s.apply(pool(PoolKind::Average), &[x], bits);
        vec![average, s.moved(pool(PoolKind::Max), &[x])]
    });
}

#[test]
fn matmul() {
    for_operator(60, |s| {
        let (batch, groups, heads) = (s.up_to(2), s.up_to(3), s.up_to(3));
        let (rows, depth, columns) = (s.up_to(20), s.up_to(90), s.up_to(150));
        let skip = s.pick(&[0, 0, 1, 2]);
        let a = s.any_input(&[batch, groups * heads, rows, depth][skip..]);
        let b = s.any_input(&[batch, groups, depth, columns][skip..]);
        let bits = s.bits();
        let centered = s.centered(b, bits);
        (Op::MatMul, vec![a, s.pick(&[b, centered])])
    });
}

#[test]
fn add_subtract_and_multiply_with_broadcasting() {
    for_operator(90, |s| {
        let shape = shape(s);
        let mut operand = || {
            let skip = s.up_to(shape.len()) - 1;
            let sizes = shape[s.pick(&[0, skip])..].iter();
            let sizes: Vec<_> = sizes.map(|&size| s.pick(&[1, size, size])).collect();
            s.any_input(&sizes)
        };
        let inputs = vec![operand(), operand()];
        let op = s.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul]);
        (Op::Binary(op), inputs)
    });
}

#[test]
fn sigmoid_relu_and_softmax() {
    for_operator(60, |s| {
        let (shape, bits, range) = (shape(s), s.bits(), s.pick(&[1.0, 10.0, 300.0]));
        let x = s.input(spanning(bits, -range, 0.7 * range), &shape);
        let ops = [UnaryOp::Sigmoid, UnaryOp::Relu].map(Op::Unary);
        let op = ops.get(s.up_to(3) - 1).cloned().unwrap_or(Op::Softmax);
        (op, vec![x])
    });
}

#[test]
fn rms_norm() {
    for_operator(30, |s| {
        let (shape, element) = (shape(s), s.any_codes());
        let weight = s.constant(element, &shape[shape.len() - 1..]);
        let epsilon = s.pick(&[1e-6, 0.3]);
        (Op::RmsNorm { epsilon }, vec![s.any_input(&shape), weight])
    });
}

#[test]
fn conversions_round_and_saturate() {
    for_seeds(30, |s| {
        let shape = shape(s);
        let mut x = s.input(Element::F32, &shape);
        for element in [s.any_codes(), s.any_codes(), Element::F32] {
            x = s.apply_as(Op::Convert, &[x], element);
        }
        vec![x]
    });
}

#[test]
fn data_movement() {
    for_seeds(60, |s| {
        let (mut shape, element) = (shape(s), s.any_codes());
        let x = s.input(element, &shape);
        let axis = s.up_to(shape.len()) - 1;
        let end = s.up_to(shape[axis]);
        let start = s.rng.random_range(0..=end);
        let slice = s.moved(Op::Slice { axis, start, end }, &[x]);
        shape[axis] = s.up_to(4) - 1;
        let other = s.input(element, &shape);
        let joined = s.moved(Op::Concat { axis }, &[other, x, slice]);
        let mut permutation: Vec<usize> = (0..shape.len()).collect();
        permutation.shuffle(&mut s.rng);
        let turned = s.transpose(joined, &permutation);
        let len = s.ty(turned).element_count() as usize;
        vec![s.reshape(turned, &[len])]
    });
}

#[test]
fn gather() {
    for_seeds(10, |s| {
        let (element, table, indices) = (s.any_codes(), [10, s.up_to(70)], [2, s.up_to(9)]);
        let inputs = [s.constant(element, &table), s.input(Element::I32, &indices)];
        vec![s.moved(Op::Gather, &inputs)]
    });
}
