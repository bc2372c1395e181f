#[allow(dead_code)]
#[path = "../../tests/it/sketch.rs"]
mod sketch;
#[allow(dead_code)]
#[path = "../../tests/it/twin.rs"]
mod twin;

use criterion::{BenchmarkId, Criterion, Throughput};
use ptero_backend_cpu::Isa;
use ptero_exir::{BinaryOp, Element, Encoding, NodeId, Op, UnaryOp, WeightFormat};
use ptero_runtime::Hints;

use sketch::Sketch;
use twin::{Twin, backend, bytes};

const WIDTH: usize = 576;
const HIDDEN: usize = 1536;
const SLOTS: usize = 1024;

pub fn run() {
    let mut criterion = Criterion::default().configure_from_args();
    let c = &mut criterion;
    for tokens in [1, 96] {
        let per_channel = [8, 16].map(|bits| WeightFormat::PerChannel { bits });
        for format in [WeightFormat::Block { size: 32 }]
            .into_iter()
            .chain(per_channel)
        {
            let name = format!("linear/{format}/{tokens}");
            measure(c, &name, tokens * WIDTH * HIDDEN, |s| {
                let x = input(s, &[1, tokens, WIDTH]);
                s.linear(x, HIDDEN, format, 16)
            });
        }
        let products = tokens * SLOTS * 2 * WIDTH;
        measure(c, &format!("attention/{tokens}"), products, |s| {
            attention(s, tokens)
        });
        measure(c, &format!("silu/{tokens}"), tokens * HIDDEN, |s| {
            let x = input(s, &[1, tokens, HIDDEN]);
            let sigmoid = s.apply(Op::Unary(UnaryOp::Sigmoid), &[x], 16);
            s.apply(Op::Binary(BinaryOp::Mul), &[x, sigmoid], 16)
        });
        measure(c, &format!("rms_norm/{tokens}"), tokens * WIDTH, |s| {
            let inputs = [input(s, &[1, tokens, WIDTH]), input(s, &[WIDTH])];
            s.apply(Op::RmsNorm { epsilon: 1e-5 }, &inputs, 16)
        });
    }
    criterion.final_summary();
}

fn input(s: &mut Sketch, shape: &[usize]) -> NodeId {
    s.input(sketch::spanning(16, -3.0, 4.0), shape)
}

/// Nine heads on a full 8-bit cache of three.
fn attention(s: &mut Sketch, tokens: usize) -> NodeId {
    let cache = Element::U8(Encoding {
        scale: 0.01,
        zero_point: 128,
    });
    let queries = input(s, &[1, 9, tokens, 64]);
    let [keys, values] = [[1, 3, 64, SLOTS], [1, 3, SLOTS, 64]].map(|shape| s.input(cache, &shape));
    let mask = input(s, &[tokens, SLOTS]);
    let scores = s.apply(Op::MatMul, &[queries, keys], 16);
    let masked = s.apply(Op::Binary(BinaryOp::Add), &[scores, mask], 16);
    let weights = s.apply(Op::Softmax, &[masked], 16);
    s.apply(Op::MatMul, &[weights, values], 16)
}

/// `work` counts products, or elements.
fn measure(c: &mut Criterion, name: &str, work: usize, build: impl Fn(&mut Sketch) -> NodeId) {
    let mut sketch = Sketch::new(0);
    let output = build(&mut sketch);
    let case = sketch.finish(&[output]);
    let twin = Twin::new(&case.graph);
    let mut group = c.benchmark_group(name);
    group.throughput(Throughput::Elements(work as u64));
    for isa in Isa::available() {
        let (mut method, mut buffers) = (twin.load(&backend(isa, 1)), twin.buffers());
        group.bench_function(BenchmarkId::from_parameter(isa), |bencher| {
            bencher.iter(|| {
                let (inputs, outputs) = (case.inputs.iter().map(bytes), [&mut buffers[0][..]]);
                method.execute(inputs, outputs, &Hints::default()).unwrap();
            });
        });
    }
}
