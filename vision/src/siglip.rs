//! SigLIP with Idefics3's connector: from the patches of one tile to rows for the decoder.

use std::ops::Range;

use ptero_checkpoint::{Activation, Linear, VisionConfig, Weights};
use ptero_encoder::layers::{LayerNorm, SelfAttention};
use ptero_exir::{
    Builder, Constant, Element, NodeId, Op, PadMode, Tensor, TensorType, execute_batch,
};
use ptero_picture::Bitmap;
use ptero_pipeline::{BlockKind, Dim, Error, Layout, Network};
use ptero_runner_llama::{ImageEncoder, Role};

const CHANNELS: usize = 3;
/// With fewer, SmolVLM's encoder spills from 8 MB of on-chip memory. Each adds a rounding.
const MLP_RUNS: usize = 6;
const MOST_RUN_CHANNELS: usize = 512;
/// The NPU's compiler cuts rows and channels into such pieces. With rows left over, it spills.
const ALIGNMENT: usize = 32;
/// The tiles that pass through the float graph together, so that each weight is read once.
const TILES_AT_ONCE: usize = 4;

/// An image encoder's weights, which are read from the checkpoint at each use.
#[derive(Clone, Debug)]
pub struct Siglip {
    config: VisionConfig,
    /// `[dim, values of a patch]`.
    patch_weight: Constant,
    /// `[patches, dim]`, with the bias of the patches' projection.
    positions: Constant,
    layers: Vec<Layer>,
    final_norm: LayerNorm,
    /// `[decoder's dim, scale factor, scale factor, dim]`.
    connector: Constant,
    /// The decoder's embedding of the token that stands for a picture's row.
    placeholder: Constant,
}

#[derive(Clone, Debug)]
struct Layer {
    attention_norm: LayerNorm,
    attention: SelfAttention,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Siglip {
    /// The method's name in a file.
    pub const METHOD: &str = "encode_image";
    /// What the names of the encoder's nodes start with, in a recipe and in the report.
    pub const SCOPE: &str = "vision";

    /// `placeholder` is the decoder's embedding of the image token. The decoder adds each of the
    /// encoder's rows to that, so the encoder subtracts it.
    pub fn load(
        config: &VisionConfig,
        weights: &Weights,
        placeholder: Constant,
    ) -> Result<Self, ptero_checkpoint::Error> {
        let VisionConfig { dim, patch, .. } = *config;
        let body = weights.under("model.vision_model");
        let embeddings = body.under("embeddings");
        let filter = embeddings.weight("patch_embedding", &[dim, CHANNELS, patch, patch])?;
        let bias = embeddings.bias("patch_embedding", dim)?;
        let table_shape = [config.positions_side.pow(2), dim];
        let table = embeddings.weight("position_embedding", &table_shape)?;
        let layer = |index| Layer::load(config, &body.under(&format!("encoder.layers.{index}")));

        let factor = config.scale_factor;
        let width = placeholder.ty().shape[0];
        let projection = weights.under("model.connector.modality_projection");
        let projection = projection.weight("proj", &[width, factor * factor * dim])?;
        Ok(Self {
            config: config.clone(),
            patch_weight: channels_last(filter),
            positions: position_rows(config, table, bias),
            layers: (0..config.layers).map(layer).collect::<Result<_, _>>()?,
            final_norm: LayerNorm::load(&body, "post_layernorm", dim, config.norm_epsilon)?,
            connector: computed([width, factor, factor, dim], move || projection.load_real()),
            placeholder,
        })
    }

    /// The sizes, and how pictures are prepared.
    pub fn config(&self) -> &VisionConfig {
        &self.config
    }

    /// The float network. No weight is read.
    pub fn network(&self) -> Result<Network, Error> {
        let mut g = Builder::new(Self::METHOD);
        let mut layout = Layout::default();
        let dims = self.input_shape().map(Dim::Fixed);
        let patches = layout.input(&mut g, "patches", Role::Data, Element::F32, &dims)?;
        let rows = g.scoped(Self::SCOPE, |g| self.forward(g, &mut layout, patches))?;
        layout.finish(ImageEncoder::NETWORK, g, &[(Role::Data, rows)])
    }

    /// The float network's rows for each of `tiles`.
    pub fn encode(&self, tiles: &[Bitmap]) -> Result<Vec<Vec<f32>>, Error> {
        let network = self.network()?;
        let mut rows = Vec::new();
        for group in tiles.chunks(TILES_AT_ONCE) {
            let outputs = execute_batch(network.graph(), self.inputs(group)?)?;
            rows.extend(outputs.into_iter().flatten().map(Tensor::into_real));
        }
        Ok(rows)
    }

    /// The width of a row.
    pub(crate) fn width(&self) -> usize {
        self.placeholder.ty().shape[0]
    }

    /// The inputs of a call for each of `tiles`.
    pub(crate) fn inputs(&self, tiles: &[Bitmap]) -> Result<Vec<Vec<Tensor>>, Error> {
        let config = &self.config;
        let call = |tile| {
            let patches = config.processor.patches(tile, config.patch as u32);
            Ok(vec![Tensor::from_f32(self.input_shape(), patches)?])
        };
        tiles.iter().map(call).collect()
    }

    /// The encoder with only its first layer.
    pub(crate) fn excerpt(&self) -> Self {
        let mut excerpt = self.clone();
        excerpt.layers.truncate(1);
        excerpt
    }

    fn input_shape(&self) -> [usize; 3] {
        let config = &self.config;
        [1, config.side().pow(2), config.patch.pow(2) * CHANNELS]
    }

    fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        patches: NodeId,
    ) -> Result<NodeId, Error> {
        let config = &self.config;
        let end_block = |g: &Builder, layout: &mut Layout, name: &str, kind, end| {
            layout.end_block(g, &format!("{}.{name}", Self::SCOPE), kind, end);
        };
        let projected = g.linear("embedding", patches, self.patch_weight.clone())?;
        let positions = g.constant("embedding.positions", self.positions.clone())?;
        let mut x = g.add("embedding.output", projected, positions)?;
        let seen = g.shape(x)[1];
        let padding = seen.next_multiple_of(ALIGNMENT) - seen;
        if padding > 0 {
            // Copies of the last patch stay equal to it, and so widen no range.
            x = g.pad(
                "embedding.padded",
                PadMode::Edge,
                x,
                &[[0; 2], [0, padding], [0; 2]],
            )?;
        }
        end_block(g, layout, "embedding", BlockKind::Dense, x);

        let heads = config.heads;
        for (index, layer) in self.layers.iter().enumerate() {
            let name = format!("layers.{index}");
            let attended = g.scoped(&name, |g| layer.attend(g, layout, x, seen))?;
            end_block(g, layout, &name, BlockKind::Attention { heads }, attended);
            x = g.scoped(&name, |g| layer.transform(g, attended, config.activation))?;
            end_block(g, layout, &name, BlockKind::Dense, x);
        }

        x = self.final_norm.apply(g, "norm", x)?;
        if padding > 0 {
            x = g.slice("unpadded", x, 1, 0..seen)?;
        }
        let rows = self.connect(g, x)?;
        end_block(g, layout, "connector", BlockKind::Dense, rows);
        Ok(rows)
    }

    /// A pixel shuffle and a projection are one convolution whose squares do not overlap.
    fn connect(&self, g: &mut Builder, x: NodeId) -> Result<NodeId, ptero_exir::Error> {
        let config = &self.config;
        let side = config.side();
        let grid = g.reshape("connector.grid", x, &[1, side, side, config.dim])?;
        let weight = g.constant("connector.weight", self.connector.clone())?;
        let convolution = Op::Conv2d {
            stride: [config.scale_factor; 2],
            padding: [0; 2],
        };
        let joined = g.apply("connector", convolution, &[grid, weight])?;
        let shape = [1, config.processor.rows_per_tile(), self.width()];
        let rows = g.reshape("connector.rows", joined, &shape)?;
        let placeholder = g.constant("connector.placeholder", self.placeholder.clone())?;
        g.sub("connector.output", rows, placeholder)
    }
}

impl Layer {
    fn load(config: &VisionConfig, weights: &Weights) -> Result<Self, ptero_checkpoint::Error> {
        let VisionConfig {
            dim, hidden_dim, ..
        } = *config;
        let norm = |module| LayerNorm::load(weights, module, dim, config.norm_epsilon);
        let projections = ["q_proj", "k_proj", "v_proj", "out_proj"];
        let attention = weights.under("self_attn");
        Ok(Self {
            attention_norm: norm("layer_norm1")?,
            attention: SelfAttention::load(&attention, projections, dim, config.heads)?,
            mlp_norm: norm("layer_norm2")?,
            up: weights.linear("mlp.fc1", [hidden_dim, dim], true)?,
            down: weights.linear("mlp.fc2", [dim, hidden_dim], true)?,
        })
    }

    /// `x + attention(norm(x))`
    fn attend(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        x: NodeId,
        seen: usize,
    ) -> Result<NodeId, Error> {
        let mixed = g.scoped("attention", |g| {
            let normed = self.attention_norm.apply(g, "norm", x)?;
            self.attention.apply_by_head(g, layout, normed, seen)
        })?;
        Ok(g.add("attended", x, mixed)?)
    }

    /// `x + mlp(norm(x))`, where the MLP is a sum over runs of its hidden channels. The whole hidden
    /// value of a tile would not fit an NPU's on-chip memory.
    fn transform(
        &self,
        g: &mut Builder,
        x: NodeId,
        activation: Activation,
    ) -> Result<NodeId, ptero_exir::Error> {
        let channels = self.up.weight.ty().shape[0];
        let step = channels.div_ceil(MLP_RUNS).next_multiple_of(ALIGNMENT);
        let step = step.min(MOST_RUN_CHANNELS);
        let normed = self.mlp_norm.apply(g, "mlp.norm", x)?;
        let mut sum = None;
        for (index, start) in (0..channels).step_by(step).enumerate() {
            let run = start..channels.min(start + step);
            let down = Linear {
                weight: columns(self.down.weight.clone(), run.clone()),
                bias: self.down.bias.clone().filter(|_| start == 0),
            };
            sum = Some(g.scoped(&format!("mlp.run{index}"), |g| {
                let hidden = self.up.outputs(run).apply(g, "up", normed)?;
                let hidden = activation.apply(g, hidden)?;
                let share = down.apply(g, "down", hidden)?;
                sum.map_or(Ok(share), |earlier| g.add("sum", earlier, share))
            })?);
        }
        g.add("output", x, sum.expect("an MLP has a channel"))
    }
}

fn columns(matrix: Constant, range: Range<usize>) -> Constant {
    let shape = matrix.ty().shape.clone();
    computed([shape[0], range.len()], move || {
        let values = matrix.load_real()?;
        let rows = values.chunks_exact(shape[1]).map(|row| &row[range.clone()]);
        Ok(Vec::from_iter(rows).concat())
    })
}

/// A constant that `values` makes at each load.
fn computed<const RANK: usize>(
    shape: [usize; RANK],
    values: impl Fn() -> Result<Vec<f32>, ptero_exir::Error> + Send + Sync + 'static,
) -> Constant {
    let ty = TensorType::new(Element::F32, shape);
    Constant::lazy(ty, move || Tensor::from_f32(shape, values()?))
}

/// A convolution's filter as the weight of a projection, for patches whose channels lie side by side.
fn channels_last(filter: Constant) -> Constant {
    let shape = &filter.ty().shape;
    let pixels = shape[2] * shape[3];
    computed([shape[0], pixels * CHANNELS], move || {
        let mut values = Vec::new();
        for planes in filter.load_real()?.chunks_exact(CHANNELS * pixels) {
            let place = |index| index % CHANNELS * pixels + index / CHANNELS;
            values.extend((0..planes.len()).map(|index| planes[place(index)]));
        }
        Ok(values)
    })
}

/// Each patch's row of `table`, plus `bias`. A tile of another size than the table's takes the row
/// that covers the top left corner of the patch.
fn position_rows(config: &VisionConfig, table: Constant, bias: Constant) -> Constant {
    let side = config.side();
    let VisionConfig {
        dim,
        positions_side,
        ..
    } = *config;
    computed([side * side, dim], move || {
        let table = table.load_real()?;
        let bias = bias.load_real()?;
        let mut values = Vec::new();
        for patch in 0..side * side {
            let [row, column] = [patch / side, patch % side].map(|it| it * positions_side / side);
            let position = &table[(row * positions_side + column) * dim..][..dim];
            values.extend(position.iter().zip(&bias).map(|(a, b)| a + b));
        }
        Ok(values)
    })
}
