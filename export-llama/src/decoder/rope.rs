//! The rotary position embedding: `x * cos + rotate_half(x) * sin`.

use ptero_exir::{Builder, Constant, Error, NodeId, Tensor};

/// The cosines and sines of a call's positions.
#[derive(Clone, Copy)]
pub(super) struct Rotary {
    cos: NodeId,
    /// With the signs of `rotate_half`, which then only moves data.
    sin: NodeId,
}

impl Rotary {
    /// Looks `positions` up in tables of `context` rows.
    pub fn new(
        g: &mut Builder,
        frequencies: &[f32],
        context: usize,
        positions: NodeId,
    ) -> Result<Self, Error> {
        let mut table = |name, halves: [fn(f32) -> f32; 2]| {
            let mut values = Vec::with_capacity(context * 2 * frequencies.len());
            for position in 0..context {
                for wave in halves {
                    values.extend(frequencies.iter().map(|step| wave(position as f32 * step)));
                }
            }
            let table = Tensor::from_f32([context, 2 * frequencies.len()], values)?;
            super::look_up(g, name, Constant::new(table), positions)
        };
        Ok(Self {
            cos: table("rope.cos", [f32::cos, f32::cos])?,
            sin: table("rope.sin", [|angle| -angle.sin(), f32::sin])?,
        })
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
