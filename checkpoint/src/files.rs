//! Where a model's files are, and what kind of model they hold.

use std::path::{Path, PathBuf};

use ptero_hub::{Hub, Progress};

use crate::encoder::is_encoder;
use crate::place::Place;
use crate::{Error, SourceOptions};

/// What a checkpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// A language model, or whatever shows no sign of another kind.
    Decoder,
    /// An embedding model or a reranker.
    Encoder,
}

/// A model that has been found. None of its files has been read.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    pub(crate) place: Place,
    /// The file of weights, if the user named it.
    pub(crate) weights: Option<PathBuf>,
}

impl ModelFiles {
    /// Finds `model`, which is a folder, a checkpoint file or a Hugging Face id with an optional
    /// `@revision`. A path that exists wins over an id.
    pub fn locate(model: impl AsRef<Path>, hub: &Hub) -> Result<Self, Error> {
        let (place, weights) = Place::locate(model.as_ref(), hub)?;
        Ok(Self { place, weights })
    }

    /// Tells the kind from the model's small files. What is wrong in them is left for that kind's
    /// reader to report.
    pub fn kind(&self, options: &SourceOptions, progress: Progress) -> Result<ModelKind, Error> {
        Ok(
            match is_encoder(&self.place, options.config.as_deref(), progress)? {
                true => ModelKind::Encoder,
                false => ModelKind::Decoder,
            },
        )
    }
}
