//! The parts that every transformer encoder is made of, for text or for images.

use ptero_checkpoint::{Linear, Weights};
use ptero_exir::{Builder, Constant, NodeId, Op};
use ptero_pipeline::Dim::{self, Fixed};
use ptero_pipeline::{Error, Layout};

/// A layer norm with its weight and bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Constant,
    bias: Constant,
    epsilon: f32,
}

impl LayerNorm {
    /// The norm `module`, for rows of `dim` values.
    pub fn load(
        weights: &Weights,
        module: &str,
        dim: usize,
        epsilon: f32,
    ) -> Result<Self, ptero_checkpoint::Error> {
        Ok(Self {
            weight: weights.weight(module, &[dim])?,
            bias: weights.bias(module, dim)?,
            epsilon,
        })
    }

    /// Normalizes each row of `x`.
    pub fn apply(
        &self,
        g: &mut Builder,
        name: &str,
        x: NodeId,
    ) -> Result<NodeId, ptero_exir::Error> {
        g.layer_norm(
            name,
            x,
            self.weight.clone(),
            self.bias.clone(),
            self.epsilon,
        )
    }
}

/// Multi-head self-attention with no cache: `softmax(Q Kᵀ / √d + mask) V`.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    heads: usize,
    head_dim: usize,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

impl SelfAttention {
    /// The nodes that hold the keys and the values, which may have a width of their own.
    pub const KEYS_AND_VALUES: [&str; 2] = ["key.stored", "value.stored"];
    /// The nodes that need 16 bits under a mask, as 8 cannot hold its range.
    pub const MASKED: [&str; 2] = ["masked", "probabilities"];

    /// `modules` names the projections of the queries, keys, values and output. Each has `dim`
    /// inputs, `dim` outputs and a bias.
    pub fn load(
        weights: &Weights,
        modules: [&str; 4],
        dim: usize,
        heads: usize,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let [query, key, value, output] = modules.map(|it| weights.linear(it, [dim, dim], true));
        let head_dim = dim / heads;
        Ok(Self {
            heads,
            head_dim,
            query: query?.scaled((head_dim as f32).sqrt().recip()),
            // The keys' bias moves all scores of a row alike, which softmax ignores.
            key: Linear { bias: None, ..key? },
            value: value?,
            output: output?,
        })
    }

    /// Mixes `x`, which has the shape `[1, rows, dim]`.
    pub fn apply(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        rows: Dim,
        mask: Option<NodeId>,
    ) -> Result<NodeId, Error> {
        let heads = self.project(g, layout, x, rows)?;
        let joined = self.mix(g, layout, heads, rows, mask)?;
        Ok(self.output.apply(g, "out", joined)?)
    }

    /// The same with no mask, where each head has projections of its own under the scope `headN`.
    /// With a thousand rows, those of all heads together would not fit an NPU's on-chip memory.
    ///
    /// Only the first `seen` rows are attended to, and any others are padding.
    pub fn apply_by_head(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        seen: usize,
    ) -> Result<NodeId, Error> {
        let rows = Fixed(g.shape(x)[1]);
        let mut results = Vec::new();
        for index in 0..self.heads {
            let own =
                |all: &Linear| all.outputs(index * self.head_dim..(index + 1) * self.head_dim);
            let head = Self {
                heads: 1,
                query: own(&self.query),
                key: own(&self.key),
                value: own(&self.value),
                ..self.clone()
            };
            results.push(g.scoped(&format!("head{index}"), |g| {
                let [q, mut k, mut v] = head.project(g, layout, x, rows)?;
                if rows != Fixed(seen) {
                    k = g.slice("key.seen", k, 2, 0..seen)?;
                    v = g.slice("value.seen", v, 2, 0..seen)?;
                }
                head.mix(g, layout, [q, k, v], rows, None)
            })?);
        }
        let joined = g.concat("joined", &results, 2)?;
        Ok(self.output.apply(g, "out", joined)?)
    }

    /// The queries, keys and values, each `[1, heads, rows, head_dim]`.
    fn project(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        rows: Dim,
    ) -> Result<[NodeId; 3], Error> {
        let split = [Fixed(1), rows, Fixed(self.heads), Fixed(self.head_dim)];
        let mut heads = |name: &str, projection: &Linear| {
            let projected = projection.apply(g, name, x)?;
            let split = layout.reshape(g, &format!("{name}.split"), projected, &split)?;
            Ok::<_, Error>(g.transpose(&format!("{name}.heads"), split, &[0, 2, 1, 3])?)
        };
        let q = heads("query", &self.query)?;
        let k = heads("key", &self.key)?;
        let v = heads("value", &self.value)?;
        Ok([q, k, v])
    }

    /// The heads' results side by side.
    fn mix(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        [q, k, v]: [NodeId; 3],
        rows: Dim,
        mask: Option<NodeId>,
    ) -> Result<NodeId, Error> {
        let [stored_keys, stored_values] = Self::KEYS_AND_VALUES;
        let k = g.apply(stored_keys, Op::Convert, &[k])?;
        let keys = g.transpose("key.transposed", k, &[0, 1, 3, 2])?;
        let values = g.apply(stored_values, Op::Convert, &[v])?;

        let [masked, probabilities] = Self::MASKED;
        let mut scores = g.apply("scores", Op::MatMul, &[q, keys])?;
        if let Some(mask) = mask {
            scores = g.add(masked, scores, mask)?;
        }
        let probabilities = g.apply(probabilities, Op::Softmax, &[scores])?;
        let mixed = g.apply("mixed", Op::MatMul, &[probabilities, values])?;

        let by_token = g.transpose("by_token", mixed, &[0, 2, 1, 3])?;
        let dim = Fixed(self.heads * self.head_dim);
        layout.reshape(g, "joined", by_token, &[Fixed(1), rows, dim])
    }
}
