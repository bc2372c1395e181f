//! The weights of an embedding model or a reranker.

use std::path::Path;

use ptero_exir::Constant;
use ptero_hub::Progress;
use ptero_weights::Tensors;

use super::sentence::{Folder, Module, Stored};
use super::{Body, EncoderSource, bert};
use crate::names::{self, Naming};
use crate::place::Place;
use crate::tensor_index::TensorIndex;
use crate::{Error, Linear, WeightStore, Weights, weight_files};

/// The files of a module that has a folder of its own.
const MODULE_WEIGHTS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// An encoder's tensors. Those of BERT's relatives answer to BERT's names.
pub struct EncoderStore {
    body: BodyTensors,
    dense: Vec<Linear>,
}

enum BodyTensors {
    Bert(TensorIndex, Naming),
    Decoder(Box<WeightStore>),
}

impl EncoderSource {
    /// Fetches the weights if need be, and lists them.
    pub fn open(&self, progress: Progress) -> Result<EncoderStore, Error> {
        let place = &self.files.place;
        let path = match &self.files.weights {
            Some(path) => path.clone(),
            None if self.transformer.is_root() => weight_files::find(place, progress)?,
            None => self.transformer.require(place, &MODULE_WEIGHTS, progress)?,
        };
        let tensors = list(place, &path, progress)?;
        let body = match &self.body {
            Body::Bert(_, relative) => {
                let index =
                    TensorIndex::with_names(&path, &self.config_path, &tensors, bert::bare)?;
                BodyTensors::Bert(index, relative.naming)
            }
            Body::Decoder(config) => {
                let store = WeightStore::new(config, &path, &tensors, None)?;
                let model = store.config();
                if !model.tied_embeddings {
                    // Asking for the head gives it a place, though nothing reads it.
                    store.get(names::HEAD, &[model.vocab_size, model.dim])?;
                }
                BodyTensors::Decoder(Box::new(store))
            }
        };
        let mut store = EncoderStore {
            body,
            dense: Vec::new(),
        };
        for module in &self.sentence.modules {
            let Module::Dense(dense) = module else {
                continue;
            };
            let linear = match &dense.stored {
                Stored::Folder(folder) => {
                    own_linear(place, folder, dense.shape, dense.bias, progress)?
                }
                Stored::Body(name) => {
                    let fetch = |name: &str, shape: &[usize]| store.get(name, shape);
                    Weights::new(&fetch).linear(name, dense.shape, dense.bias)?
                }
            };
            store.dense.push(linear);
        }
        if let Place::Hub(repo) = place {
            repo.keep_for_offline_use()?;
        }
        Ok(store)
    }
}

fn list(place: &Place, path: &Path, progress: Progress) -> Result<Tensors, Error> {
    let tensors = weight_files::list_tensors(place, path, progress)?;
    weight_files::verify(place, &tensors)?;
    Ok(tensors)
}

fn own_linear(
    place: &Place,
    folder: &Folder,
    shape: [usize; 2],
    bias: bool,
    progress: Progress,
) -> Result<Linear, Error> {
    let path = folder.require(place, &MODULE_WEIGHTS, progress)?;
    let config = path.with_file_name(super::CONFIG);
    let index = TensorIndex::new(&path, &config, &list(place, &path, progress)?)?;
    let fetch = |name: &str, shape: &[usize]| index.take_float(name, shape);
    let linear = Weights::new(&fetch).linear("linear", shape, bias)?;
    index.refuse_unused(|_| false)?;
    Ok(linear)
}

impl EncoderStore {
    /// The body's tensor `name`, which must have this shape. Its values are read at each load.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        match &self.body {
            BodyTensors::Bert(index, naming) => {
                index.take_float(&names::spell(naming, name), shape)
            }
            BodyTensors::Decoder(store) => store.get(name, shape),
        }
    }

    /// The weights of each [`Module::Dense`], in order.
    pub fn dense(&self) -> &[Linear] {
        &self.dense
    }

    /// Refuses a body with tensors that nobody has asked for. Call it when the whole model is built.
    pub fn refuse_unused(&self) -> Result<(), Error> {
        match &self.body {
            BodyTensors::Bert(index, _) => index.refuse_unused(bert::is_spare),
            BodyTensors::Decoder(store) => store.refuse_unused(),
        }
    }
}
