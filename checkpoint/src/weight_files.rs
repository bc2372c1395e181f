//! Finds the files of weights, and lists the tensors of them all.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ptero_hub::Progress;
use ptero_problem::problem;
use ptero_weights::{StoredTensor, Tensors};

use crate::place::Place;
use crate::{Error, adapter};

const META_FIRST_PART: &str = "consolidated.00.pth";
const USUAL_NAMES: [&str; 5] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    META_FIRST_PART,
];

/// The file of weights, or the index of its shards.
pub(crate) fn find(place: &Place, progress: Progress) -> Result<PathBuf, Error> {
    if let Some(path) = place.find(&USUAL_NAMES, progress)? {
        return Ok(path);
    }
    lone_checkpoint(place).ok_or_else(|| {
        place.lacks(problem!(
            "weights: none of ", USUAL_NAMES.join(", ");
            "if they have another name, give that file as the model"
        ))
    })
}

fn lone_checkpoint(place: &Place) -> Option<PathBuf> {
    let Place::Folder(folder) = place else {
        return None;
    };
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    let mut checkpoints =
        paths.filter(|path| has_checkpoint_extension(path) && !adapter::is_weights(path));
    checkpoints.next().filter(|_| checkpoints.next().is_none())
}

pub(crate) fn has_checkpoint_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["safetensors", "pth", "pt", "gguf"]
            .iter()
            .any(|known| extension == *known)
    })
}

/// Whether the file's name is one that `transformers` gives.
pub(crate) fn is_named_by_transformers(path: &Path) -> bool {
    let name = file_name(path);
    name.contains(".safetensors") || name.starts_with("pytorch_model")
}

/// The tensors of the checkpoint that `path` is, indexes, or is one shard of.
pub(crate) fn list_tensors(
    place: &Place,
    path: &Path,
    progress: Progress,
) -> Result<Tensors, Error> {
    for shard in ptero_weights::shard_names(path)? {
        if place.find(&[&shard], progress)?.is_none() {
            return Err(place.lacks(problem!("{shard}, which its index lists"; "download it")));
        }
    }
    Ok(ptero_weights::open(path)?)
}

/// Refuses tensors whose files are in the hub's cache, and have lost their recorded hash.
pub(crate) fn verify(place: &Place, tensors: &Tensors) -> Result<(), Error> {
    let files: BTreeSet<_> = tensors.values().map(StoredTensor::path).collect();
    files.into_iter().try_for_each(|path| place.verify(path))
}

fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}
