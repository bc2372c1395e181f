//! Small seeded graphs, and ways to run and compare them.

use ptero_exir::{Builder, Constant, Element, Error, Graph, NodeId, Op, Tensor, execute};
use ptero_quantizer::{Config, GenericRules, prepare};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

pub const TOKENS: usize = 32;
const VOCABULARY: usize = 96;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_SIZE: usize = 8;
const HIDDEN: usize = 64;

pub struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        (0..count)
            .map(|_| deviation * self.0.sample::<f32, _>(StandardNormal))
            .collect()
    }

    pub fn tensor(&mut self, shape: &[usize], deviation: f32) -> Tensor {
        Tensor::from_f32(shape, self.values(shape.iter().product(), deviation)).unwrap()
    }

    pub fn weight(&mut self, shape: &[usize]) -> Constant {
        let inputs: usize = shape[1..].iter().product();
        Constant::new(self.tensor(shape, (inputs as f32).sqrt().recip()))
    }

    fn norm_weight(&mut self, size: usize) -> Constant {
        let weights = self.values(size, 0.3).iter().map(|x| x.exp()).collect();
        Constant::new(Tensor::from_f32([size], weights).unwrap())
    }

    /// Inputs for a [`transformer`].
    pub fn batches(&mut self, count: usize) -> Vec<Vec<Tensor>> {
        let mut batch = |_| {
            let tokens = (0..TOKENS)
                .map(|_| self.0.random_range(0..VOCABULARY as i32))
                .collect();
            vec![Tensor::from_i32([1, TOKENS], tokens).unwrap()]
        };
        (0..count).map(&mut batch).collect()
    }
}

/// Two layers with grouped attention and biases. Like trained models, it has an outlier channel in
/// its residual stream, and keys with a large offset.
pub fn transformer(dim: usize, seed: u64) -> Result<Graph, Error> {
    let mut random = Random::new(seed);
    let mut g = Builder::new("forward");
    let tokens = g.input("tokens", Element::I32, &[1, TOKENS])?;
    let mut table = random.values(VOCABULARY * dim, 1.0);
    table
        .iter_mut()
        .step_by(dim)
        .for_each(|outlier| *outlier *= 6.0);
    let table = g.constant(
        "table",
        Constant::new(Tensor::from_f32([VOCABULARY, dim], table)?),
    )?;
    let mut x = g.apply("embedding", Op::Gather, &[table, tokens])?;
    for layer in 0..2 {
        x = g.scoped(&format!("layer{layer}"), |g| {
            let attended = attention(g, x, &mut random)?;
            let x = g.add("attended", x, attended)?;
            let normed = g.rms_norm("mlp_norm", x, random.norm_weight(dim), 1e-5)?;
            let gate = g.linear("gate", normed, random.weight(&[HIDDEN, dim]))?;
            let up = g.linear("up", normed, random.weight(&[HIDDEN, dim]))?;
            let sigmoid = g.sigmoid("sigmoid", gate)?;
            let silu = g.mul("silu", gate, sigmoid)?;
            let hidden = g.mul("hidden", silu, up)?;
            let down = biased(g, "down", hidden, dim, 0.3, &mut random)?;
            g.add("output", x, down)
        })?;
    }
    let x = g.rms_norm("norm", x, random.norm_weight(dim), 1e-5)?;
    let logits = g.linear("head", x, random.weight(&[VOCABULARY, dim]))?;
    g.finish(&[logits])
}

fn attention(g: &mut Builder, x: NodeId, random: &mut Random) -> Result<NodeId, Error> {
    let dim = g.shape(x)[2];
    let normed = g.rms_norm("norm", x, random.norm_weight(dim), 1e-5)?;
    let mut heads = |name: &str, count: usize, bias: f32| {
        let projected = biased(g, name, normed, count * HEAD_SIZE, bias, random)?;
        let split = g.reshape(
            &format!("{name}.split"),
            projected,
            &[1, TOKENS, count, HEAD_SIZE],
        )?;
        g.transpose(&format!("{name}.heads"), split, &[0, 2, 1, 3])
    };
    let (queries, keys, values) = (
        heads("query", HEADS, 0.1)?,
        heads("key", KV_HEADS, 20.0)?,
        heads("value", KV_HEADS, 0.3)?,
    );
    let keys = g.apply("key.stored", Op::Convert, &[keys])?;
    let keys = g.transpose("key.columns", keys, &[0, 1, 3, 2])?;
    let scores = g.apply("scores", Op::MatMul, &[queries, keys])?;
    let probabilities = g.apply("probabilities", Op::Softmax, &[scores])?;
    let mixed = g.apply("mixed", Op::MatMul, &[probabilities, values])?;
    let mixed = g.transpose("by_token", mixed, &[0, 2, 1, 3])?;
    let mixed = g.reshape("joined", mixed, &[1, TOKENS, HEADS * HEAD_SIZE])?;
    g.linear("out", mixed, random.weight(&[dim, HEADS * HEAD_SIZE]))
}

fn biased(
    g: &mut Builder,
    name: &str,
    x: NodeId,
    outputs: usize,
    deviation: f32,
    random: &mut Random,
) -> Result<NodeId, Error> {
    let product = g.linear(name, x, random.weight(&[outputs, g.shape(x)[2]]))?;
    let bias = g.constant(
        &format!("{name}.bias"),
        Constant::new(random.tensor(&[outputs], deviation)),
    )?;
    g.add(&format!("{name}.biased"), product, bias)
}

pub fn quantize(graph: &Graph, config: &Config, batches: &[Vec<Tensor>]) -> Graph {
    let mut prepared = prepare(graph, &GenericRules, config).unwrap();
    prepared.calibrate(batches, &mut ()).unwrap();
    prepared.convert().unwrap()
}

/// The first output for each batch, as real numbers.
pub fn outputs(graph: &Graph, batches: &[Vec<Tensor>]) -> Vec<f32> {
    let encode = |(tensor, &id): (&Tensor, _)| match graph[id].ty.element {
        Element::I32 => tensor.clone(),
        _ => Tensor::from_real(
            ptero_exir::TensorType::clone(&graph[id].ty),
            tensor.to_real().into_owned(),
        )
        .unwrap(),
    };
    let run = |batch: &Vec<Tensor>| {
        execute(
            graph,
            batch.iter().zip(graph.inputs()).map(encode).collect(),
        )
        .unwrap()
        .remove(0)
        .into_real()
    };
    batches.iter().flat_map(run).collect()
}

/// The distance between two graphs' outputs, relative to the size of the first one's.
pub fn error(reference: &Graph, candidate: &Graph, batches: &[Vec<Tensor>]) -> f32 {
    let (expected, actual) = (outputs(reference, batches), outputs(candidate, batches));
    let distance: f32 = expected
        .iter()
        .zip(actual)
        .map(|(e, a)| (e - a).powi(2))
        .sum();
    (distance / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
}

pub fn constant(graph: &Graph, name: &str) -> Tensor {
    Tensor::clone(
        &graph[graph.find(name).unwrap()]
            .constant()
            .unwrap()
            .load()
            .unwrap(),
    )
}

pub fn element(graph: &Graph, name: &str) -> Element {
    graph[graph.find(name).unwrap()].ty.element
}
