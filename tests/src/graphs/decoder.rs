//! A quantized decoder of any size, with the operators and layouts that ptero exports.

use ptero_exir::BinaryOp::{Add, Mul};
use ptero_exir::{Element, NodeId, Op, UnaryOp, WeightFormat};

use super::{Case, Codes, Net};

/// Weights keep deviations near 1, so this bounds nearly every activation.
const BOUND: f32 = 7.0;

/// A decoder's sizes and types.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Decoder {
    pub layers: usize,
    pub dim: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub context: usize,
    /// `None` is for a float graph.
    pub weights: Option<WeightFormat>,
    pub activations: Codes,
    pub cache: Codes,
}

/// What every layer reads.
#[derive(Clone, Copy)]
struct Shared {
    mask: NodeId,
    cos: NodeId,
    sin: NodeId,
}

impl Decoder {
    /// One method, for `tokens` at a time and a cache that is half full. It gives the logits, then
    /// each layer's new keys and values.
    pub fn build(&self, method: &str, tokens: usize) -> Case {
        let mut owned = Net::new(method);
        let (net, plain) = (&mut owned, self.plain());
        let ids = net.indices(&[1, tokens], self.vocabulary);
        let mask = self.mask(net, tokens);
        let positions = net.indices(&[1, tokens], self.context);
        let [cos, sin] = [f32::cos, f32::sin].map(|wave| {
            let size = self.head_size;
            let angle = |n: usize| (n / size) as f32 * 0.7_f32.powi((n % (size / 2)) as i32);
            let values = (0..self.context * size).map(angle).map(wave).collect();
            let table =
                net.constant_of(&[self.context, size], values, self.activations.within(1.0));
            net.moved(Op::Gather, &[table, positions])
        });

        let stored = if self.weights.is_some() {
            Codes::U8
        } else {
            Codes::F32
        };
        let table = net.constant(&[self.vocabulary, self.dim], 1.0, stored.within(3.5));
        let embedded = net.moved(Op::Gather, &[table, ids]);
        let mut x = net.op(Op::Convert, &[embedded], plain);
        let mut outputs = Vec::new();
        for _ in 0..self.layers {
            let update = self.attention(net, x, Shared { mask, cos, sin }, &mut outputs);
            x = net.binary(Add, x, update, plain);
            let update = self.mlp(net, x);
            x = net.binary(Add, x, update, plain);
        }
        let x = self.norm(net, x);
        outputs.insert(0, net.linear(x, self.vocabulary, self.weights, plain));
        owned.finish(&outputs)
    }

    fn plain(&self) -> Element {
        self.activations.within(BOUND)
    }

    /// What the mask adds to a hidden score. Eight bits cannot afford the contract's value.
    fn hidden_score(&self) -> f32 {
        if self.activations == Codes::U8 {
            -20.0
        } else {
            -255.0
        }
    }

    fn mask(&self, net: &mut Net, tokens: usize) -> NodeId {
        let (past, hidden) = (self.context - tokens, self.hidden_score());
        let is_open = |row, column| column < past / 2 || (past..=past + row).contains(&column);
        let value = |n| {
            if is_open(n / self.context, n % self.context) {
                0.0
            } else {
                hidden
            }
        };
        let values = (0..tokens * self.context).map(value).collect();
        net.input_of(
            &[1, 1, tokens, self.context],
            values,
            self.activations.between(hidden, 0.0),
        )
    }

    fn norm(&self, net: &mut Net, x: NodeId) -> NodeId {
        let gain = net.constant(&[self.dim], 1.0, self.plain());
        net.op(Op::RmsNorm { epsilon: 1e-5 }, &[x, gain], self.plain())
    }

    fn attention(&self, net: &mut Net, x: NodeId, shared: Shared, new: &mut Vec<NodeId>) -> NodeId {
        let (tokens, size, plain) = (net.shape(x)[1], self.head_size, self.plain());
        let x = self.norm(net, x);
        let [queries, keys, values] = [self.heads, self.kv_heads, self.kv_heads].map(|heads| {
            let projected = net.linear(x, heads * size, self.weights, plain);
            let split = net.reshape(projected, &[1, tokens, heads, size]);
            net.transpose(split, &[0, 2, 1, 3])
        });
        let [queries, keys] = [queries, keys].map(|x| self.rope(net, x, shared));
        let cached = self.cache.symmetric(BOUND);
        let [keys, values] = [keys, values].map(|x| net.op(Op::Convert, &[x], cached));
        let keys = net.transpose(keys, &[0, 1, 3, 2]);
        new.extend([keys, values]);
        let [keys, values] = [(keys, 3), (values, 2)].map(|(new, axis)| {
            let mut shape = net.shape(new).to_vec();
            shape[axis] = self.context - tokens;
            let cache = net.input(&shape, 0.5, cached);
            net.moved(Op::Concat { axis }, &[cache, new])
        });
        let bound = 4.0 * (size as f32).sqrt();
        let scores = net.op(Op::MatMul, &[queries, keys], self.activations.within(bound));
        let sums = self.activations.between(self.hidden_score() - bound, bound);
        let masked = net.binary(Add, scores, shared.mask, sums);
        let probabilities = net.op(Op::Softmax, &[masked], self.activations.probability());
        let mixed = net.op(Op::MatMul, &[probabilities, values], plain);
        let by_token = net.transpose(mixed, &[0, 2, 1, 3]);
        let joined = net.reshape(by_token, &[1, tokens, self.heads * size]);
        net.linear(joined, self.dim, self.weights, plain)
    }

    fn rope(&self, net: &mut Net, x: NodeId, shared: Shared) -> NodeId {
        let half = self.head_size / 2;
        let halves = [half, 0].map(|start| {
            net.moved(
                Op::Slice {
                    axis: 3,
                    start,
                    end: start + half,
                },
                &[x],
            )
        });
        let swapped = net.moved(Op::Concat { axis: 3 }, &halves);
        let along = net.binary(Mul, x, shared.cos, self.plain());
        let across = net.binary(Mul, swapped, shared.sin, self.plain());
        net.binary(Add, along, across, self.plain())
    }

    fn mlp(&self, net: &mut Net, x: NodeId) -> NodeId {
        let (x, plain) = (self.norm(net, x), self.plain());
        let [gate, up] = [(); 2].map(|()| net.linear(x, self.hidden, self.weights, plain));
        let sigmoid = net.op(
            Op::Unary(UnaryOp::Sigmoid),
            &[gate],
            self.activations.probability(),
        );
        let silu = net.binary(Mul, gate, sigmoid, plain);
        let hidden = net.binary(Mul, silu, up, plain);
        net.linear(hidden, self.dim, self.weights, plain)
    }
}
