//! Weights that compute a known rule.
//!
//! A token's code is the low six bits of its id, and the model produces only the 64 words, one for
//! each code. The next code's low half is a product of the last token's bits, made by the last MLP.
//! Its high half is the low half of an earlier token, which each layer's attention carries
//! [`REACH`] positions forward, from one lane of the residual stream to the next.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::tokenizers::{self, WORD_COUNT};
use super::{Family, TinyModel, Weight, Weights};

pub(super) const MAX_LAYERS: usize = 12;
const REACH: usize = 2;
const HALF: usize = 3;
const BITS: usize = 2 * HALF;

// Where things are in the residual stream. A bit is +1 or -1.
const CONSTANT: usize = 0;
const INPUT: usize = 1;
const OUTPUT: usize = INPUT + BITS;
/// Gives the tokens that are no words an embedding as long as a word's.
const BALLAST: usize = OUTPUT + BITS;
const LANES: usize = BALLAST + BITS;

const CONSTANT_SIZE: f32 = 3.0;
/// A tied head reads a word's code from its embedding, where it must not drown the prediction.
const ECHO: f32 = 0.2;
/// How many of RoPE's frequencies tell positions apart, and the score that each adds at the peak.
const FREQUENCIES: usize = 8;
const SCORE: f32 = 20.0;
const LOGIT_PER_BIT: f32 = 6.0;
const NOISE: f32 = 0.01;

pub(super) fn next_token(model: &TinyModel, tokens: &[u32]) -> u32 {
    let position = tokens.len() - 1;
    let last = tokens[position] as usize;
    let earlier = tokens[position.saturating_sub(REACH * model.layers)] as usize;
    let differs = |[a, b]: [usize; 2]| usize::from(bit(last, a) != bit(last, b));
    let low: usize = (0..HALF).map(|it| differs(factors(it)) << it).sum();
    let code = low | (earlier % (1 << HALF)) << HALF;
    let mut words = tokenizers::word_ids(model.family);
    words.find(|id| id % WORD_COUNT == code).unwrap() as u32
}

/// The two bits of the last token that make a bit of the next.
fn factors(index: usize) -> [usize; 2] {
    [HALF + index, (index + 1) % HALF]
}

fn bit(id: usize, index: usize) -> f32 {
    if id >> index & 1 == 1 { 1.0 } else { -1.0 }
}

pub(super) fn weights(model: &TinyModel) -> Weights {
    let mut builder = Builder {
        model,
        rng: ChaCha8Rng::seed_from_u64(model.seed),
        weights: Weights::new(),
    };
    builder.table("model.embed_tokens");
    for layer in 0..model.layers {
        builder.attention(layer);
        builder.mlp(layer);
    }
    builder.head();
    builder.weights
}

/// The row, the column, and what to add there.
type Wire = (usize, usize, f32);

struct Builder<'a> {
    model: &'a TinyModel,
    rng: ChaCha8Rng,
    weights: Weights,
}

impl Builder<'_> {
    fn table(&mut self, module: &str) {
        let (vocab, words) = (
            self.model.vocab_size(),
            tokenizers::word_ids(self.model.family),
        );
        let mut wires = Vec::new();
        for id in 0..vocab {
            let echo = if words.contains(&id) { OUTPUT } else { BALLAST };
            wires.push((id, CONSTANT, CONSTANT_SIZE));
            for index in 0..BITS {
                wires.push((id, INPUT + index, bit(id, index)));
                wires.push((id, echo + index, ECHO * bit(id, index)));
            }
        }
        self.matrix(module, [vocab, self.model.dim], wires);
    }

    fn attention(&mut self, layer: usize) {
        let &TinyModel {
            dim,
            heads,
            kv_heads,
            head_dim,
            ..
        } = self.model;
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        self.norm(&name("input_layernorm"), dim, |_| rms(dim, HALF * layer));

        // Queries and keys are constants, so that RoPE alone sets the scores. A query that is
        // turned back by `REACH` steps meets the key at that distance.
        let size = (SCORE * (head_dim as f32).sqrt()).sqrt();
        for (part, count, steps) in [("q", heads, REACH), ("k", kv_heads, 0)] {
            let mut wires = Vec::new();
            for pair in 0..FREQUENCIES {
                let frequency = self
                    .model
                    .rope_theta
                    .powf(-2.0 * pair as f32 / head_dim as f32);
                let (sin, cos) = (-frequency * steps as f32).sin_cos();
                for row in (0..count).map(|head| head * head_dim + pair) {
                    wires.push((row, CONSTANT, cos * size / CONSTANT_SIZE));
                    wires.push((row + head_dim / 2, CONSTANT, sin * size / CONSTANT_SIZE));
                }
            }
            self.projection(&name(&format!("self_attn.{part}_proj")), count, wires);
            if self.model.family == Family::Qwen3 {
                let rms = size * (FREQUENCIES as f32 / head_dim as f32).sqrt();
                self.norm(&name(&format!("self_attn.{part}_norm")), head_dim, |_| rms);
            }
        }

        let lane = |index| match index {
            0 => INPUT,
            _ if index == self.model.layers => OUTPUT + HALF,
            _ => LANES + HALF * (index - 1),
        };
        let (from, to, group) = (lane(layer), lane(layer + 1), heads / kv_heads);
        let (mut value, mut output) = (Vec::new(), Vec::new());
        for index in 0..HALF {
            let kv_head = index % kv_heads;
            value.push((kv_head * head_dim + index, from + index, 1.0));
            for head in kv_head * group..(kv_head + 1) * group {
                output.push((to + index, head * head_dim + index, 1.0 / group as f32));
            }
        }
        self.projection(&name("self_attn.v_proj"), kv_heads, value);
        self.matrix(&name("self_attn.o_proj"), [dim, heads * head_dim], output);
    }

    fn projection(&mut self, module: &str, heads: usize, wires: Vec<Wire>) {
        let rows = heads * self.model.head_dim;
        self.matrix(module, [rows, self.model.dim], wires);
        if self.model.family == Family::Qwen25 {
            let bias = self.noise(vec![rows], 0.5);
            self.weights.insert(format!("{module}.bias"), bias);
        }
    }

    fn mlp(&mut self, layer: usize) {
        let (dim, hidden) = (self.model.dim, self.model.hidden_dim);
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let gain = rms(dim, HALF * (layer + 1));
        self.norm(&name("post_attention_layernorm"), dim, |_| gain);

        // silu(a) - silu(-a) = a, so two units multiply two bits.
        let (mut gate, mut up, mut down) = (Vec::new(), Vec::new(), Vec::new());
        for index in (0..HALF).filter(|_| layer + 1 == self.model.layers) {
            let [a, b] = factors(index);
            for (unit, sign) in [(2 * index, 1.0), (2 * index + 1, -1.0)] {
                gate.push((unit, INPUT + a, sign));
                up.push((unit, INPUT + b, 1.0));
                down.push((OUTPUT + index, unit, -sign));
            }
        }
        self.matrix(&name("mlp.gate_proj"), [hidden, dim], gate);
        self.matrix(&name("mlp.up_proj"), [hidden, dim], up);
        self.matrix(&name("mlp.down_proj"), [dim, hidden], down);
    }

    fn head(&mut self) {
        let rms = rms(self.model.dim, HALF * (self.model.layers + 1));
        self.norm("model.norm", self.model.dim, |index| match index {
            OUTPUT..BALLAST => rms * LOGIT_PER_BIT / ECHO,
            _ => rms * 0.1,
        });
        if !self.model.is_tied() {
            self.table("lm_head");
        }
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2], wires: Vec<Wire>) {
        let mut weight = self.noise(shape.into(), 2.0 / (shape[1] as f32).sqrt());
        if !self.model.is_random {
            for (row, column, value) in wires {
                weight.values[row * shape[1] + column] += value;
            }
        }
        self.weights.insert(format!("{module}.weight"), weight);
    }

    fn norm(&mut self, module: &str, width: usize, gain: impl Fn(usize) -> f32) {
        let mut weight = self.noise(vec![width], 0.5);
        for (index, value) in weight.values.iter_mut().enumerate() {
            *value = (1.0 + *value)
                * if self.model.is_random {
                    1.0
                } else {
                    gain(index)
                };
        }
        self.weights.insert(format!("{module}.weight"), weight);
    }

    fn noise(&mut self, shape: Vec<usize>, bound_if_random: f32) -> Weight {
        let bound = if self.model.is_random {
            bound_if_random
        } else {
            NOISE
        };
        let values = (0..shape.iter().product())
            .map(|_| bound * (2.0 * self.rng.random::<f32>() - 1.0))
            .collect();
        Weight { shape, values }
    }
}

/// The residual stream's size once layers have written this many bits. A gain of that size undoes
/// the norm.
fn rms(dim: usize, written_bits: usize) -> f32 {
    let embedding = CONSTANT_SIZE.powi(2) + BITS as f32 * (1.0 + ECHO.powi(2));
    ((embedding + written_bits as f32) / dim as f32).sqrt()
}
