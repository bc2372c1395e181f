//! The rotary position embedding: `x * cos + rotate_half(x) * sin`.

use ptero_checkpoint::{ModelConfig, Rope, RopeScaling};
use ptero_exir::{Builder, Constant, Error, NodeId, Tensor};
use ptero_runner_llama::ShortRope;

use super::steps::gather;

/// The rows of a decoder's tables of positions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Positions {
    /// The first rows are those of a text of this length.
    pub context: usize,
    /// The rows after them, for the texts that LongRoPE turns by other frequencies.
    pub short: Option<ShortRope>,
    /// Whether a sliding layer keeps only its window. Otherwise only its mask hides the rest.
    pub has_rings: bool,
}

impl Positions {
    /// For a text of `length` tokens, as `transformers` runs it.
    pub fn of_text(length: usize) -> Self {
        Self {
            context: length,
            short: None,
            has_rings: false,
        }
    }

    /// For every text of up to `context` tokens, as a file runs it.
    pub fn up_to(context: usize, config: &ModelConfig) -> Self {
        let short = match config.rope.scaling {
            RopeScaling::LongRope {
                original_positions, ..
            } if original_positions < context => Some(ShortRope {
                tokens: original_positions as u32,
                offset: context as u32,
            }),
            _ => None,
        };
        Self {
            context,
            short,
            has_rings: true,
        }
    }

    /// The most tokens of a text that takes the short rows, if any does.
    pub fn short_tokens(self) -> Option<usize> {
        self.short.map(|short| short.tokens as usize)
    }

    pub fn rows(self) -> usize {
        self.lengths().sum()
    }

    /// The length of the text that each run of rows is for.
    fn lengths(self) -> impl Iterator<Item = usize> {
        [self.context].into_iter().chain(self.short_tokens())
    }
}

/// The rotations of a call's queries and keys.
#[derive(Clone, Copy)]
pub(super) struct Rotations {
    pub queries: Rotation,
    pub keys: Rotation,
}

#[derive(Clone, Copy)]
pub(super) struct Rotation {
    cos: NodeId,
    /// With the signs of `rotate_half`, which then only moves data.
    sin: NodeId,
}

impl Rotations {
    /// Gathers `rows` from the tables of `positions`.
    pub fn gather(
        g: &mut Builder,
        config: &ModelConfig,
        rope: &Rope,
        positions: Positions,
        rows: NodeId,
    ) -> Result<Self, Error> {
        let magnitude = |pair| match pair < config.rotary_dim / 2 {
            true => rope.attention_factor(),
            false => 1.0,
        };
        let table = |halves: [fn(f32) -> f32; 2], scale: &dyn Fn(usize) -> f32| {
            let mut values = Vec::with_capacity(positions.rows() * config.head_dim);
            for length in positions.lengths() {
                let frequencies = config.frequencies(rope, length);
                for position in 0..length {
                    for wave in halves {
                        values.extend(frequencies.iter().enumerate().map(|(pair, step)| {
                            wave(position as f32 * step) * magnitude(pair) * scale(position)
                        }));
                    }
                }
            }
            Tensor::from_f32([positions.rows(), config.head_dim], values).map(Constant::new)
        };
        let rotation = |g: &mut Builder, scale: &dyn Fn(usize) -> f32| {
            let cos = table([f32::cos, f32::cos], scale)?;
            let sin = table([|angle| -angle.sin(), f32::sin], scale)?;
            Ok::<_, Error>(Rotation {
                cos: gather(g, "cos", cos, rows)?,
                sin: gather(g, "sin", sin, rows)?,
            })
        };
        let keys = rotation(g, &|_| 1.0)?;
        let queries = match config
            .query_scaling
            .filter(|it| positions.context > it.period)
        {
            Some(scaling) => {
                g.scoped("query", |g| rotation(g, &|position| scaling.at(position)))?
            }
            None => keys,
        };
        Ok(Self { queries, keys })
    }
}

impl Rotation {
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
