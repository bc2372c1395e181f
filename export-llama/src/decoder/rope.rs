//! The rotary position embedding: `x * cos + rotate_half(x) * sin`.

use ptero_exir::{Builder, Constant, Error, NodeId, Tensor};

use crate::checkpoint::{ModelConfig, Rope};

/// The cosines and sines of a call's positions.
#[derive(Clone, Copy)]
pub(super) struct Rotary {
    cos: NodeId,
    /// With the signs of `rotate_half`, which then only moves data.
    sin: NodeId,
}

impl Rotary {
    /// Looks `positions` up in tables of `context` rows, for the queries and for the keys.
    pub fn look_up(
        g: &mut Builder,
        config: &ModelConfig,
        rope: &Rope,
        context: usize,
        positions: NodeId,
    ) -> Result<[Self; 2], Error> {
        let frequencies = config.frequencies(rope, context);
        let turning_pairs = config.rotary_dim / 2;
        let magnitude = |pair| {
            if pair < turning_pairs {
                rope.attention_factor()
            } else {
                1.0
            }
        };
        let tables = |g: &mut Builder, scale: &dyn Fn(usize) -> f32| {
            let mut table = |name, halves: [fn(f32) -> f32; 2]| {
                let mut values = Vec::with_capacity(context * config.head_dim);
                for position in 0..context {
                    for wave in halves {
                        values.extend(frequencies.iter().enumerate().map(|(pair, step)| {
                            wave(position as f32 * step) * magnitude(pair) * scale(position)
                        }));
                    }
                }
                let table = Tensor::from_f32([context, config.head_dim], values)?;
                super::look_up(g, name, Constant::new(table), positions)
            };
            Ok::<_, Error>(Self {
                cos: table("cos", [f32::cos, f32::cos])?,
                sin: table("sin", [|angle| -angle.sin(), f32::sin])?,
            })
        };
        let for_keys = tables(g, &|_| 1.0)?;
        let for_queries = match config.query_scaling.filter(|it| context > it.period) {
            Some(scaling) => g.scoped("query", |g| tables(g, &|position| scaling.at(position)))?,
            None => for_keys,
        };
        Ok([for_queries, for_keys])
    }

    pub fn apply(self, g: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
        let rotated = rotate_half(g, x)?;
        // Recipes may name these nodes.
        let x_cos = g.mul("along", x, self.cos)?;
        let rotated_sin = g.mul("across", rotated, self.sin)?;
        g.add("turned", x_cos, rotated_sin)
    }
}

fn rotate_half(g: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
    let head_dim = g.shape(x)[3];
    let x1 = g.slice("first", x, 3, 0..head_dim / 2)?;
    let x2 = g.slice("second", x, 3, head_dim / 2..head_dim)?;
    g.concat("swapped", &[x2, x1], 3)
}

/// The order of a head's rows in which RoPE on its first `rotary_dim` channels is RoPE on the whole
/// head, where the other channels pair up at the frequency 0. It costs the NPU no further operator.
pub(super) fn partial_order(rotary_dim: usize, head_dim: usize) -> Vec<usize> {
    let middle = rotary_dim.midpoint(head_dim);
    let first_half = (0..rotary_dim / 2).chain(rotary_dim..middle);
    let second_half = (rotary_dim / 2..rotary_dim).chain(middle..head_dim);
    first_half.chain(second_half).collect()
}
