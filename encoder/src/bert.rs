//! BERT: `h = norm(x + attention(x))`, then `y = norm(h + mlp(h))`, in each layer.

use ptero_checkpoint::{BertConfig, Linear, Weights};
use ptero_exir::{Builder, Constant, Element, NodeId, Op, Tensor, TensorType};
use ptero_pipeline::Dim::{self, Fixed};
use ptero_pipeline::{BlockKind, Error, Layout, Network, Role, Sizes};
use ptero_quantizer::{Override, Width};
use ptero_runner_llama::{EncoderConfig, EncoderTask};

use crate::body::Body;
use crate::layers::{LayerNorm, SelfAttention};
use crate::table::Table;

const TOKENS: Dim = Dim::Sum(&["tokens"]);
const EMBEDDING: &str = "embedding";

/// The weights of BERT or a relative, as constants that are read from the file at each load.
#[derive(Clone, Debug)]
pub struct Bert {
    config: BertConfig,
    embeddings: Embeddings,
    layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
struct Embeddings {
    words: Table,
    /// With all that every token adds alike: the centres of `words`, and the only token type.
    positions: Constant,
    /// Only if a call can have more than one type.
    token_types: Option<Constant>,
    norm: LayerNorm,
}

#[derive(Clone, Debug)]
struct Layer {
    attention: SelfAttention,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    mlp_norm: LayerNorm,
}

impl Bert {
    /// The body for the task and the longest text of `encoder`, which must have positions.
    pub fn load(
        config: &BertConfig,
        encoder: &EncoderConfig,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let layer = |index| Layer::load(config, &weights.under(&format!("encoder.layer.{index}")));
        Ok(Self {
            config: config.clone(),
            embeddings: Embeddings::load(config, encoder, &weights.under("embeddings"))?,
            layers: (0..config.layers).map(layer).collect::<Result<_, _>>()?,
        })
    }
}

impl Body for Bert {
    fn network(&self, tokens: usize) -> Result<Network, Error> {
        let mut g = Builder::new("forward");
        let mut layout = Layout::new(self.sizes(tokens));
        let dims = [Fixed(1), Fixed(1), TOKENS, TOKENS];
        let role = Role::Mask { window: None };
        let mask = layout.input(&mut g, "mask", role, Element::F32, &dims)?;
        let mut x = self.embeddings.apply(&mut g, &mut layout)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let name = format!("layers.{index}");
            x = g.scoped(&name, |g| {
                let h = layer.attend(g, &mut layout, x, mask)?;
                let heads = self.config.heads;
                layout.end_block(g, &name, BlockKind::Attention { heads }, h);
                let y = layer.transform(g, &self.config, h)?;
                layout.end_block(g, &name, BlockKind::Dense, y);
                Ok::<_, Error>(y)
            })?;
        }
        layout.finish(EncoderConfig::NETWORK, g, &[(Role::Hidden, x)])
    }

    fn sizes(&self, tokens: usize) -> Sizes {
        Sizes::from([("tokens", tokens)])
    }

    fn overrides(&self, cache: Width) -> Vec<Override> {
        let width = |node, width| Override::width(&format!("layers.*.attention.{node}"), width);
        let [keys, values] = SelfAttention::KEYS_AND_VALUES;
        // Values of 8 bits would lose as much as all the weights do, and no cache holds them.
        let wide = SelfAttention::MASKED.into_iter().chain([values]);
        let wide = wide.map(|node| width(node, Width::U16));
        wide.chain([width(keys, cache)]).collect()
    }
}

impl Embeddings {
    fn load(
        config: &BertConfig,
        encoder: &EncoderConfig,
        weights: &Weights,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let dim = config.dim;
        let table = |name, rows| weights.weight(name, &[rows, dim]);
        let words = Table::of(&table("word_embeddings", config.vocab_size)?);
        let types =
            (config.token_types > 0).then(|| table("token_type_embeddings", config.token_types));
        let mut token_types = types.transpose()?;
        let mut shared = vec![words.centres.clone()];
        if config.token_types == 1 || encoder.task == EncoderTask::Embed {
            shared.extend(token_types.take());
        }
        let stored = table("position_embeddings", config.position_rows)?;
        let shape = [encoder.max_tokens, dim];
        let used = config.first_position * dim..(config.first_position + shape[0]) * dim;
        let positions = Constant::lazy(TensorType::new(Element::F32, shape), move || {
            let mut values = stored.load_real()?[used.clone()].to_vec();
            for constant in &shared {
                let first_row = &constant.load_real()?[..dim];
                for (value, added) in values.iter_mut().zip(first_row.iter().cycle()) {
                    *value += added;
                }
            }
            Tensor::from_f32(shape, values)
        });
        Ok(Self {
            words,
            positions,
            token_types,
            norm: LayerNorm::load(weights, "LayerNorm", dim, config.norm_epsilon)?,
        })
    }

    fn apply(&self, g: &mut Builder, layout: &mut Layout) -> Result<NodeId, Error> {
        let mut indices =
            |name, role| layout.input(g, name, role, Element::I32, &[Fixed(1), TOKENS]);
        let tokens = indices("tokens", Role::Tokens)?;
        let mut others = vec![(
            "embedding.position",
            &self.positions,
            indices("positions", Role::Positions)?,
        )];
        if let Some(table) = &self.token_types {
            others.push((
                "embedding.type",
                table,
                indices("token_types", Role::TokenTypes)?,
            ));
        }
        // First, as it may run outside the NPU.
        let unit = g.gather(EMBEDDING, self.words.unit.clone(), tokens)?;
        let unit = g.apply("embedding.wide", Op::Convert, &[unit])?;
        let half_spans = g.constant("embedding.half_spans", self.words.half_spans.clone())?;
        let mut sum = g.mul("embedding.word", unit, half_spans)?;
        for (name, table, rows) in others {
            let added = g.gather(name, table.clone(), rows)?;
            sum = g.add(&format!("{name}.sum"), sum, added)?;
        }
        let x = self.norm.apply(g, "embedding.output", sum)?;
        let gather = EMBEDDING.into();
        layout.end_block(g, EMBEDDING, BlockKind::Embedding { gather }, x);
        Ok(x)
    }
}

impl Layer {
    fn load(config: &BertConfig, weights: &Weights) -> Result<Self, ptero_checkpoint::Error> {
        let BertConfig {
            dim,
            hidden_dim,
            heads,
            ..
        } = *config;
        let norm = |module| LayerNorm::load(weights, module, dim, config.norm_epsilon);
        let projections = ["self.query", "self.key", "self.value", "output.dense"];
        Ok(Self {
            attention: SelfAttention::load(&weights.under("attention"), projections, dim, heads)?,
            attention_norm: norm("attention.output.LayerNorm")?,
            up: weights.linear("intermediate.dense", [hidden_dim, dim], true)?,
            down: weights.linear("output.dense", [dim, hidden_dim], true)?,
            mlp_norm: norm("output.LayerNorm")?,
        })
    }

    fn attend(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        mask: NodeId,
    ) -> Result<NodeId, Error> {
        let sum = g.scoped("attention", |g| {
            let mixed = self.attention.apply(g, layout, x, TOKENS, Some(mask))?;
            Ok::<_, Error>(g.add("sum", x, mixed)?)
        })?;
        Ok(self.attention_norm.apply(g, "attended", sum)?)
    }

    fn transform(
        &self,
        g: &mut Builder,
        config: &BertConfig,
        h: NodeId,
    ) -> Result<NodeId, ptero_exir::Error> {
        let sum = g.scoped("mlp", |g| {
            let up = self.up.apply(g, "up", h)?;
            let hidden = config.activation.apply(g, up)?;
            let down = self.down.apply(g, "down", hidden)?;
            g.add("sum", h, down)
        })?;
        self.mlp_norm.apply(g, "output", sum)
    }
}
