//! Whole networks: a decoder in each recipe, and an image classifier.

use ptero_exir::{
    BinaryOp, Element, NodeId, Op, PoolKind, Tensor, TensorType, UnaryOp, WeightFormat,
};

use crate::sketch::{Case, Sketch, spanning};
use crate::twin::check;

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);

/// The format of the weights, and the bits of the activations.
pub const RECIPES: [(WeightFormat, u8); 5] = [
    (WeightFormat::Block { size: 16 }, 16),
    (WeightFormat::PerChannel { bits: 4 }, 16),
    (WeightFormat::PerChannel { bits: 8 }, 16),
    (WeightFormat::PerChannel { bits: 16 }, 16),
    (WeightFormat::PerChannel { bits: 8 }, 8),
];

/// A decoder whose outputs are the logits, then each layer's new keys and values.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub weights: WeightFormat,
    pub bits: u8,
    pub cache_bits: u8,
    /// Whether the cache's zero point is in the middle, as the NPU wants.
    pub centered: bool,
    pub tokens: usize,
    pub cache: usize,
    /// The slots of the cache that the mask shows.
    pub visible: std::ops::Range<usize>,
    /// What the mask adds to a hidden slot's score.
    pub hidden: f32,
    pub heads: usize,
    pub groups: usize,
    pub head_width: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            weights: RECIPES[0].0,
            bits: 16,
            cache_bits: 8,
            centered: true,
            tokens: 1,
            cache: 90,
            visible: 0..37,
            hidden: -255.0,
            heads: 6,
            groups: 2,
            head_width: 16,
        }
    }
}

impl Decoder {
    pub fn build(&self, seed: u64) -> Case {
        let mut sketch = Sketch::new(seed);
        let s = &mut sketch;
        let width = self.heads * self.head_width;
        let tokens = s.input(Element::I32, &[1, self.tokens]);
        let mask = s.given(self.mask());
        let unit = spanning(self.bits, -1.0, 1.0);
        let turns = [(); 2].map(|()| s.input(unit, &[1, self.tokens, self.head_width]));
        let table = s.constant(unit, &[10, width]);
        let mut x = s.moved(Op::Gather, &[table, tokens]);
        let mut outputs = Vec::new();
        for _ in 0..2 {
            let normed = self.norm(s, x);
            let update = self.attention(s, normed, mask, turns, &mut outputs);
            x = s.apply(ADD, &[x, update], self.bits);
            let normed = self.norm(s, x);
            let [gate, up] = [(); 2].map(|()| s.linear(normed, 160, self.weights, self.bits));
            let sigmoid = s.apply(Op::Unary(UnaryOp::Sigmoid), &[gate], self.bits);
            let silu = s.apply(MUL, &[gate, sigmoid], self.bits);
            let gated = s.apply(MUL, &[silu, up], self.bits);
            let update = s.linear(gated, width, self.weights, self.bits);
            x = s.apply(ADD, &[x, update], self.bits);
        }
        let normed = self.norm(s, x);
        outputs.insert(0, s.linear(normed, 200, self.weights, self.bits));
        sketch.finish(&outputs)
    }

    fn mask(&self) -> Tensor {
        let slots = self.cache + self.tokens;
        let shown = |token, slot| {
            self.visible.contains(&slot) || (self.cache..=self.cache + token).contains(&slot)
        };
        let values = (0..self.tokens * slots)
            .map(|i| self.hidden * f32::from(!shown(i / slots, i % slots)))
            .collect();
        let element = spanning(self.bits, self.hidden, 0.0);
        Tensor::from_real(TensorType::new(element, [1, 1, self.tokens, slots]), values).unwrap()
    }

    fn norm(&self, s: &mut Sketch, x: NodeId) -> NodeId {
        let norm_weight = s.constant(spanning(self.bits, 0.0, 2.0), &s.ty(x).shape[2..]);
        s.apply(Op::RmsNorm { epsilon: 1e-5 }, &[x, norm_weight], self.bits)
    }

    fn split_heads(&self, s: &mut Sketch, x: NodeId, heads: usize) -> NodeId {
        let x = s.linear(x, heads * self.head_width, self.weights, self.bits);
        let x = s.reshape(x, &[1, self.tokens, heads, self.head_width]);
        s.transpose(x, &[0, 2, 1, 3])
    }

    fn rotate(&self, s: &mut Sketch, x: NodeId, [cos, sin]: [NodeId; 2]) -> NodeId {
        let (axis, half) = (3, self.head_width / 2);
        let halves = [half, 0].map(|start| {
            let end = start + half;
            s.moved(Op::Slice { axis, start, end }, &[x])
        });
        let swapped = s.moved(Op::Concat { axis }, &halves);
        let terms = [[x, cos], [swapped, sin]].map(|pair| s.apply(MUL, &pair, self.bits));
        s.apply(ADD, &terms, self.bits)
    }

    /// Joins new keys or values to their cache.
    fn remember(&self, s: &mut Sketch, new: NodeId, axis: usize) -> NodeId {
        let TensorType { element, mut shape } = s.ty(new);
        shape[axis] = self.cache;
        if self.cache == 0 {
            return new;
        }
        let cache = s.input(element, &shape);
        s.moved(Op::Concat { axis }, &[cache, new])
    }

    fn attention(
        &self,
        s: &mut Sketch,
        x: NodeId,
        mask: NodeId,
        turns: [NodeId; 2],
        outputs: &mut Vec<NodeId>,
    ) -> NodeId {
        let [q, k, v] = [self.heads, self.groups, self.groups].map(|n| self.split_heads(s, x, n));
        let [q, k] = [q, k].map(|x| self.rotate(s, x, turns));
        let [k, v] = [k, v].map(|x| match self.centered {
            true => s.centered(x, self.cache_bits),
            false => s.apply(Op::Convert, &[x], self.cache_bits),
        });
        let k = s.transpose(k, &[0, 1, 3, 2]);
        outputs.extend([k, v]);
        let (keys, values) = (self.remember(s, k, 3), self.remember(s, v, 2));
        let scores = s.apply(Op::MatMul, &[q, keys], self.bits);
        let masked = s.apply(ADD, &[scores, mask], self.bits);
        let weights = s.apply(Op::Softmax, &[masked], self.bits);
        let mixed = s.apply(Op::MatMul, &[weights, values], self.bits);
        let mixed = s.transpose(mixed, &[0, 2, 1, 3]);
        let width = self.heads * self.head_width;
        let mixed = s.reshape(mixed, &[1, self.tokens, width]);
        s.linear(mixed, width, self.weights, self.bits)
    }
}

pub fn classifier(weights: WeightFormat, bits: u8) -> Case {
    let mut s = Sketch::new(1);
    let image = s.input(Element::F32, &[2, 12, 12, 16]);
    let mut x = s.apply(Op::Convert, &[image], bits);
    for kind in [PoolKind::Max, PoolKind::Average] {
        let weight = s.constant(Element::Weight(weights), &[16, 3, 3, 16]);
        let (stride, padding) = ([1, 1], [1, 1]);
        x = s.apply(Op::Conv2d { stride, padding }, &[x, weight], bits);
        let bias = s.constant(spanning(bits, -1.0, 1.0), &[16]);
        x = s.apply(ADD, &[x, bias], bits);
        x = s.apply(Op::Unary(UnaryOp::Relu), &[x], bits);
        let pool = Op::Pool {
            kind,
            window: [2, 2],
            stride: [2, 2],
        };
        x = s.moved(pool, &[x]);
    }
    x = s.reshape(x, &[2, 144]);
    x = s.linear(x, 10, weights, bits);
    x = s.apply(Op::Softmax, &[x], bits);
    x = s.apply_as(Op::Convert, &[x], Element::F32);
    s.finish(&[x])
}

#[test]
fn a_decoder_in_each_recipe() {
    for (seed, (weights, bits)) in (0..).zip(RECIPES) {
        for (cache_bits, tokens) in [(8, 1), (16, 1), (8, 19), (16, 19)] {
            let decoder = Decoder {
                weights,
                bits,
                cache_bits,
                tokens,
                ..Decoder::default()
            };
            check(&decoder.build(seed), &format!("{decoder:?}"));
        }
    }
}

#[test]
fn a_classifier_in_each_recipe() {
    for (weights, bits) in RECIPES {
        check(&classifier(weights, bits), &format!("{weights}, {bits}"));
    }
}
