//! Each operator on the twin against the emulator. `docs/qnn.md` lists the same tolerances.

use ptero_exir::{
    BinaryOp, Element, NodeId, Op, PadMode, PoolKind, ReduceKind, UnaryOp, WeightFormat, execute,
};
use ptero_tests::graphs::Codes::{F32, U8, U16};
use ptero_tests::graphs::{Codes, Net};

use super::{CHIPS, Gap, bytes, compiler, numbers, on_twin, options, run_on};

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

/// On 16-bit codes, the twin is nearly as far from the exact result as the emulator, or farther.
#[track_caller]
fn loses_as_much(build: impl Fn(&mut Net) -> NodeId) {
    let mut net = Net::new("forward");
    let output = build(&mut net);
    let case = net.finish(&[output]);
    let exact = numbers(
        bytes(&execute(&case.graph, case.inputs.clone()).unwrap()[0]),
        2,
    );
    let twin = Gap::between(&on_twin(&case)[0], &exact);
    let npu = Gap::between(&run_on(&compiler(options(CHIPS[0])), &case)[0], &exact);
    assert!(
        twin.rms >= 0.75 * npu.rms,
        "{twin:?} against {npu:?}\n{}",
        case.graph
    );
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

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn grouped_and_depthwise_conv2d() {
    let convolution = |codes: Codes, format, channels, weight: [usize; 4], stride| {
        move |net: &mut Net| {
            let x = net.input(&[1, 9, 12, channels], 1.0, codes.within(4.0));
            let op = Op::Conv2d {
                stride: [stride; 2],
                padding: [weight[1] / 2, weight[2] / 2],
            };
            let weight = net.weight(&weight, format);
            net.op(op, &[x, weight], codes.within(5.0))
        }
    };
    for (channels, weight) in [
        (16, [32, 3, 3, 8]),
        (32, [32, 3, 3, 1]),
        (64, [64, 1, 4, 1]),
    ] {
        agree(&[1, 16], convolution(U16, INT8, channels, weight, 1));
        agree(&[1, 48], convolution(U16, INT4, channels, weight, 1));
        agree(&[4], convolution(U16, INT16, channels, weight, 1));
        agree(&[1, 1], convolution(U8, INT8, channels, weight, 1));
    }
    // With a stride or a multiplier, the NPU keeps the sum's low byte, which the twin drops.
    for (channels, stride) in [(40, 2), (20, 1)] {
        agree(
            &[4, 16],
            convolution(U16, INT8, channels, [40, 3, 3, 1], stride),
        );
        agree(
            &[48, 48],
            convolution(U16, INT4, channels, [40, 3, 3, 1], stride),
        );
        agree(
            &[1, 1],
            convolution(U8, INT8, channels, [40, 3, 3, 1], stride),
        );
    }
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

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn div() {
    let division = |codes: Codes, shape: &'static [usize]| {
        move |net: &mut Net| {
            let a = net.input(ROWS, 1.0, codes.within(4.0));
            let divisors = net
                .noise(shape, 1.0)
                .into_iter()
                .map(|it| it + 0.5 * it.signum());
            let b = net.input_of(shape, divisors.collect(), codes.within(4.0));
            net.binary(BinaryOp::Div, a, b, codes.within(6.0))
        }
    };
    for shape in [ROWS, &[8, 1]] {
        agree(&[32, 32], division(U16, shape));
        agree(&[1, 1], division(U8, shape));
    }
    loses_as_much(division(U16, ROWS));
    for codes in [U16, U8] {
        agree(&[0, 0], |net| {
            let a = net.input_of(&[3], vec![1.0, -1.0, 0.0], codes.within(4.0));
            let b = net.input_of(&[3], vec![0.0; 3], codes.within(4.0));
            net.binary(BinaryOp::Div, a, b, codes.within(4.0))
        });
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn exp() {
    for (low, high) in [(-12.0, 0.0), (-2.0, 2.0), (-8.0, 8.0)] {
        let exponential = |codes: Codes| {
            move |net: &mut Net| {
                let ramp = (0..2048).map(|step| low + (high - low) * step as f32 / 2048.0);
                let x = net.input_of(ROWS, ramp.collect(), codes.between(low, high));
                net.op(
                    Op::Unary(UnaryOp::Exp),
                    &[x],
                    codes.between(0.0, high.exp()),
                )
            }
        };
        agree(&[20, 20], exponential(U16));
        agree(&[1, 1], exponential(U8));
        loses_as_much(exponential(U16));
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn layer_norm() {
    let norm = |codes: Codes, weights: Codes, shape: &'static [usize]| {
        move |net: &mut Net| {
            let x = net.input(shape, 1.0, codes.within(40.0));
            let weight = net.constant(&shape[shape.len() - 1..], 1.0, weights.symmetric(4.0));
            let bias = net.constant(&shape[shape.len() - 1..], 1.0, codes.within(4.0));
            net.op(
                Op::LayerNorm { epsilon: 1e-5 },
                &[x, weight, bias],
                codes.within(12.0),
            )
        }
    };
    for shape in [ROWS, &[1, 16, 4, 32], &[3, 770]] {
        agree(&[1], norm(U16, U16, shape));
        agree(&[1, 1], norm(U16, U8, shape));
        agree(&[1, 1], norm(U8, U8, shape));
    }
    loses_as_much(norm(U16, U16, ROWS));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn reduce() {
    let reduction = |kind, axes: &[usize], codes: Codes, bound| {
        let op = Op::Reduce {
            kind,
            axes: axes.to_vec(),
        };
        unary(op, IMAGE, 1.0, codes, codes.within(bound))
    };
    for axes in [&[3][..], &[1, 2], &[1, 3]] {
        for codes in [U16, U8] {
            agree(&[1, 1], reduction(ReduceKind::Sum, axes, codes, 30.0));
            agree(&[1, 1], reduction(ReduceKind::Mean, axes, codes, 1.5));
            agree(&[0, 0], reduction(ReduceKind::Max, axes, codes, 4.0));
            agree(&[0, 0], reduction(ReduceKind::Min, axes, codes, 4.0));
        }
    }
    loses_as_much(reduction(ReduceKind::Sum, &[3], U16, 30.0));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn pad() {
    // A float result is compared as a value, which fp16 rounds.
    for (codes, tolerance) in [(U16, 0.0), (U8, 0.0), (F32, 0.002)] {
        for mode in [PadMode::Zero, PadMode::Edge, PadMode::Reflect] {
            for widths in [
                [[0, 0], [1, 2], [3, 1], [0, 0]],
                [[0, 0], [0, 0], [0, 5], [2, 3]],
            ] {
                let op = Op::Pad {
                    mode,
                    widths: widths.into(),
                };
                agree(
                    &[tolerance; 2],
                    unary(op, IMAGE, 1.0, codes, codes.within(4.0)),
                );
            }
        }
    }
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
            let weight = net.constant(&shape[shape.len() - 1..], 1.0, codes.within(4.0));
            net.op(
                Op::RmsNorm { epsilon: 1e-5 },
                &[x, weight],
                codes.within(8.0),
            )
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
    agree(&[1, 1], unary(Op::Convert, ROWS, 1.0, F32, U16.within(4.0)));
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
