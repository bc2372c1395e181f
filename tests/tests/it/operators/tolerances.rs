//! Each operator on the twin against the emulator. `docs/qnn.md` lists the same tolerances.

use ptero_exir::{BinaryOp, Element, NodeId, Op, PoolKind, UnaryOp, WeightFormat};
use ptero_tests::graphs::Codes::{U8, U16};
use ptero_tests::graphs::{Codes, Net};

use super::{CHIPS, Gap, compiler, on_twin, options, run_on};

const INT4: Option<WeightFormat> = Some(WeightFormat::PerChannel { bits: 4 });
const INT8: Option<WeightFormat> = Some(WeightFormat::PerChannel { bits: 8 });
const INT16: Option<WeightFormat> = Some(WeightFormat::PerChannel { bits: 16 });
const ROWS: &[usize] = &[1, 8, 256];
const IMAGE: &[usize] = &[1, 9, 12, 8];

/// `tolerances` are in output codes, for each of [`CHIPS`]. v68 is left out where it lacks the operator.
#[track_caller]
fn agree(tolerances: &[impl Copy + Into<f64>], build: impl Fn(&mut Net) -> NodeId) {
    let mut net = Net::new("forward");
    let output = build(&mut net);
    let case = net.finish(&[output]);
    let twin = on_twin(&case);
    for (soc, &tolerance) in CHIPS.iter().zip(tolerances) {
        let gap = Gap::between(&run_on(&compiler(options(soc)), &case)[0], &twin[0]);
        assert!(
            f64::from(gap.largest) <= tolerance.into(),
            "{soc}: {gap:?}\n{}",
            case.graph
        );
    }
}

fn linear_of(
    format: Option<WeightFormat>,
    codes: Codes,
    input_bound: f32,
) -> impl Fn(&mut Net) -> NodeId {
    move |net| {
        let x = net.input(ROWS, 1.0, codes.within(input_bound));
        net.linear(x, 96, format, codes.within(4.0))
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn linear() {
    for format in [INT4, INT8] {
        agree(&[1, 16], linear_of(format, U16, 4.0));
        agree(&[1, 1], linear_of(format, U8, 4.0));
    }
    for size in [16, 32, 128] {
        agree(
            &[1],
            linear_of(Some(WeightFormat::Block { size }), U16, 4.0),
        );
    }
    agree(&[1], linear_of(INT16, U16, 4.0));
}

/// Qualcomm's library crashes on the first six counts, unless it is given smaller blocks.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn linear_with_any_count_of_large_blocks() {
    for blocks in [7, 8, 9, 13, 14, 19, 20, 24] {
        agree(&[1], |net| {
            let x = net.input(&[1, 8, 128 * blocks], 1.0, U16.within(4.0));
            net.linear(
                x,
                128,
                Some(WeightFormat::Block { size: 128 }),
                U16.within(4.0),
            )
        });
    }
}

/// The accumulator's low byte, which the NPU drops, is worth 30 output codes here.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn linear_with_a_coarse_input() {
    agree(&[1, 48], linear_of(INT4, U16, 30.0));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn conv2d() {
    let convolution = |codes: Codes, stride, padding| {
        move |net: &mut Net| {
            let x = net.input(IMAGE, 1.0, codes.within(4.0));
            let weight = net.weight(&[16, 3, 2, 8], INT8);
            net.op(
                Op::Conv2d { stride, padding },
                &[x, weight],
                codes.within(4.0),
            )
        }
    };
    agree(&[1, 16], convolution(U16, [1, 1], [1, 0]));
    agree(&[1, 1], convolution(U8, [2, 2], [0, 1]));
}

fn scores(queries: Codes, keys: Codes) -> impl Fn(&mut Net) -> NodeId {
    move |net| {
        let a = net.input(&[1, 6, 8, 64], 1.0, queries.within(4.0));
        let b = net.input(&[1, 2, 64, 96], 1.0, keys.symmetric(4.0));
        net.op(Op::MatMul, &[a, b], queries.within(32.0))
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn matmul() {
    agree(&[1, 32], scores(U16, U8));
    agree(&[1, 1], scores(U8, U8));
    agree(&[2], scores(U16, U16));
    agree(&[1, 32], |net| {
        let shape = [1, 4, 1, 256];
        let small = net.noise(&shape, 0.005).into_iter().map(f32::abs).collect();
        let probabilities = net.input_of(&shape, small, U16.probability());
        let values = net.input(&[1, 2, 256, 64], 1.0, U8.symmetric(4.0));
        net.op(Op::MatMul, &[probabilities, values], U16.within(0.3))
    });
}

fn binary(op: BinaryOp) {
    for (codes, deviation, other) in [(U16, 1.0, ROWS), (U16, 300.0, &[256]), (U8, 1.0, &[8, 1])] {
        agree(&[1, 1], |net| {
            let a = net.input(ROWS, deviation, codes.within(4.0 * deviation));
            let b = net.input(other, 1.0, codes.within(5.0));
            net.binary(op, a, b, codes.within(4.5 * deviation))
        });
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn add() {
    binary(BinaryOp::Add);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn sub() {
    binary(BinaryOp::Sub);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn mul() {
    binary(BinaryOp::Mul);
}

fn unary(
    op: Op,
    shape: &[usize],
    deviation: f32,
    codes: Codes,
    output: Element,
) -> impl Fn(&mut Net) -> NodeId {
    move |net| {
        let x = net.input(shape, deviation, codes.within(4.0 * deviation));
        net.op(op.clone(), &[x], output)
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn sigmoid() {
    let op = Op::Unary(UnaryOp::Sigmoid);
    for deviation in [1.0, 10.0] {
        agree(
            &[4, 4],
            unary(op.clone(), ROWS, deviation, U16, U16.probability()),
        );
    }
    agree(&[1, 1], unary(op, ROWS, 2.0, U8, U8.probability()));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn relu() {
    for codes in [U16, U8] {
        agree(
            &[1, 1],
            unary(
                Op::Unary(UnaryOp::Relu),
                ROWS,
                1.0,
                codes,
                codes.between(0.0, 3.0),
            ),
        );
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn softmax() {
    for deviation in [1.0, 4.0, 30.0] {
        agree(
            &[16, 16],
            unary(Op::Softmax, ROWS, deviation, U16, U16.probability()),
        );
    }
    agree(&[1, 1], unary(Op::Softmax, ROWS, 4.0, U8, U8.probability()));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn rms_norm() {
    for (codes, shape, deviation, bound) in [
        (U16, ROWS, 1.0, 4.0),
        (U16, ROWS, 1.0, 4000.0),
        (U16, &[1, 8, 4, 64], 0.002, 0.01),
        (U8, ROWS, 1.0, 4.0),
    ] {
        agree(&[1, 1], |net| {
            let x = net.input(shape, deviation, codes.within(bound));
            let gain = net.constant(&shape[shape.len() - 1..], 1.0, codes.within(4.0));
            net.op(Op::RmsNorm { epsilon: 1e-5 }, &[x, gain], codes.within(8.0))
        });
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn convert() {
    agree(
        &[1, 1],
        unary(Op::Convert, ROWS, 1.0, U16, U8.symmetric(3.0)),
    );
    agree(
        &[1, 1],
        unary(Op::Convert, ROWS, 1.0, U16, U16.symmetric(3.0)),
    );
    agree(&[1, 1], unary(Op::Convert, ROWS, 1.0, U8, U16.within(50.0)));
    agree(
        &[1, 1],
        unary(Op::Convert, ROWS, 1.0, Codes::F32, U16.within(4.0)),
    );
    // A float result is compared as a value, and this is a hundredth of the input's step.
    agree(
        &[1e-6_f32; 2],
        unary(Op::Convert, ROWS, 1.0, U16, Element::F32),
    );
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn pool() {
    for codes in [U16, U8] {
        let pool = |kind| {
            let op = Op::Pool {
                kind,
                window: [3, 2],
                stride: [2, 2],
            };
            unary(op, IMAGE, 1.0, codes, codes.within(4.0))
        };
        agree(&[0, 0], pool(PoolKind::Max));
        agree(&[1, 1], pool(PoolKind::Average));
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn gather() {
    for codes in [U16, U8] {
        agree(&[0, 0], |net| {
            let table = net.constant(&[300, 40], 1.0, codes.within(4.0));
            let rows = net.indices(&[1, 16], 300);
            net.moved(Op::Gather, &[table, rows])
        });
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn reshape_transpose_slice_and_concat() {
    for codes in [U16, U8] {
        agree(&[0, 0], |net| {
            let x = net.input(ROWS, 1.0, codes.within(4.0));
            let x = net.reshape(x, &[1, 8, 4, 64]);
            let x = net.transpose(x, &[0, 2, 3, 1]);
            let part = net.moved(
                Op::Slice {
                    axis: 2,
                    start: 5,
                    end: 40,
                },
                &[x],
            );
            net.moved(Op::Concat { axis: 2 }, &[part, x])
        });
    }
}
