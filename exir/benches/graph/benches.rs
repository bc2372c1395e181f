//! The measurements.

use std::collections::HashMap;

use criterion::{Criterion, Throughput};
use ptero_exir::{
    Builder, Constant, Element, Error, Graph, NodeId, Op, Tensor, TensorType, evaluate, execute,
    execute_observed, passes, text,
};

const TOKENS: usize = 512;
const HEADS: usize = 9;
const HEAD_SIZE: usize = 64;
const WIDTH: usize = HEADS * HEAD_SIZE;
const HIDDEN: usize = 1536;

pub fn run() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    bench_passes(&mut criterion);
    bench_executor(&mut criterion);
    criterion.final_summary();
}

fn bench_passes(criterion: &mut Criterion) {
    let graph = decoder(30).unwrap();
    let mut group = criterion.benchmark_group("passes");
    group.throughput(Throughput::Elements(graph.len() as u64));
    for (name, pass) in passes::SIMPLIFY {
        group.bench_function(*name, |bencher| bencher.iter(|| pass(&graph).unwrap()));
    }
    let source = graph.to_string();
    let mut resolve =
        |name: &str, _: &_| Ok(graph[graph.find(name).unwrap()].constant().unwrap().clone());
    group.bench_function("parse", |bencher| {
        bencher.iter(|| text::parse(&source, &mut resolve).unwrap())
    });
}

fn bench_executor(criterion: &mut Criterion) {
    let graph = decoder(1).unwrap();
    let inputs = vec![noise(&[TOKENS, WIDTH])];
    let mut values = HashMap::new();
    let mut keep = |id, _, value: &Tensor| {
        values.insert(id, value.clone());
        Ok(())
    };
    execute_observed(&graph, vec![inputs.clone()], &mut keep).unwrap();

    let mut group = criterion.benchmark_group("executor");
    group.bench_function("layer", |bencher| {
        bencher.iter(|| execute(&graph, inputs.clone()).unwrap())
    });
    for name in [
        "norm", "heads", "keys", "scores", "masked", "softmax", "mixed", "up", "gate", "gated",
    ] {
        let node = &graph[graph.find(&format!("0.{name}")).unwrap()];
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|input| &values[input]).collect();
        group.bench_function(name, |bencher| {
            bencher.iter(|| evaluate(node, &inputs).unwrap())
        });
    }
}

fn noise(shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product())
        .map(|i: usize| (i.wrapping_mul(i) % 10_007) as f32 / 1e5 - 0.05);
    Tensor::from_f32(shape, values.collect()).unwrap()
}

fn decoder(layers: usize) -> Result<Graph, Error> {
    let mut builder = Builder::new("forward");
    let mut x = builder.input("x", Element::F32, &[TOKENS, WIDTH])?;
    let causal = (0..TOKENS * TOKENS).map(|i| if i % TOKENS > i / TOKENS { -255.0 } else { 0.0 });
    let mask = Tensor::from_real(
        TensorType::new(Element::F32, [TOKENS, TOKENS]),
        causal.collect(),
    )?;
    let mask = builder.constant("mask", Constant::new(mask))?;
    let shapes: [&[usize]; 3] = [&[WIDTH], &[HIDDEN, WIDTH], &[WIDTH, HIDDEN]];
    let weights = shapes.map(|shape| Constant::new(noise(shape)));
    for index in 0..layers {
        x = builder.scoped(&index.to_string(), |builder| {
            layer(builder, x, mask, weights.clone())
        })?;
    }
    builder.finish(&[x])
}

/// The operators of a decoder layer, with fewer projections.
fn layer(
    builder: &mut Builder,
    x: NodeId,
    mask: NodeId,
    [norm_weight, up, down]: [Constant; 3],
) -> Result<NodeId, Error> {
    let normed = builder.rms_norm("norm", x, norm_weight, 1e-5)?;
    let split = builder.reshape("split", normed, &[TOKENS, HEADS, HEAD_SIZE])?;
    let heads = builder.transpose("heads", split, &[1, 0, 2])?;
    let values = builder.slice("values", heads, 0, 0..HEADS / 3)?;
    let keys = builder.transpose("keys", values, &[0, 2, 1])?;
    let scores = builder.apply("scores", Op::MatMul, &[heads, keys])?;
    let masked = builder.add("masked", scores, mask)?;
    let probabilities = builder.apply("softmax", Op::Softmax, &[masked])?;
    let mixed = builder.apply("mixed", Op::MatMul, &[probabilities, values])?;
    let rows = builder.transpose("rows", mixed, &[1, 0, 2])?;
    let merged = builder.reshape("merged", rows, &[TOKENS, WIDTH])?;
    let up = builder.linear("up", merged, up)?;
    let gate = builder.sigmoid("gate", up)?;
    let gated = builder.mul("gated", up, gate)?;
    let down = builder.linear("down", gated, down)?;
    builder.add("out", x, down)
}
