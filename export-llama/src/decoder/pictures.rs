//! How a picture's rows enter the decoder.

use ptero_checkpoint::{ModelConfig, Weights};
use ptero_exir::{Builder, Constant, Element, NodeId, Tensor, TensorType};
use ptero_pipeline::{Dim, Error, Layout};
use ptero_runner_llama::Role;
use ptero_vision::Siglip;

use super::shape::TOKENS;
use super::{Checkpoint, names};

/// The image encoder, if the model has one. `table` is the decoder's embedding.
pub(super) fn load_encoder(
    config: &ModelConfig,
    weights: &Weights,
    table: &Constant,
) -> Result<Option<Siglip>, ptero_checkpoint::Error> {
    let Some(vision) = &config.vision else {
        return Ok(None);
    };
    let dim = config.dim;
    let start = vision.token_id as usize * dim;
    let table = table.clone();
    let placeholder = Constant::lazy(TensorType::new(Element::F32, [dim]), move || {
        Tensor::from_f32([dim], table.load_real()?[start..][..dim].to_vec())
    });
    Siglip::load(vision, weights, placeholder).map(Some)
}

/// Adds the input for pictures' rows, if the model takes them.
pub(super) fn input(
    g: &mut Builder,
    layout: &mut Layout,
    config: &ModelConfig,
) -> Result<Option<NodeId>, Error> {
    let dims = [Dim::Fixed(1), TOKENS, Dim::Fixed(config.dim)];
    let add = |_| layout.input(g, "picture_rows", Role::PictureRows, Element::F32, &dims);
    config.vision.as_ref().map(add).transpose()
}

/// `embedded + rows`. The rows pass an identity matrix, which takes in the rotation of the residual
/// stream. So the encoder need not know how the decoder was quantized.
pub(super) fn add_rows(
    g: &mut Builder,
    embedded: NodeId,
    rows: NodeId,
) -> Result<NodeId, ptero_exir::Error> {
    let dim = g.shape(rows)[2];
    let identity = Constant::lazy(TensorType::new(Element::F32, [dim, dim]), move || {
        let entry = |index: usize| f32::from(index.is_multiple_of(dim + 1));
        Tensor::from_f32([dim, dim], (0..dim * dim).map(entry).collect())
    });
    let turned = g.linear(names::PICTURE_BASIS, rows, identity)?;
    g.add("embedding.with_pictures", embedded, turned)
}

impl Checkpoint {
    /// The image encoder, if the model takes pictures.
    pub fn image_encoder(&self) -> Option<&Siglip> {
        self.image_encoder.as_ref()
    }

    /// The same decoder for text alone, in which the encoder's `rows` are the embeddings of further
    /// tokens. Their ids follow those of the vocabulary.
    pub fn with_picture_rows(&self, rows: Vec<f32>) -> Result<Self, crate::error::Error> {
        let mut extended = self.clone();
        extended.image_encoder = None;
        let vision = extended.config.vision.take();
        let token_id = vision
            .ok_or(ptero_runner_llama::Error::NoImageEncoder)?
            .token_id;
        let dim = self.config.dim;
        let shape = [self.config.vocab_size + rows.len() / dim, dim];
        let table = self.embedding.clone();
        extended.embedding = Constant::lazy(TensorType::new(Element::F32, shape), move || {
            let mut values = table.load_real()?;
            let placeholder = values[token_id as usize * dim..][..dim].to_vec();
            values.extend(
                rows.iter()
                    .zip(placeholder.iter().cycle())
                    .map(|(a, b)| a + b),
            );
            Tensor::from_f32(shape, values)
        });
        Ok(extended)
    }
}
