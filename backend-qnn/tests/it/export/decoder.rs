//! A decoder with random weights, in the form in which ptero exports language models.

use ptero_exir::{BinaryOp, NodeId, Op, UnaryOp, WeightFormat};

use super::net::{As, Case, FLOAT, MASK, Net, PROBABILITY};

#[derive(Clone, Copy)]
pub struct Decoder {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub context: usize,
    /// `None` makes the whole graph float.
    pub weights: Option<WeightFormat>,
    pub cache: As,
}

impl Decoder {
    pub const SMALL: Self = Self {
        layers: 1,
        heads: 4,
        kv_heads: 2,
        head_size: 32,
        hidden: 128,
        vocabulary: 256,
        context: 32,
        weights: Some(WeightFormat::PerChannel { bits: 8 }),
        cache: As::SymmetricU8,
    };

    fn or_float(&self, kind: As) -> As {
        if self.weights.is_some() { kind } else { FLOAT }
    }

    /// Gives the logits, then each layer's new keys and values.
    pub fn build(&self, method: &str, tokens: usize) -> Case {
        let net = &mut Net::new(method);
        let (dim, wide, half) = (self.heads * self.head_size, self.or_float(As::U16), self.head_size / 2);
        let table = net.constant(&[self.vocabulary, dim], 0.0, 1.0, self.or_float(As::U8));
        let ids = net.indices(&[1, tokens], self.vocabulary);
        let past = self.context - tokens;
        let is_open = |row: usize, column: usize| column < past / 2 || (past..=past + row).contains(&column);
        let mask = (0..tokens * self.context).map(|n| if is_open(n / self.context, n % self.context) { 0.0 } else { -255.0 });
        let mask = net.input_from(&[1, 1, tokens, self.context], mask.collect(), self.or_float(MASK));
        let positions = net.indices(&[tokens], self.context);
        let angles = [f32::cos, f32::sin].map(|wave| {
            let values = (0..self.context * half).map(|n| wave((n / half) as f32 * 0.7_f32.powi((n % half) as i32)));
            let table = net.constant_from(&[self.context, half], values.collect(), wide);
            net.moved(Op::Gather, &[table, positions])
        });

        let x = net.moved(Op::Gather, &[table, ids]);
        let mut x = net.op(Op::Convert, &[x], wide);
        let mut outputs = Vec::new();
        for _ in 0..self.layers {
            let normed = self.norm(net, x);
            let attended = self.attention(net, normed, mask, angles, &mut outputs);
            x = net.binary(BinaryOp::Add, x, attended, wide);
            let normed = self.norm(net, x);
            let [gate, up] = [(); 2].map(|()| net.linear(normed, self.hidden, self.weights, wide));
            let sigmoid = net.op(Op::Unary(UnaryOp::Sigmoid), &[gate], self.or_float(PROBABILITY));
            let silu = net.binary(BinaryOp::Mul, gate, sigmoid, wide);
            let gated = net.binary(BinaryOp::Mul, silu, up, wide);
            let down = net.linear(gated, dim, self.weights, wide);
            x = net.binary(BinaryOp::Add, x, down, wide);
        }
        let normed = self.norm(net, x);
        outputs.insert(0, net.linear(normed, self.vocabulary, self.weights, wide));
        std::mem::replace(net, Net::new(method)).finish(&outputs)
    }

    fn norm(&self, net: &mut Net, x: NodeId) -> NodeId {
        let wide = self.or_float(As::U16);
        let gain = net.constant(&[*net.value(x).shape().last().unwrap()], 1.0, 0.1, wide);
        net.op(Op::RmsNorm { epsilon: 1e-5 }, &[x, gain], wide)
    }

    fn attention(&self, net: &mut Net, x: NodeId, mask: NodeId, angles: [NodeId; 2], new: &mut Vec<NodeId>) -> NodeId {
        let (tokens, size, wide) = (net.value(x).shape()[1], self.head_size, self.or_float(As::U16));
        let [q, k, v] = [self.heads, self.kv_heads, self.kv_heads].map(|heads| {
            let projected = net.linear(x, heads * size, self.weights, wide);
            let split = net.reshape(projected, &[1, tokens, heads, size]);
            net.transpose(split, &[0, 2, 1, 3])
        });
        let [q, k] = [q, k].map(|x| self.rotate(net, x, angles));
        let scale = net.constant(&[1, self.heads, 1, size], 2.0 / (size as f32).sqrt(), 0.01, wide);
        let q = net.binary(BinaryOp::Mul, q, scale, wide);
        let [k, v] = [k, v].map(|x| net.op(Op::Convert, &[x], self.or_float(self.cache)));
        let k = net.transpose(k, &[0, 1, 3, 2]);
        new.extend([k, v]);
        let [keys, values] = [(k, 3), (v, 2)].map(|(new, axis)| {
            let mut shape = net.value(new).shape().to_vec();
            shape[axis] = self.context - tokens;
            let cache = net.input(&shape, 1.0, As::Exactly(net.value(new).ty().element));
            net.moved(Op::Concat { axis }, &[cache, new])
        });
        let scores = net.op(Op::MatMul, &[q, keys], wide);
        let masked = net.binary(BinaryOp::Add, scores, mask, wide);
        let weights = net.op(Op::Softmax, &[masked], self.or_float(PROBABILITY));
        let mixed = net.op(Op::MatMul, &[weights, values], wide);
        let mixed = net.transpose(mixed, &[0, 2, 1, 3]);
        let joined = net.reshape(mixed, &[1, tokens, self.heads * size]);
        net.linear(joined, self.heads * size, self.weights, wide)
    }

    fn rotate(&self, net: &mut Net, x: NodeId, [cos, sin]: [NodeId; 2]) -> NodeId {
        let (half, wide) = (self.head_size / 2, self.or_float(As::U16));
        let [low, high] = [0, half].map(|start| net.moved(Op::Slice { axis: 3, start, end: start + half }, &[x]));
        let [a, b, c, d] = [(low, cos), (high, sin), (high, cos), (low, sin)].map(|(x, wave)| net.binary(BinaryOp::Mul, x, wave, wide));
        let room: Vec<_> = net.value(x).to_real().iter().flat_map(|x| [1.5 * x, -1.5 * x]).collect();
        let both = As::Exactly(wide.fit(&room));
        let halves = [net.binary(BinaryOp::Sub, a, b, both), net.binary(BinaryOp::Add, c, d, both)];
        net.moved(Op::Concat { axis: 3 }, &halves)
    }
}
